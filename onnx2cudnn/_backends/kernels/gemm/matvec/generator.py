"""Writes the norm before the products of `matvec.cuh`, and the epilogue after them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._backends.kernels.gemm.matvec.operands import (
    STEP_BYTES,
    headers_for,
    is_scalar,
    lanes_at,
    matrix_of,
    products_of,
    row_pitch,
    weights_of,
)
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32
from onnx2cudnn._program.kernel import Kernel

_COLUMNS = 8  # of a tile
_LOADS_IN_FLIGHT = 8  # for each thread
_WARPS_TO_FILL_A_MULTIPROCESSOR = 16
_PADDING = 32  # elements between normalised rows, which puts neighbours in different banks


class Tiling(NamedTuple):
    warps: int
    split: int  # warps that share a tile, each with a part of K


def _steps(product: Node) -> int:
    return -(-product.inputs[1].shape[0] * matrix_of(product).bits // (8 * STEP_BYTES))


def tilings(partition: Partition, target: Target) -> list[Tiling]:
    """Likeliest first: enough warps to keep the memory busy, and no more."""
    w = (product := products_of(partition)[0]).inputs[1]
    wanted = target.multiprocessors * _WARPS_TO_FILL_A_MULTIPROCESSOR * _COLUMNS / w.shape[1]
    wanted = min(wanted, max(8, _steps(product) / _LOADS_IN_FLIGHT))
    splits = [split for split in (1, 2, 4, 8, 16) if split <= _steps(product)]
    splits.sort(key=lambda split: abs(math.log(split / wanted)))
    return [Tiling(max(8, split), split) for split in splits]


def generate(request: Request, tiling: Tiling) -> Kernel:
    partition = request.partition
    products = products_of(partition)
    headers = *headers_for(products), "rows/team", "gemm/matvec/matvec"
    source = Source(partition, not partition.bucket, *headers)
    (x, w), y = products[0].inputs, products[0].output
    (k, n), rows, element = w.shape, math.prod(x.shape[:-1]), c_type(w.layout.dtype)
    in_flight = _LOADS_IN_FLIGHT // (2 if matrix_of(products[0]).unpack else 1)
    depth = min(-(-_steps(products[0]) // tiling.split), in_flight // len(products))
    source.constants("Problem", {"n": n, "k": k, "count": len(products)})
    norm = next((node for node in partition.anchors if isinstance(node.op, ops.Norm)), None)
    more = {
        "depth": depth,
        "staged": bool(norm),
        "scalar_rows": partition.most(rows) if is_scalar(request) else 0,
    }
    source.constants("Tiling", tiling._asdict() | more)
    kind, weights = weights_of(source, products)
    source.line(f"Matvec<Problem, Tiling, {element}, {kind}> matvec({{{weights}}});")
    for weight in (each for each in partition.inputs if isinstance(each, Weight)):
        if weight.size in (k, n):
            nbytes = weight.size * weight.layout.dtype.itemsize
            source.line(f"prefetch({source.pointer(weight)}, {nbytes});")
    source.line("await_predecessor();")

    # The epilogue's operands are loaded now, so that they arrive with the weights.
    row = source.let(f"min(Index(matvec.row()), {source.size(rows - 1)})")
    lanes = lanes_at(source, y, row, source.let("matvec.column()"), 2)
    for operand in _read_after(partition, products):
        lanes.get(operand)

    shared_bytes, threads = 0, 32 * tiling.warps
    if norm:
        pitch: int | None = k + _PADDING
        shared_bytes = partition.most(rows) * (k + _PADDING) * w.layout.dtype.itemsize
        source.line(f"extern __shared__ __align__(16) {element} normalised[];")
        _normalise(source, norm, x.root, threads)
        first = "normalised"
    else:
        first, pitch = source.pointer(x), row_pitch(x)
    source.line(f"float acc[{len(products)}][2];")
    with source.block(f"if (matvec.multiply(acc, {first}, {pitch}, {source.size(rows)}))"):
        lanes.known |= {product.output: f"acc[{i}]" for i, product in enumerate(products)}
        lanes.store(partition.outputs[-1])
    blocks = -(-n // (_COLUMNS * tiling.warps // tiling.split))
    label, variant = f"matvec, split {tiling.split}", f"matvec_splitk{tiling.split}"
    return source.finish(
        label, variant, blocks, threads, shared_bytes, awaits=False, prefetches=False
    )


def _read_after(partition: Partition, products: list[Node]) -> Iterator[Value]:
    computed = {product.output for product in products}
    for node in partition.nodes:
        if not computed.isdisjoint(node.inputs):
            computed.add(node.output)
            yield from (x for x in node.inputs if x in partition.inputs)


def _normalise(source: Source, norm: Node, result: Value, threads: int) -> None:
    """Every block normalises all rows into shared memory, with a team of threads for each."""
    op, (x,), partition = norm.op, norm.inputs, source.partition
    assert isinstance(op, ops.Norm)
    k, rows = x.shape[-1], math.prod(x.shape[:-1])
    team = threads >> (partition.most(rows) - 1).bit_length()
    # Teams past the last row repeat it, since every thread must reach each barrier.
    row = source.let(f"min(Index(threadIdx.x / {team}), {source.size(rows - 1)})")

    @contextmanager
    def elements() -> Iterator[Lanes]:
        column = f"const Index column = (item * {team} + threadIdx.x % {team}) * 8"
        items = -(-k // (8 * team))
        loop = f'_Pragma("unroll 4") for (int item = 0; item < {items}; ++item)'
        with source.block(f"{loop} if ({column}; column < {k})"):
            yield lanes_at(source, x, row, "column", 8)

    def mean(term: str) -> str:
        source.line(f"float {(total := source.name())}[1] = {{}};")
        with elements() as lanes:
            source.line(f"EACH(l, 8) {total}[0] += {term.format(f'{lanes.get(x)}[l]')};")
        source.line(f"team_combine<{team}, 1, {threads}>({total}, fn_add<float>);")
        return source.let(f"{total}[0] / {k}", "float")

    centre = mean("{0}") if op.centred else "0.f"
    variance = mean(f"({{0}} - {centre}) * ({{0}} - {centre})")
    factor = source.let(f"rsqrt({variance} + {source.number(op.epsilon, FLOAT32)})", "float")
    with elements() as lanes:
        lanes.known[norm.output] = lanes.declare(
            "float", f"({lanes.get(x)}[l] - {centre}) * {factor}"
        )
        address = f"normalised + {row} * {k + _PADDING} + column"
        source.line(f"matvec.stage({lanes.get(result)}, {address});")
        for y in partition.outputs[:-1]:  # the residual sum
            with source.block("if (blockIdx.x == 0)"):
                lanes.store(y)
    source.line("__syncthreads();")
