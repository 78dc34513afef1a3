"""Weights in the GGUF formats whose blocks hold 32 elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT16, FLOAT32, INT8, UINT8, require

Format: TypeAlias = Literal[
    "gguf:q4_0",
    "gguf:q4_1",
    "gguf:q5_0",
    "gguf:q5_1",
    "gguf:q8_0",
    "gguf:q8_1",
    "gguf:iq4_nl",
    "gguf:mxfp4",
]

_ELEMENTS = 32
# Twice the magnitudes of a 4-bit float. The scale is halved, which keeps the largest one finite.
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)


class _Block(NamedTuple):
    """The bytes in each field, in order, and the numbers that codes stand for."""

    scale: int
    extra: int  # an offset to add, or with 8-bit codes a sum that decoding does not need
    fifth_bits: int
    codes: int
    levels: Sequence[float] = ()


_BLOCKS: dict[Format, _Block] = {
    "gguf:q4_0": _Block(2, 0, 0, 16, range(-8, 8)),
    "gguf:q4_1": _Block(2, 2, 0, 16, range(16)),
    "gguf:q5_0": _Block(2, 0, 4, 16, range(-16, 16)),
    "gguf:q5_1": _Block(2, 2, 4, 16, range(32)),
    "gguf:q8_0": _Block(2, 0, 0, 32),
    "gguf:q8_1": _Block(2, 2, 0, 32),
    "gguf:iq4_nl": _Block(
        2, 0, 0, 16, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    ),
    "gguf:mxfp4": _Block(1, 0, 0, 16, (*_E2M1, *(-level for level in _E2M1))),
}


def _look_up(b: Tracer, table: Sequence[float], codes: Value) -> Value:
    return b.emit(ops.Gather(0), b.constant(table, FLOAT32), codes)


def _number(b: Tracer, field: Value) -> Value:
    """A power of two in one byte, or a little-endian float16 in two."""
    if field.shape[1] == 1:
        return _look_up(b, [2.0 ** (code - 128) for code in range(256)], field)
    low, high = b.split(b.cast(field, np.dtype(np.uint16)), 1, (1, 1))
    return b.widen(b.emit(ops.BitCast(low.dtype, FLOAT16), b.add(low, b.mul(high, 256))))


@lowers("DequantizePacked", pins=True)
def dequantize_packed(
    b: Tracer, x: Value, *, format: Format, shape: Ints, output_dtype: Literal[1, 10, 11, 16] = 1
) -> Value:
    block, count = _BLOCKS[format], math.prod(shape) // _ELEMENTS
    sizes = block[:4]
    fits = shape[-1] % _ELEMENTS == 0 and x.type == (UINT8, (count * sum(sizes),))
    require(fits, f"{x.type} is not a tensor of shape {list(shape)} in {format}")
    scale, extra, fifth_bits, codes = b.split(b.reshape(x, (count, sum(sizes))), 1, sizes)
    if block.levels:
        codes = b.concat([b.apply("and", codes, 15), b.apply("shift_right", codes, 4)], 1)
        if block.fifth_bits:
            bits = b.apply("shift_right", b.unsqueeze(fifth_bits, 2), b.constant(range(8), UINT8))
            codes = b.add(codes, b.reshape(b.mul(b.apply("and", bits, 1), 16), codes.shape))
        levels = _look_up(b, block.levels, codes)
    else:
        levels = b.cast(b.cast(codes, INT8), FLOAT32)
    y = b.mul(levels, _number(b, scale))
    if block.extra and block.levels:
        y = b.add(y, _number(b, extra))
    return b.reshape(b.cast(y, element_type(output_dtype)), shape)
