"""How each anchor computes its result at one position, in one thread.

The convolutions and the matrix multiplication here are plain loops, for what no library takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, element
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight, is_resolved
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.products import is_depthwise
from onnx2cudnn._ir.types import INT8, UINT8, extremes

Body: TypeAlias = Callable[[Lanes, Any], str]
# Whether lanes that are adjacent along an axis of the result read adjacent inputs.
KeepsAdjacent: TypeAlias = Callable[[Any, int, int], bool]

ANCHORS: dict[type[ops.Op], tuple[Body, KeepsAdjacent]] = {}


def _anchor(
    op: type[ops.Op], keeps_adjacent: KeepsAdjacent = lambda *_: False
) -> Callable[[Body], Body]:
    return lambda body: ANCHORS.setdefault(op, (body, keeps_adjacent))[0]


def replaced(coordinates: Sequence[str], axis: int, coordinate: str) -> list[str]:
    return [*coordinates[:axis], coordinate, *coordinates[axis + 1 :]]


def _inside(source: Source, coordinate: str, size: int) -> str:
    return f"Count({coordinate}) < Count({source.size(size)})"


@_anchor(
    ops.Concat,
    lambda node, axis, width: (
        axis != node.op.axis or all(x.shape[axis] % width == 0 for x in node.inputs)
    ),
)
def _concat(at: Lanes, node: Any) -> str:
    source, axis = at.source, node.op.axis
    result, start = at.declare(register_type(node.output)), 0
    for piece in node.inputs:
        local = source.let(f"{at.coordinates[axis]} - {source.size(start)}")
        with source.block(f"if ({_inside(source, local, piece.shape[axis])})"):
            at.assign(
                result, f"{at.read(piece, replaced(at.coordinates, axis, local), at.axis)}[l]"
            )
        start += piece.shape[axis]
    return result


@_anchor(ops.Pad, lambda node, axis, _: not node.op.before[axis] and not node.op.after[axis])
def _pad(at: Lanes, node: Any) -> str:
    source, (x, fill) = at.source, node.inputs
    result, coordinates, tests = at.read(fill, [], None), at.coordinates.copy(), []
    for axis, (before, after) in enumerate(zip(node.op.before, node.op.after, strict=True)):
        if before or after:
            coordinates[axis] = source.let(f"{coordinates[axis]} - {source.size(before)}")
            tests.append(_inside(source, coordinates[axis], x.shape[axis]))
    with source.block(f"if ({' && '.join(tests)})"):
        at.assign(result, f"{at.read(x, coordinates, at.axis)}[l]")
    return result


def checked(source: Source, indices: Value, coordinates: Sequence[str], size: int) -> str:
    """An index, resolved. One that is out of range is reported, and becomes 0."""
    index = element(source, indices, coordinates)
    if is_resolved(indices):  # the limit is for autotuning's noise
        return source.let(f"min(Count({index}), Count({source.size(size - 1)}))")
    return source.let(f"checked_index({index}, {source.size(size)}, {source.fault()})")


@_anchor(ops.Append, lambda node, axis, _: axis > node.op.axis)
def _append(at: Lanes, node: Any) -> str:
    """Into a new tensor. A state's cache grows in place, in a kernel of its own."""
    source, axis, (past, new, starts) = at.source, node.op.axis, node.inputs
    result, row = at.declare(register_type(past), "0"), at.coordinates[axis]
    start = element(source, starts, [at.coordinates[0]] + ["0"] * (starts.rank - 1))
    local = source.let(f"{row} - {start}")
    with source.block(f"if ({local} < 0 && {_inside(source, row, past.shape[axis])})"):
        at.assign(result, f"{at.read(past, at.coordinates, at.axis)}[l]")
    with source.block(f"if ({_inside(source, local, new.shape[axis])})"):
        at.assign(result, f"{at.read(new, replaced(at.coordinates, axis, local), at.axis)}[l]")
    return result


@_anchor(ops.Gather, lambda node, axis, _: not 0 <= axis - node.op.axis < node.inputs[1].rank)
def _gather(at: Lanes, node: Any) -> str:
    (x, indices), start = node.inputs, node.op.axis
    source, end = at.source, start + indices.rank
    axis = at.axis if at.axis is None or at.axis < start else at.axis - indices.rank + 1

    def read(index: str) -> str:
        if not x.size:
            return at.declare(register_type(x), "0")
        coordinates = [*at.coordinates[:start], index, *at.coordinates[end:]]
        return at.read(x, coordinates, axis if at.width > 1 else None)

    if not node.op.fills:
        return read(checked(source, indices, at.coordinates[start:end], x.shape[start]))
    given = source.let(element(source, indices, at.coordinates[start:end]), "i64")
    result, size = at.declare(register_type(x), "0"), f"i64({source.size(x.shape[start])})"
    with source.block(f"if ({given} >= -{size} && {given} < {size})"):
        at.assign(result, f"{read(source.let(f'{given} < 0 ? {given} + {size} : {given}'))}[l]")
    return result


