"""Writes the call into the GEMM on wgmma: its tensor maps, its bias and its epilogue."""

from __future__ import annotations

import dataclasses

from onnx2cudnn._backends.candidate import Request
from onnx2cudnn._backends.fixed_epilogue import is_vector_along
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen import gemm, wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._backends.kernels.gemm_wgmma.tiling import Tiling, Work
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.passes.magnitudes import is_8_bit
from onnx2cudnn._declined import Declined
from onnx2cudnn._device.tensor_map import TensorMap, Windows
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import NARROW_FLOATS, with_rank

_INSTRUCTIONS = {"gelu": 14, "gelu_tanh": 14, "silu": 14, "sigmoid": 14, "tanh": 20, "erf": 25}
_INSTRUCTIONS |= {"quantize": 3, "dequantize": 2}


def work_of(request: Request) -> Work | Declined:
    partition, node = request.partition, request.partition.nodes[0]
    if not request.target.has_wgmma:
        return Declined(f"needs Hopper, and this is {request.target}")
    problem = gemm.eight_bit_problem(node) if is_8_bit(node) else gemm.problem_of(request)
    if isinstance(problem, Declined):
        return problem
    if problem.channels % (least := 16 if is_8_bit(node) else 8):
        return Declined(
            f"{problem.channels} channels are not a multiple of the {least} that TMA needs"
        )
    if is_8_bit(node):  # its terms are counted in pairs, which lie in memory as 16-bit floats do
        k, channels, stride = problem.k // 2, problem.channels // 2, problem.pixel_stride // 2
        problem = problem._replace(k=k, channels=channels, pixel_stride=stride)
    result_bytes = _result_bytes(partition, problem)
    if not (result_bytes or is_8_bit(node)):
        return Declined("the epilogue stores another type or layout than the GEMM gives")
    if isinstance(node.op, ops.Conv) and not (problem.is_matrix or node.op.window.suits_tma):
        return Declined("the window's extent, padding or stride is beyond TMA")
    cost = 2 + sum(_INSTRUCTIONS.get(later.op.name, 1) for later in partition.epilogue)
    has_residual = _residual(partition, result_bytes) is not None
    return Work(problem, has_residual, cost, request.target, result_bytes)


def _result_bytes(partition: Partition, problem: gemm.Problem) -> int:
    """The size of a result's element, or 0 where TMA cannot store the results."""
    result = partition.outputs[0]
    dtype = result.layout.dtype
    by_tma = dtype in NARROW_FLOATS or (dtype.itemsize == 1 and problem.n % 16 == 0)
    return dtype.itemsize if by_tma and _lies_as_sums(result, partition.nodes[0]) else 0


def _lies_as_sums(x: Value, node: Node) -> bool:
    y = node.output
    return (x.shape, x.layout.strides) == (y.shape, y.layout.strides) and x.layout.alignment >= 16


def _windows(node: Node) -> Windows:
    assert isinstance(node.op, ops.Conv)
    window = node.op.window
    lower = tuple(-n for n in window.before[::-1])
    upper = tuple(n - k + 1 for n, k in zip(window.after, window.extent, strict=True))[::-1]
    return Windows((*lower, 0)[:2], (*upper, 0)[:2], with_rank(window.strides, 2)[::-1])


def _residual(partition: Partition, result_bytes: int) -> Value | None:
    """An operand of the epilogue that TMA can fetch into the buffers of the results."""
    dtype = partition.outputs[0].layout.dtype
    for x in (x for node in partition.epilogue for x in node.inputs if x in partition.inputs):
        fits = x.layout.dtype.itemsize == 1 if result_bytes == 1 else x.layout.dtype == dtype
        if result_bytes and fits and _lies_as_sums(x, partition.nodes[0]):
            return x
    return None


def _bias(partition: Partition) -> Value | None:
    """A vector that the sums can start from, as the epilogue only adds it to them."""
    node, epilogue = partition.nodes[0], partition.epilogue
    y = node.output
    if is_8_bit(node) or not epilogue or sum(later.inputs.count(y) for later in epilogue) > 1:
        return None
    first = epilogue[0]
    if first.op.name != "add" or y not in first.inputs:
        return None
    (other,) = (x for x in first.inputs if x is not y)
    is_bias = isinstance(other, Weight) and is_vector_along(other, y, gemm.channel_axis(node))
    return other if is_bias else None


