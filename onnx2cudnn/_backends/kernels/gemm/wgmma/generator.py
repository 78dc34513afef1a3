"""Writes the call into the GEMM on wgmma: its tensor maps, its bias and its epilogue."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.fixed_epilogue import is_vector_along
from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._backends.kernels.gemm.epilogue import lanes_at_result
from onnx2cudnn._backends.kernels.gemm.problem import (
    NOT_A_CONSTANT,
    Problem,
    convolution_of,
    in_16_bit_words,
    problem_of,
    typical_problem,
    window_of,
)
from onnx2cudnn._backends.kernels.gemm.wgmma import phases
from onnx2cudnn._backends.kernels.gemm.wgmma.tiling import Tiling, Work, band, for_any_size
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.tensor_map import TensorMap, Windows
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.products import channel_axis, is_8_bit
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS
from onnx2cudnn._program.kernel import Kernel

_HEADERS = (
    *("phases", "pixel_map", "config", "tile_scheduler", "pipeline"),
    *("producer", "mainloop", "split_k", "epilogue", "gemm"),
)
# Roughly what an op of the epilogue costs for each output, where that is more than one.
_INSTRUCTIONS = {"gelu": 14, "gelu_tanh": 14, "silu": 14, "sigmoid": 14, "tanh": 20, "erf": 25}
_INSTRUCTIONS |= {"quantize": 3, "dequantize": 2}


def is_tf32(node: Node) -> bool:
    return node.inputs[0].layout.dtype == FLOAT32


def suits_tma(window: ops.Window) -> bool:
    """Whether TMA's im2col mode can gather its taps. Padding that is symbolic never reaches it."""
    overhangs = (n - k + 1 for n, k in zip(window.after, window.extent, strict=True))
    corner = max(map(abs, (*window.before, *overhangs)))
    offsets = 1 << 16 // max(window.rank, 2)  # the axes share 16 bits
    return corner < offsets // 2 and max(window.extent) < offsets and max(window.strides) <= 8


def work_of(request: Request) -> Work | Declined:
    partition, node = request.partition, request.partition.nodes[0]
    if isinstance(problem := problem_of(request, True), Declined):
        return problem
    if not isinstance(node.inputs[1], Weight):
        return NOT_A_CONSTANT
    if problem.matrices > 1:
        return Declined("the weights have a batch axis")
    size = node.inputs[0].layout.dtype.itemsize
    if problem.channels * size % 16:
        return Declined(
            f"{problem.channels} channels are not a multiple of the {16 // size} that TMA needs"
        )
    problem = in_16_bit_words(partition)
    out_bytes = _out_bytes(partition, problem)
    if not (out_bytes or is_8_bit(node)):
        return Declined("the epilogue stores another type or layout than the GEMM gives")
    if not (problem.is_matrix or suits_tma(window_of(convolution_of(node)))):
        return Declined("the window's extent, padding or stride is beyond TMA")
    cost = 2 + sum(_INSTRUCTIONS.get(later.op.name, 1) for later in partition.epilogue)
    has_residual = _residual(partition, out_bytes) is not None
    needs_patches = problem.is_transposed and math.prod(node.output.shape[2:-1]) != 1
    products = len(partition.anchors)
    is_line = isinstance(node.op, ops.Conv) and node.op.window.rank == 1
    across, down = (256, 0) if is_line else (8, 32)  # the most that a patch reaches beyond
    most_rows = problem.planes * (problem.out_width + across) * (problem.out_height + down)
    return Work(
        typical_problem(partition),
        *(has_residual, cost, request.target, out_bytes, needs_patches, products),
        has_room_for_patches=partition.most(most_rows) < 1 << 31,
        is_line=is_line,
    )


def _out_bytes(partition: Partition, problem: Problem) -> int:
    """The size of a result's element, or 0 where TMA cannot store the results."""
    result = partition.outputs[0]
    dtype = result.layout.dtype
    by_tma = dtype in NARROW_FLOATS or (dtype.itemsize == 1 and problem.n % 16 == 0)
    by_tma |= dtype == FLOAT32 and partition.nodes[0].inputs[0].layout.dtype not in NARROW_FLOATS
    return dtype.itemsize if by_tma and _pitch(result, partition.nodes[0]) else 0


def _pitch(x: Value, node: Node) -> int | None:
    """In 16-bit words from row to row, where `x` has an element for each sum and suits TMA."""
    if x.shape != node.output.shape or x.layout.alignment < 16 or is_symbolic([x.layout.offset]):
        return None
    nbytes = (x.layout.pitch(x.shape, channel_axis(node)) or 0) * x.layout.dtype.itemsize
    return nbytes // 2 if nbytes and nbytes % 16 == 0 else None


