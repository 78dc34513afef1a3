"""The rows and the weights of a group of products, as both of its kernels take them."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32

MOST_ROWS = 8  # of the kernel that stages none
STEP_BYTES = 64  # of each column, in one load of a warp


class Matrix(NamedTuple):
    """A product's second operand, by what is stored: its numbers, or their codes and scales."""

    stored: list[Weight]
    unpack: ops.Unpack | None
    gather: Node | None  # which picks each batch's matrix from a stack
    bits: int

    @staticmethod
    def of(w: Value) -> Matrix | None:
        """None unless it comes from weights alone, which have their terms last."""
        if isinstance(w, Weight):
            return Matrix([w], None, None, 8 * w.layout.dtype.itemsize) if w.rank == 2 else None
        if w.op != ops.Transpose((*range(w.rank - 2), w.rank - 1, w.rank - 2)):
            return None
        table = w.source
        unpack = table.op if isinstance(table.op, ops.Unpack) else None
        parts = [*table.node.inputs] if table.node and unpack else [table]
        gather = parts[0].node
        if gather:
            gathers = [x.node for x in parts if x.node and isinstance(x.op, ops.Gather)]
            picks = {(each.op, each.inputs[1]) for each in gathers}
            if len(gathers) < len(parts) or len(picks) > 1 or gather.op.axis:  # type: ignore[attr-defined]
                return None
            parts = [each.inputs[0] for each in gathers]
        stored = [
            x for x in parts if isinstance(x, Weight) and x.rank == w.rank == 2 + bool(gather)
        ]
        if len(stored) < len(parts) or not all(x.layout.is_dense(x.shape) for x in stored):
            return None
        if unpack and (unpack.rows or unpack.block * unpack.bits % 128):
            return None  # a load's terms must share their scale
        if not (unpack or stored[0].layout.dtype == w.layout.dtype):
            return None
        return Matrix(
            stored, unpack, gather, unpack.bits if unpack else 8 * w.layout.dtype.itemsize
        )


def matrix_of(product: Node) -> Matrix:
    matrix = Matrix.of(product.inputs[1])
    assert matrix
    return matrix


def is_tiled(product: Node) -> bool:
    """Also for an open length, however short, as one more guard would cost one more compiling."""
    x, w = product.inputs
    return w.rank > 2 or is_symbolic(x.shape[1:-1]) or math.prod(x.shape[:-1]) > MOST_ROWS


def is_scalar(request: Request) -> bool:
    """Whether it must do without tensor cores."""
    dtype = products_of(request.partition)[0].inputs[1].layout.dtype
    return (dtype == FLOAT32 and request.exact) or bool(why_not_on_mma(dtype, request.target))


def row_pitch(x: Value) -> int | None:
    """The elements from one row to the next, if each is contiguous and starts on 16 bytes."""
    matrix = x.layout.reshaped(x.shape, (math.prod(x.shape[:-1]), x.shape[-1]))
    if not matrix or is_symbolic(matrix.strides) or matrix.strides[1] != 1:
        return None
    return None if matrix.strides[0] % 8 else matrix.strides[0]


def products_of(partition: Partition) -> list[Node]:
    return [node for node in partition.anchors if isinstance(node.op, ops.MatMul)]


def headers_for(products: list[Node]) -> list[str]:
    packed = ["gemm/matvec/packed"] if matrix_of(products[0]).unpack else []
    return ["codegen/mma", "gemm/matvec/weights", *packed]


def weights_of(source: Source, products: list[Node]) -> tuple[str, str]:
    """Their type in CUDA, and one of it for each product."""
    matrices, element = [*map(matrix_of, products)], c_type(products[0].inputs[1].layout.dtype)
    values = ", ".join(f"{{{', '.join(map(source.pointer, each.stored))}}}" for each in matrices)
    if not (op := matrices[0].unpack):
        return f"DenseWeights<{element}>", values
    _, scale, *zero = (c_type(x.layout.dtype) for x in matrices[0].stored)
    form = element, op.bits, op.block, op.zero, scale, *(zero or ["u8"]), len(zero)
    return f"PackedWeights<{', '.join(map(str, form))}>", values


def lanes_at(source: Source, x: Value, row: str, column: str, width: int) -> Lanes:
    coordinates = ["0"] * (x.rank - 1) + [column]
    place(source, coordinates, row, runs(x.shape, range(x.rank - 1), None), 1)
    return Lanes(source, coordinates, x.rank - 1, width)
