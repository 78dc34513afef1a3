"""ONNX Runtime's weights of a few bits, with a scale for each block."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.microsoft.codes import in_rows, unpacked_codes
from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN, with_bias
from onnx2cudnn._importer.lowerings.onnx.indexing import gather
from onnx2cudnn._importer.lowerings.onnx.quantization import for_each_element, packed_weights
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, FLOATS, SMALL_FLOATS, UINT8, require, with_axis

# The numbers that bitsandbytes' codes stand for: a 4-bit float, and quantiles of a normal.
_FP4_MAGNITUDES = tuple(n / 12 for n in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_FP4 = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _scaled(b: Tracer, codes: Value, scales: Value, zeros: Value | float) -> Value:
    scale = b.widen(scales)
    zeros = b.cast(zeros, scale.dtype) if isinstance(zeros, Value) else zeros
    return b.cast(b.mul(b.sub(b.cast(codes, scale.dtype), zeros), scale), scales.dtype)


@lowers("MatMulNBits", domain=DOMAIN)
def matmul_nbits(
    b: Tracer,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0, 1, 2] = 0,
) -> Value:
    """`accuracy_level` is the least precision that it allows for `x`. The session's is used."""
    if not packed.size:  # a projection that is left out
        return with_bias(b, b.full((*x.shape[:-1], N), 0, x.dtype), bias)

    def rows(operand: Value) -> Value:
        return b.reshape(operand, (N, operand.size // N))

    packed, scales = rows(packed), rows(scales)
    if weight_prepacked:
        packed = in_rows(b, packed, bits, interleaved=weight_prepacked == 1)
    if zeros and zeros.dtype not in FLOATS:
        zeros = b.narrow(unpacked_codes(b, rows(zeros), bits), 1, 0, scales.shape[1])
    zeros = zeros and rows(zeros)
    if groups:

        def spread(parameter: Value) -> Value:
            return gather(b, parameter, b.narrow(groups, 0, 0, K), axis=1)

        codes = b.narrow(unpacked_codes(b, packed, bits), 1, 0, K)
        w = _scaled(b, codes, spread(scales), spread(zeros) if zeros else 2 ** (bits - 1))
    else:
        require(scales.shape[1] == -(-K // block_size), f"{scales.type} does not suit its blocks")
        # Tensor cores take columns eight at a time.
        whole = [b.pad(each, (0, 0), (-N % 8, 0)) for each in (packed, scales, zeros) if each]
        w = b.narrow(unpack(b, bits, block_size, *whole), 1, 0, K)
    y = b.matmul(x, b.move_axis(w, 0, 1))
    return with_bias(b, b.narrow(y, y.rank - 1, 0, N), bias)


def unpack(
    b: Tracer, bits: int, block_size: int, packed: Value, scales: Value, *zeros: Value
) -> Value:
    """The weights that packed rows stand for. They stay packed on the device."""
    whole = (*scales.shape[:-1], scales.shape[-1] * block_size * bits // 8)
    fits = packed.type == (UINT8, whole) and all(x.shape == scales.shape for x in zeros)
    require(fits and scales.dtype in FLOATS, f"{packed.type} does not suit scales of {scales.type}")
    op = ops.Unpack(scales.dtype, bits, block_size, 2 ** (bits - 1))
    return b.emit(op, packed, scales, *zeros)


@lowers("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    b: Tracer,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index out of range gives zeros. A table of uint8 is packed along its last axis."""
    op, axis = ops.Gather(table.axis(gather_axis), fills=True), table.axis(quantize_axis)
    require(scales.dtype in FLOATS, f"its scales cannot be {scales.dtype}")
    require(not zeros or zeros.dtype == table.dtype, f"its zero points must be {table.dtype}")
    if table.dtype in SMALL_FLOATS:
        require(not zeros, f"a table of {table.dtype} takes no zero points")
        block_size = block_size or max(table.shape[axis], 1)
    require(block_size > 0, f"block_size cannot be {block_size} for a table of {table.dtype}")
    if table.dtype != UINT8:
        return _gather_codes(b, op, table, indices, scales, zeros, axis, block_size)
    last, width = table.rank - 1, table.shape[-1] * 8 // bits
    require(axis == last, "a packed table's blocks lie along its last axis")
    given = [b.narrow(unpacked_codes(b, zeros, bits), last, 0, scales.shape[-1])] if zeros else []
    whole_blocks = b.pad_end(table, last, -width % block_size * bits // 8)
    weights = unpack(b, bits, block_size, whole_blocks, scales, *given)
    require(op.axis != last, "a packed table cannot be gathered along its last axis")
    return b.narrow(rows := b.emit(op, weights, indices), rows.rank - 1, 0, width)


def _gather_codes(
    b: Tracer,
    op: ops.Gather,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None,
    axis: int,
    block_size: int,
) -> Value:
    """For a table with one code in each element. Only what is gathered is dequantised."""
    length, given = table.shape[axis], [x for x in (scales, zeros) if x]
    blocks = with_axis(table.shape, axis, -(-length // block_size))
    for x in given:
        fits = x.rank == table.rank and equal(x.shape[axis], blocks[axis])
        require(fits, f"{x.type} does not suit {table.type} in blocks of {block_size}")
    if (op.axis, axis) == (0, 1):
        if weights := packed_weights(b, table, scales, zeros, axis, block_size, scales.dtype):
            return b.emit(op, weights, indices)

    def gathered(parameter: Value) -> Value:
        parameter = b.expand(b.cast(parameter, FLOAT32), blocks)
        if axis == op.axis:
            return b.emit(op, for_each_element(b, parameter, axis, block_size, length), indices)
        moved = axis + indices.rank - 1 if axis > op.axis else axis
        return for_each_element(b, b.emit(op, parameter, indices), moved, block_size, length)

    return b.emit(ops.Dequantize(scales.dtype), b.emit(op, table, indices), *map(gathered, given))


@lowers("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    b: Tracer,
    x: Value,
    packed: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 1,
) -> Value:
    """`training_mode` changes only how ONNX Runtime stores things."""
    codes = unpacked_codes(b, b.reshape(packed, (packed.size,)), 4, high_first=True)
    levels = b.constant(_NF4 if quant_type else _FP4, FLOAT32)
    values = b.emit(ops.Gather(0), levels, b.narrow(codes, 0, 0, count := N * K))
    scales = for_each_element(b, b.reshape(absmax, (absmax.size,)), 0, block_size, count)
    w = b.reshape(_scaled(b, values, scales, 0), (N, K))
    return b.matmul(x, b.move_axis(w, 0, 1) if transB else w)