@_anchor(ops.GatherElements)
def _gather_elements(at: Lanes, node: Any) -> str:
    (x, indices), axis = node.inputs, node.op.axis
    index = checked(at.source, indices, at.coordinates, x.shape[axis])
    return (
        at.read(x, replaced(at.coordinates, axis, index), None)
        if x.size
        else at.declare(register_type(x), "0")
    )


@_anchor(
    ops.Unpack,
    lambda node, axis, width: (
        axis == node.output.rank - 1
        and node.op.block % width == 0
        and width * node.op.bits % 8 == 0
    ),
)
def _unpack(at: Lanes, node: Any) -> str:
    source, op, (packed, scales, *zeros) = at.source, node.op, node.inputs
    *row, column = at.coordinates
    if op.start:
        row[0] = source.let(f"{row[0]} + {source.size(op.start)}")
    block, in_byte = [*row, source.let(f"{column} / {op.block}")], 8 // op.bits
    scale, zero = (
        element(source, scales, block),
        element(source, zeros[0], block) if zeros else op.zero,
    )
    bytes = Lanes(source, (), None, -(-at.width // in_byte))
    codes = bytes.read(
        packed, [*row, source.let(f"{column} / {in_byte}")], len(row) if bytes.width > 1 else None
    )
    place = "l" if at.width > 1 else column
    code = f"u8({codes}[l / {in_byte}] >> {place} % {in_byte} * {op.bits} & {2**op.bits - 1})"
    return at.declare("float", f"(from_code({code}) - {zero}) * {scale}")


@_anchor(ops.Interpolate, lambda node, axis, _: axis != node.op.axis)
def _interpolate(at: Lanes, node: Any) -> str:
    (x, positions, weights), axis, source = node.inputs, node.op.axis, at.source
    result = at.declare(register_type(x), "0")
    with source.block(f"for (Index tap = 0; tap < {source.size(positions.shape[1])}; ++tap)"):
        position, weight = (
            element(at.source, table, [at.coordinates[axis], "tap"])
            for table in (positions, weights)
        )
        term = at.read(x, replaced(at.coordinates, axis, position), at.axis)
        at.assign(result, f"{result}[l] + {term}[l] * {weight}")
    return result


@_anchor(ops.Sample, lambda node, axis, _: axis == 1)
def _sample(at: Lanes, node: Any) -> str:
    (x, points), source = node.inputs, at.source
    (image, channel, *place), kind = at.coordinates, register_type(points)
    result, sizes = at.declare(register_type(x), "0"), x.shape[2:]
    point = [element(source, points, [image, *place, str(n)]) for n in reversed(range(len(sizes)))]
    with source.block(f"EACH(corner, {2 ** len(sizes)})"):
        pixel = [
            source.let(f"fn_floor({p}) + (corner >> {len(sizes) - 1 - axis} & 1)", kind)
            for axis, p in enumerate(point)
        ]
        tests = (f"{p} >= 0 && {p} < {source.size(n)}" for p, n in zip(pixel, sizes, strict=True))
        inside = source.let(" && ".join(tests), "bool")
        factors = (f"(1 - fn_abs({a} - {b}))" for a, b in zip(point, pixel, strict=True))
        weight = source.let(" * ".join(factors), kind)
        indices = [source.let(f"{inside} ? Index({p}) : 0") for p in pixel]
        term = at.read(x, [image, channel, *indices], at.axis)
        at.assign(result, f"{result}[l] + ({inside} ? {term}[l] : 0) * {weight}")
    return result


@contextmanager
def _taps(
    at: Lanes, window: ops.Window, x: Value, transposed: bool = False
) -> Iterator[tuple[list[str], list[str]]]:
    """Loops over the window's elements that fall inside `x`, giving them and where they fall."""
    source, taps, positions = at.source, [], []
    with ExitStack() as loops:
        for axis, size in enumerate(window.size):
            taps.append(tap := source.name("tap"))
            unroll = "UNROLL " if math.prod(window.size) <= 27 else ""
            loops.enter_context(
                source.block(f"{unroll}for (int {tap} = 0; {tap} < {size}; ++{tap})")
            )
            here, stride, test = at.coordinates[axis + 2], window.strides[axis], "true"
            shift = f"({tap} * {window.dilations[axis]} - {source.size(window.before[axis])})"
            if transposed:
                position, test = (
                    f"({here} - {shift}) / {stride}",
                    f"({here} - {shift}) % {stride} == 0",
                )
            else:
                position = f"{here} * {stride} + {shift}"
            positions.append(source.let(position))
            loops.enter_context(
                source.block(f"if ({test} && {_inside(source, positions[-1], x.shape[axis + 2])})")
            )
        yield taps, positions


@_anchor(ops.Pool, lambda node, axis, _: axis < 2)
def _pool(at: Lanes, node: Any) -> str:
    (x,), op, source = node.inputs, node.op, at.source
    if op.function == "max" and x.dtype in (INT8, UINT8) and at.width % 4 == 0:
        source.line(f"GreatestCodes<{c_type(x.dtype)}, {at.width}> {(most := source.name())};")
        with _taps(at, op.window, x) as (_, positions):
            source.line(f"{most}.take({at.address(x, at.coordinates[:2] + positions, at.axis)});")
        return at.declare(register_type(x), f"{most}[l]")
    kind, count = register_type(x), source.name("count")
    result = at.declare(
        kind, source.number(extremes(x.dtype)[0], x.dtype) if op.function == "max" else "0"
    )
    source.line(f"int {count} = 0;")
    with _taps(at, op.window, x) as (_, positions):
        element = at.read(x, [*at.coordinates[:2], *positions], at.axis)
        at.assign(
            result, f"fn_{'max' if op.function == 'max' else 'add'}({result}[l], {element}[l])"
        )
        source.line(f"++{count};")
    if op.function != "max":
        divisor = count if op.function == "mean_inside" else math.prod(op.window.size)
        at.assign(result, f"{result}[l] * ({kind}(1) / {divisor})")
    return result


@_anchor(ops.Unfold)
def _unfold(at: Lanes, node: Any) -> str:
    (x,), window, source = node.inputs, node.op.window, at.source
    (sample, column, *place), taps = at.coordinates, math.prod(window.size)
    result = at.declare(register_type(x), "0")
    coordinates = [source.let(f"Count({column}) / {taps}")]
    for axis, size in enumerate(window.size):
        tap = f"Index(Count({column}) / {math.prod(window.size[axis + 1 :])} % {size})"
        corner = f"{place[axis]} * {window.strides[axis]} - {source.size(window.before[axis])}"
        coordinates.append(source.let(f"{corner} + {tap} * {window.dilations[axis]}"))
    tests = (_inside(source, *pair) for pair in zip(coordinates, x.shape[1:], strict=True))
    with source.block(f"if ({' && '.join(tests)})"):
        at.assign(result, element(source, x, [sample, *coordinates]))
    return result


def _convolve(at: Lanes, node: Any) -> str:
    (x, w), op, source = node.inputs, node.op, at.source
    transposed = isinstance(op, ops.ConvTranspose)
    sample, output = at.coordinates[:2]
    if is_depthwise(node):
        return _convolve_depthwise(at, node)
    inputs, outputs = (source.size(v.shape[1] // op.groups) for v in (x, node.output))
    result = at.declare(register_type(node.output), "0")
    with (
        _taps(at, op.window, x, transposed) as (taps, positions),
        source.block(f"for (Index c = 0; c < {inputs}; ++c)"),
    ):
        channel = source.let(f"{output} / {outputs} * {inputs} + c")
        pair = [channel, source.let(f"{output} % {outputs}")] if transposed else [output, "c"]
        pixel = element(source, x, [sample, channel, *positions])
        at.assign(result, f"{result}[l] + {pixel} * {element(source, w, pair + taps)}")
    return result


def _convolve_depthwise(at: Lanes, node: Any) -> str:
    """Its filter is restaged with channels last, so that lanes read it as they read the image."""
    (x, w), source = node.inputs, at.source
    result, layout = at.declare(register_type(node.output), "0"), w.layout
    if isinstance(w, Weight):
        layout = Layout.dense(layout.dtype, w.shape, (*range(1, w.rank), 0))
        source.restaged[source.partition.operands.index(w)] = layout
    with _taps(at, node.op.window, x) as (taps, positions):
        pixel = at.read(x, [*at.coordinates[:2], *positions], at.axis)
        weight, place = at.declare(register_type(w)), [at.coordinates[1], "0", *taps]
        source.line(f"load({weight}, {at.address(w, place, 0, layout)});")
        at.assign(result, f"{result}[l] + {pixel}[l] * {weight}[l]")
    return result


_anchor(ops.Conv, lambda node, axis, _: axis == 1 and is_depthwise(node))(_convolve)
_anchor(ops.ConvTranspose)(_convolve)


@_anchor(ops.MatMul)
def _matmul(at: Lanes, node: Any) -> str:
    (a, b), (*batch, row, column) = node.inputs, at.coordinates
    result = at.declare(register_type(node.output), "0")
    with at.source.block(f"for (Index k = 0; k < {at.source.size(a.shape[-1])}; ++k)"):
        left = element(at.source, a, [*batch, row, "k"])
        right = element(at.source, b, [*batch, "k", column][-b.rank :])
        at.assign(result, f"{result}[l] + {left} * {right}")
    return result
