"""The primitives that fuse with nothing, as no thread owns just one result."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.standalone.generator import GENERATORS
from onnx2cudnn._program.kernel import Kernel


def variants(request: Request) -> list[Kernel]:
    generate = GENERATORS[type(request.partition.nodes[0].op)]
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family(name="standalone", anchors=tuple(GENERATORS), variants=variants, sized=True)
