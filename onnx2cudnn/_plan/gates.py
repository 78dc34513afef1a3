"""Joins two products of one input, where one only gates the other, as in SwiGLU and GEGLU.

Only a kernel that is compiled for its sizes can run such a pair. So a template, which also serves
generic programs, keeps them apart.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence

from onnx2cudnn._backends.family import Request, Standing
from onnx2cudnn._backends.kernels.gemm import wgmma
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import Box
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._plan.buckets import Service
from onnx2cudnn._plan.prefix import at_capacity


def join_gates(
    served: Sequence[Service],
    outputs: Sequence[Value],
    bucket: Box | None,
    request_for: Callable[[Partition], Request],
) -> list[Service]:
    reads = Counter(x.root for each in served for x in each.partition.inputs)
    reads.update(y.root for y in outputs)
    kept: dict[Value, Service] = {}  # by its last result
    for service in served:
        second = service.partition
        for y in (y for y in second.inputs if y in kept and reads[y] == 1 and not y.home):
            if pair := _pair(kept[y].partition, second):
                static = at_capacity(pair, bucket) if bucket else pair
                if static and _is_quicker(request_for(static)):
                    del kept[y]
                    service = Service(pair, static)
                    break
        kept[second.outputs[-1]] = service
    return [*kept.values()]


def _pair(first: Partition, second: Partition) -> Partition | None:
    one, other = products = first.nodes[0], second.nodes[0]
    if first.group or second.group or not one.op == other.op == ops.MatMul():
        return None
    (x, v), (same, w) = one.inputs, other.inputs
    if not (x is same and isinstance(v, Weight) and isinstance(w, Weight)):
        return None
    if (v.shape, v.layout) != (w.shape, w.layout) or first.outputs[0].shape != other.output.shape:
        return None
    nodes = *products, *first.nodes[1:], *second.nodes[1:]
    return dataclasses.replace(second, nodes=nodes, group="gated_matmul")


def _is_quicker(request: Request) -> bool:
    """Whether its kernel nearly always beats the libraries, which cannot be timed on a pair."""
    offers = wgmma.offer(request)
    return not isinstance(offers, Declined) and offers[0].standing is Standing.FAVOURITE