def _write_epilogue(source: Source, work: Work, sums: Value, residual: Value | None) -> None:
    """Takes two adjacent sums. It gives floats or codes for TMA to store, or else stores them."""
    result = source.partition.outputs[0]
    parameters = "Index m, Index n, const Tiling::Sum (&sums)[2], const auto& residual"
    with source.block(f"auto epilogue = [&]({parameters})", "};"):
        lanes = gemm.lanes_at_result(source, 2)
        lanes.known[sums] = "sums"
        if residual and work.result_bytes == 2:
            lanes.known[residual] = "residual"
        elif residual:
            lanes.known[residual] = lanes.declare(register_type(residual))
            stored = f"reinterpret_cast<const {c_type(residual.layout.dtype)}*>(&residual)"
            source.line(f"load({lanes.known[residual]}, {stored});")
        if work.result_bytes == 2:
            source.line("return float2{{{0}[0], {0}[1]}};".format(lanes.get(result)))
        elif work.result_bytes == 1:
            codes = lanes.storable(result)
            source.line(f"Vector<{c_type(result.layout.dtype)}, 2> pair;")
            source.line(f"store({codes}, pair.lane);")
            source.line("return pair;")
        else:
            lanes.store(result)


def generate(partition: Partition, work: Work, tiling: Tiling) -> Kernel:
    node, p = partition.nodes[0], work.problem
    source = Source(partition, True, "codegen/mma", "codegen/hopper", "gemm_wgmma/gemm")
    (x, w), y, result = node.inputs, node.output, partition.outputs[0]
    bias, residual = _bias(partition), _residual(partition, work.result_bytes)
    source.constants("Problem", p._asdict())
    more = {
        "registers": tiling.registers,
        "im2col": not p.is_matrix,
        "residual": work.residual,
        "result_bytes": work.result_bytes,
    }
    if is_8_bit(node):
        multiply = wgmma.eight_bit_instruction("multiply_add", tiling.columns, x.dtype, w.dtype)
    else:
        multiply = wgmma.instruction("multiply_add", tiling.columns, c_type(y.layout.dtype))
    source.constants(
        "Tiling", tiling._asdict() | more, f"using Sum = {register_type(y)}; {multiply}"
    )
    with source.block("auto bias = [&](Index n)", "};"):
        source.line("float first[2] = {};")
        if bias:
            source.line(f"load(first, {source.pointer(bias)} + n);")
        source.line("return float2{first[0], first[1]};")
    _write_epilogue(source, work, partition.epilogue[0].output if bias else y, residual)

    box = tiling.depth, tiling.rows
    if p.is_matrix:
        inputs = TensorMap((p.k, p.m), (p.pixel_stride,), box)
    else:
        line = p.width * p.channels
        sizes = p.channels, p.width, p.height, x.shape[0]
        inputs = TensorMap(sizes, (p.channels, line, p.height * line), box, _windows(node))
    own = tiling.depth, 1, tiling.columns // tiling.multicast
    weights = TensorMap((p.channels, p.k // p.channels, p.n), (p.channels, p.k), own)
    per_word = 2 if work.result_bytes == 1 else 1  # TMA is told of 16-bit words
    results = TensorMap((p.n // per_word, p.m), (p.n // per_word,), (tiling.box // per_word, 16))
    maps: tuple[tuple[Value, TensorMap], ...] = (
        (x, inputs),
        (w, weights),
        (result, results),
        (residual or result, results),
    )
    if not work.result_bytes:  # the last two are unused
        maps = maps[:2] * 2
    arguments = ", ".join(source.tensor_map(*pair) for pair in maps)
    kind = c_type(result.layout.dtype)
    source.line("extern __shared__ __align__(1024) char shared[];")
    members = f"{{}}, shared, {source.setting('backwards')}"
    source.line(f"Gemm<Problem, Tiling, {kind}>{{{members}}}.run({arguments}, bias, epilogue);")
    cluster = tiling.multicast * tiling.split
    kernel = source.finish(
        f"wgmma, {tiling}",
        f"{tiling.rows}x{tiling.columns}" + (f"_splitk{tiling.split}" if tiling.split > 1 else ""),
        tiling.clusters * cluster,
        tiling.threads,
        tiling.shared_bytes,
        cluster=cluster,
        awaits=False,
        blocks_at_once=1 if tiling.registers else None,
    )
    # A warp fetches the residual's boxes before it stores the same boxes of the result.
    spent = partition.operands.index(residual) if residual and residual is not x else None
    return dataclasses.replace(kernel, overwritable=spent)
