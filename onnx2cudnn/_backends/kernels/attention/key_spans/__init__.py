"""Finds, once for all layers, which keys attention can skip and which need no mask."""

from __future__ import annotations

import math

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.heads import heads_of, write_function
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.types import FLOAT32, broadcast
from onnx2cudnn._program.kernel import Kernel

_WARPS = 4
_FEW_KEYS = 256  # among which too little is skipped to pay for the search


def repays_the_search(keys: int) -> bool:
    return is_symbolic([keys]) or keys > _FEW_KEYS


def variants(request: Request) -> list[Kernel]:
    partition, headers = request.partition, ("attention/heads", "attention/key_spans/key_spans")
    source, (node,) = Source(partition, request.effort.specialise, *headers), partition.nodes
    assert isinstance(node.op, ops.KeySpans)
    shape = broadcast(*(x.shape for x in node.inputs))
    mask = write_function(source, "mask", node.op.mask, node.inputs)
    weightless = source.number(ops.KeySpans.WEIGHTLESS, FLOAT32)
    arguments = mask, heads_of(source, node.output), *map(source.size, shape), weightless
    source.line(f"find_spans({', '.join(arguments)});")
    blocks = -(-math.prod(shape[:3]) // _WARPS)
    return [source.finish("key spans", "warp", blocks, 32 * _WARPS)]


FAMILY = Family(name="key_spans", anchors=(ops.KeySpans,), variants=variants, sized=True)