def _input_map(node: Node, p: Problem, tiling: Tiling) -> TensorMap:
    if p.is_matrix:
        return TensorMap((p.k, p.m), (p.pixel_stride,), (tiling.tile_k, tiling.tile_m))
    conv = convolution_of(node)
    window, images = window_of(conv), node.output.shape[0]
    spatial = (p.width, p.height, p.depth)[: 3 if tiling.patch else window.rank]
    strides = tuple(itertools.accumulate(spatial, operator.mul, initial=p.pixel_stride))
    if conv.groups > 1:
        images, strides = p.groups, (*strides[:-1], p.channels)
    if tiling.patch:
        box = tiling.tile_k, *tiling.patch_size(p), 1, 1
        return TensorMap((p.channels, *spatial, images), strides, box)
    lower = tuple(-n for n in window.before)
    upper = tuple(n - k + 1 for n, k in zip(window.after, window.extent, strict=True))
    windows = Windows(lower[::-1], upper[::-1], window.strides[::-1])
    return TensorMap(
        (p.channels, *spatial, images), strides, (tiling.tile_k, tiling.tile_m), windows
    )


def _weight_map(node: Node, work: Work, tiling: Tiling) -> TensorMap:
    p = work.problem
    taps = 1 if isinstance(node.op, ops.MatMul) else math.prod(node.inputs[1].shape[2:])
    sizes = p.channels, taps, node.output.shape[channel_axis(node)]
    box = tiling.tile_k, 1, tiling.tile_n // (work.products * tiling.multicast)
    return TensorMap(sizes, (p.channels, taps * p.channels), box)


