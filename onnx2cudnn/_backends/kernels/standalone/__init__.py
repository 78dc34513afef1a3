"""The primitives that fuse with nothing, as no thread owns just one result."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen import reasons
from onnx2cudnn._backends.kernels.standalone.generator import GENERATORS


def offer(request: Request) -> list[Offer]:
    return [Offer(Standing.UNRIVALLED, reasons.MEMORY_SPEED)]


def variants(request: Request) -> list[Kernel]:
    generate = GENERATORS[type(request.partition.nodes[0].op)]
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family("standalone", "kernel", tuple(GENERATORS), offer, variants, sized=True)
