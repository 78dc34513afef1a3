"""Chooses the tiles of `tiled.cuh`, and writes its call and its epilogue."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.lanes import element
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
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._program.kernel import Kernel

_MOST_STAGED_BYTES = 128  # of rows, that a thread holds on their way to shared memory
_MOST_SCALAR_ROWS = 8
_WARPS, _WARPGROUP, _LEAST_ROWS_ON_WGMMA = (4, 8), 4, 32
# Fitted to timings on an H200, and used only to order the candidates. In cycles: those of a block,
# of being in a cluster, and of a chunk, which takes more for each row and for unpacking.
_STARTING, _CLUSTERING, _CHUNK, _ROW, _UNPACKING = 5500, 4000, 300, 39, 1000
_ROW_ON_WGMMA = 12
_WEIGHTS_IN_A_CHUNK, _BLOCK_BYTES, _MEMORY_BYTES = 1 << 15, 45, 19  # the last two in a cycle
_IN_WHOLE_CLUSTERS = {4: 0.9, 8: 0.84}  # the share of the multiprocessors


class Tiling(NamedTuple):
    """The constants of `Tiling` in tiled.cuh."""

    rows: int
    across: int
    slices: int
    split: int
    span: int
    chunks: int


def _stack_and_rows(product: Node) -> tuple[int, int]:
    """How many matrices the product has, and how many rows meet each."""
    x, w = product.inputs
    return (x.shape[0], x.shape[1]) if w.rank > 2 else (1, math.prod(x.shape[:-1]))


def _columns(tiling: Tiling, products: int) -> int:
    return tiling.across * 32 // products


def _shared_bytes(tiling: Tiling, products: int, itemsize: int) -> int:
    staged = tiling.rows * (tiling.slices * tiling.span * itemsize + 64)
    return max(
        staged, tiling.slices * products * tiling.rows * (_columns(tiling, products) + 4) * 4
    )


def _is_on_wgmma(request: Request, tiling: Tiling) -> bool:
    """The warps of a warpgroup must take the same terms."""
    dtype = products_of(request.partition)[0].inputs[1].layout.dtype
    is_wide = tiling.across >= _WARPGROUP and tiling.rows >= _LEAST_ROWS_ON_WGMMA
    return is_wide and request.target.has_wgmma and dtype.itemsize == 2


def tilings(request: Request) -> list[Tiling]:
    """Likeliest first."""
    partition, target = request.partition, request.target
    products = products_of(partition)
    w, matrix = products[0].inputs[1], matrix_of(products[0])
    (k, n), itemsize = w.shape[-2:], w.layout.dtype.itemsize
    stack, all_rows = map(partition.most, _stack_and_rows(products[0]))
    span = max(256 // itemsize, 8 * STEP_BYTES // matrix.bits)

    def cycles(t: Tiling) -> float:
        tiles = stack * -(-n // _columns(t, len(products)))
        blocks, weights = tiles * -(-all_rows // t.rows) * t.split, t.across * 32 * t.slices * span
        rows = t.rows * (_ROW_ON_WGMMA if _is_on_wgmma(request, t) else _ROW)
        arithmetic = (rows + _UNPACKING * bool(matrix.unpack)) * weights / _WEIGHTS_IN_A_CHUNK
        loaded = weights * matrix.bits / 8 + t.rows * t.slices * span * itemsize
        each = math.ceil(blocks / (target.multiprocessors * _IN_WHOLE_CLUSTERS.get(t.split, 1)))
        at_once = min(each, max(_WARPS) // (t.across * t.slices))  # on one multiprocessor
        chunk = _CHUNK + at_once * max(arithmetic, loaded / _BLOCK_BYTES)
        block = _STARTING + t.chunks * chunk + _CLUSTERING * (t.split > 1)
        waves = math.ceil(each / at_once)
        memory = stack * len(products) * n * k * matrix.bits / 8 / _MEMORY_BYTES
        return math.hypot(waves * block, memory / target.multiprocessors)

    most_rows = min(2 * all_rows - 1, _MOST_SCALAR_ROWS if is_scalar(request) else 64)
    found = []
    for rows, across, slices, split in itertools.product((8, 16, 32, 64), *[(1, 2, 4, 8)] * 3):
        chunk = slices * span
        tiling = Tiling(rows, across, slices, split, span, -(-k // (chunk * split)))
        if (
            across * slices in _WARPS
            and rows <= max(most_rows, 8)
            and rows * chunk * itemsize <= _MOST_STAGED_BYTES * 32 * across * slices
            and split <= min(target.largest_cluster, -(-k // chunk))
            and _shared_bytes(tiling, len(products), itemsize) <= target.shared_bytes
        ):
            found.append(tiling)
    return sorted(found, key=cycles)


def generate(request: Request, tiling: Tiling) -> Kernel:
    partition = request.partition
    products = products_of(partition)
    on_wgmma = _is_on_wgmma(request, tiling)
    staging = ["codegen/hopper", "gemm/matvec/rows_wgmma"] if on_wgmma else ["gemm/matvec/rows_mma"]
    headers = *headers_for(products), *staging, "codegen/cluster", "gemm/matvec/tiled"
    source, matrix = Source(partition, not partition.bucket, *headers), matrix_of(products[0])
    (x, w), y = products[0].inputs, products[0].output
    (k, n), (stack, rows) = w.shape[-2:], _stack_and_rows(products[0])
    source.constants("Problem", {"n": n, "k": k, "count": len(products)})
    # A chunk of dense weights takes four loads of each column, and one of packed weights fewer.
    ahead = min(2 if matrix.bits * tiling.span <= 16 * STEP_BYTES else 1, tiling.chunks)
    is_sparse, term = x.node in partition.nodes and not on_wgmma, c_type(w.layout.dtype)
    source.constants(
        "Tiling",
        tiling._asdict() | {"ahead": ahead, "scalar": is_scalar(request), "sparse": is_sparse},
        wgmma.instruction("wgmma", tiling.rows, term, a_in_registers=True) if on_wgmma else "",
    )
    kind, weights = weights_of(source, products)

    # Tiles that share their weights are neighbours, so that all but one find them in L2.
    columns = _columns(tiling, len(products))
    tiles = stack, -(-n // columns), -(-partition.most(rows) // tiling.rows)
    batch, across, down = source.unravel(source.let(f"blockIdx.x / {tiling.split}"), tiles)
    own_rows = source.let(
        f"min({source.size(rows)} - {down} * {tiling.rows}, Index({tiling.rows}))"
    )
    top = source.let(f"{batch} * {source.size(rows)} + {down} * {tiling.rows}")
    source.line("extern __shared__ __align__(16) char shared[];")
    form = f"Problem, Tiling, {term}, {kind}, {'RowsForWgmma' if on_wgmma else 'RowsForMma'}"
    source.line(f"TiledMatvec<{form}> matvec{{shared, int({across}) * {columns}}};")
    has_weights = "true"
    if matrix.gather:
        source.line("await_predecessor();")
        number, has_weights = _picked(source, matrix.gather, batch)
        source.line(f"if ({has_weights}) matvec.start({{{weights}}}, {number});")
    else:
        source.line(f"matvec.start({{{weights}}}, 0);")
        source.line("await_predecessor();")

    parameters = f"Index row, Index column, const float (&sums)[{len(products)}][4]"
    with source.block(f"auto epilogue = [&]({parameters})", "};"):
        lanes = lanes_at(source, y, source.let(f"{top} + row"), "column", 4)
        lanes.known |= {product.output: f"sums[{i}]" for i, product in enumerate(products)}
        lanes.store(partition.outputs[-1])
    with source.block("auto source_of = [&](Index row) -> int", "};"):
        if x.node in partition.nodes:
            place = source.let(f"{down} * {tiling.rows} + row")
            source.line("return {1} ? {0} : -1;".format(*_picked(source, x.node, batch, place)))
            x = x.node.inputs[0]
        else:
            source.line(f"return {top} + row;")
    rows_of_x = f"{source.pointer(x)}, {row_pitch(x)}, {own_rows}"
    source.line(f"matvec.run({rows_of_x}, {has_weights}, source_of, epilogue);")
    size, title = f"{tiling.rows}x{columns}", "matvec on wgmma" if on_wgmma else "matvec"
    return source.finish(
        f"{title}, {size} tiles, K split {tiling.slices}x{tiling.split} ways",
        f"matvec_{size}",
        math.prod(tiles) * tiling.split,
        32 * tiling.across * tiling.slices,
        _shared_bytes(tiling, len(products), w.layout.dtype.itemsize),
        tiling.split,
        awaits=False,
        prefetches=False,
    )


def _picked(source: Source, gather: Node, *coordinates: str) -> tuple[str, str]:
    """The place in its table of a gathered matrix or row, and whether there is one."""
    assert isinstance(gather.op, ops.Gather)
    table, indices = gather.inputs
    given, count = (
        source.let(element(source, indices, coordinates), "i64"),
        source.size(table.shape[0]),
    )
    if not gather.op.fills:
        return source.let(f"checked_index({given}, {count}, {source.fault()})"), "true"
    is_inside = source.let(f"{given} >= -{count} && {given} < {count}", "bool")
    return f"({given} < 0 ? {given} + {count} : {given})", is_inside