def _result_map(x: Value, node: Node, work: Work, tiling: Tiling) -> TensorMap:
    p, pitch = work.problem, _pitch(x, node)
    assert pitch
    words, box = (n * x.layout.dtype.itemsize // 2 for n in (p.n // work.products, tiling.box_n))
    if p.is_transposed:
        return phases.result_map(node, p, pitch, words, box, tiling.patch)
    if tiling.patch:
        plane, across = p.out_width * p.out_height, min(tiling.strip, 16)
        sizes = words, p.out_width, p.out_height, p.planes
        strides, boxes = (pitch, p.out_width * pitch, plane * pitch), (box, across, 16 // across, 1)
        if p.groups > 1:
            return TensorMap((*sizes, p.groups), (*strides, words), (*boxes, 1))
        return TensorMap(sizes, strides, boxes)
    if p.groups > 1:
        return TensorMap((words, p.m, p.groups, 1), (pitch, words, pitch), (box, 16, 1, 1))
    return TensorMap((words, p.m), (pitch,), (box, 16))


def _residual(partition: Partition, out_bytes: int) -> Value | None:
    """An operand of the epilogue that TMA can fetch into the buffers of the results."""
    dtype = partition.outputs[0].layout.dtype
    for x in (x for node in partition.epilogue for x in node.inputs if x in partition.inputs):
        fits = x.layout.dtype.itemsize == 1 if out_bytes == 1 else x.layout.dtype == dtype
        if out_bytes and fits and _pitch(x, partition.nodes[0]):
            return x
    return None


def _accumulator_and_bias(partition: Partition, product: Node) -> tuple[Value, Value | None]:
    """What the accumulators hold in the end. They start from a bias, if that is all it adds."""
    y = product.output
    match [later for later in partition.epilogue for x in later.inputs if x is y]:
        case [add] if add.op.name == "add" and not is_8_bit(product):
            bias = add.operand_beside(y)
            if isinstance(bias, Weight) and is_vector_along(bias, y, channel_axis(product)):
                return add.output, bias
    return y, None


def _write_bias(source: Source, biases: Sequence[Value | None]) -> None:
    with source.block("auto bias = [&](int product, Index n)", "};"):
        source.line("float first[2] = {};")
        for number, bias in enumerate(biases):
            if bias:
                source.line(f"if (product == {number}) load(first, {source.pointer(bias)} + n);")
        source.line("return float2{first[0], first[1]};")


def _write_epilogue(
    source: Source, work: Work, accumulated: Sequence[Value], residual: Value | None
) -> None:
    """Takes pairs of accumulators, and gives floats or codes for TMA to store, or stores them."""
    result = source.partition.outputs[0]
    parameters = "Index m, Index n, const auto& acc, const auto& residual"
    with source.block(f"auto epilogue = [&]({parameters})", "};"):
        lanes = lanes_at_result(source, 2)
        lanes.known |= {y: f"acc[{number}]" for number, y in enumerate(accumulated)}
        if residual and work.out_bytes == 2:
            lanes.known[residual] = "residual"
        elif residual:
            lanes.known[residual] = lanes.declare(register_type(residual))
            stored = f"reinterpret_cast<const {c_type(residual.layout.dtype)}*>(&residual)"
            source.line(f"load({lanes.known[residual]}, {stored});")
        if work.out_bytes == 2:
            source.line("return float2{{{0}[0], {0}[1]}};".format(lanes.get(result)))
        elif work.out_bytes:
            codes = lanes.storable(result)
            source.line(f"Vector<{c_type(result.layout.dtype)}, 2> pair;")
            source.line(f"store({codes}, pair.lane);")
            source.line("return pair;")
        else:
            lanes.store(result)


def _tensor_maps(source: Source, work: Work, tiling: Tiling, residual: Value | None) -> str:
    """As `Gemm::run` takes them."""
    products, result = source.partition.anchors, source.partition.outputs[0]
    node = products[0]

    def factor(x: Value, map: TensorMap) -> str:
        return source.tensor_map(x, map._replace(rounds_to_tf32=is_tf32(node)))

    inputs = factor(node.inputs[0], _input_map(node, work.problem, tiling))
    weights = (f"&{factor(each.inputs[1], _weight_map(each, work, tiling))}" for each in products)
    maps = [inputs, f"{{{', '.join(weights)}}}"]
    if work.out_bytes:
        for x in (result, residual or result):
            maps.append(source.tensor_map(x, _result_map(x, node, work, tiling)))
    else:
        maps += inputs, inputs  # unused, since threads store the results
    return ", ".join(maps)


def generate(partition: Partition, work: Work, tiling: Tiling) -> Kernel:
    node, p = partition.nodes[0], in_16_bit_words(partition)
    clusters, band_height = tiling.clusters, band(work, tiling)
    takes_any_rows = partition.is_capacity and p.is_matrix  # so that a range's buckets share code
    if partition.bucket or takes_any_rows:
        tiling = for_any_size(work, tiling)
    if partition.bucket:
        clusters = tiling.tiles(p) if tiling.split_k > 1 else tiling.clusters
    work = work._replace(problem=p)
    own_headers = (f"gemm/wgmma/{name}" for name in _HEADERS)
    source = Source(partition, True, "codegen/mma", "codegen/hopper", *own_headers)
    (x, w), y, result = node.inputs, node.output, partition.outputs[0]
    residual = _residual(partition, work.out_bytes)
    sizes = (p._replace(width=1, out_width=1) if takes_any_rows else p)._asdict()
    passed = ["m"] if takes_any_rows else []
    problem = source.constants("Problem", sizes | phases.constants(node), passed=passed)
    more = {
        "registers": tiling.registers,
        "im2col": not p.is_matrix,
        "residual": work.residual,
        "out_bytes": work.out_bytes,
        "products": work.products,
        "band": band_height,
        "is_tf32": is_tf32(node),
        "rows_of_each": tiling.rows(p) // partition.live.total if partition.live else 0,
    }
    if x.layout.dtype.itemsize != 2:
        multiply = wgmma.other_width_instruction("wgmma", tiling.tile_n, x.dtype, w.dtype)
    else:
        multiply = wgmma.instruction("wgmma", tiling.tile_n, c_type(y.layout.dtype))
    source.constants(
        "Tiling", tiling._asdict() | more, f"using Acc = {register_type(y)}; {multiply}"
    )
    started = [_accumulator_and_bias(partition, product) for product in partition.anchors]
    _write_bias(source, [bias for _, bias in started])
    _write_epilogue(source, work, [y for y, _ in started], residual)

    if p.is_transposed:
        inputs_adjacent = Layout.dense(w.layout.dtype, w.shape, (*range(1, w.rank), 0))
        source.restaged[partition.operands.index(w)] = inputs_adjacent
    arguments = _tensor_maps(source, work, tiling, residual)
    kind = c_type(result.layout.dtype)
    source.line("extern __shared__ __align__(1024) char shared[];")
    live_rows = source.live_rows() if partition.live else "nullptr"
    members = f"{{{problem}}}, shared, {source.setting('backwards')}, {live_rows}"
    source.line(f"Gemm<Problem, Tiling, {kind}>{{{members}}}.run({arguments}, bias, epilogue);")
    cluster = tiling.multicast * tiling.split_k
    kernel = source.finish(
        f"wgmma, {tiling}",
        f"{'patch_' if tiling.patch else ''}{tiling.tile_m}x{tiling.tile_n}"
        + (f"_splitk{tiling.split_k}" if tiling.split_k > 1 else ""),
        clusters * cluster,
        tiling.threads,
        tiling.shared_bytes,
        cluster=cluster,
        awaits=False,
        blocks_at_once=1 if tiling.registers else None,
    )
    # A warp fetches the residual's boxes before it stores the same boxes of the result.
    is_alike = residual and residual is not x and residual.layout.strides == result.layout.strides
    spent = partition.operands.index(residual) if residual and is_alike else None
    return dataclasses.replace(kernel, overwritable=spent)
