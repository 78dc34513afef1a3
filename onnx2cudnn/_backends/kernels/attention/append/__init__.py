"""Writes a step's keys and values into their caches, and rotates its queries, in one launch."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention.append.generator import generate
from onnx2cudnn._ir import ops


def offer(request: Request) -> list[Offer]:
    return [Offer(Standing.UNRIVALLED)]


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family("append", "kernel", (ops.Append,), offer, variants, sized=True, groups=("append",))
