"""The one text form of a graph, for debugging, for tests of passes and for the docs.

    %2 = conv(%1, const[16,4,3,3], window=3x3): f32[1,16,6,6] as f16 nhwc  # Conv_0

A value's type is what the model says. What follows shows storage that differs from that type in
row-major order: `as` another type, `nhwc` or another `order`, or the `strides` of a sparse view.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.layout import channels_last
from onnx2cudnn._ir.types import BFLOAT16, BOOL, SMALL_TYPES, DType
from onnx2cudnn._util.printable import printable

_MOST_ORIGINS = 3
# These show already in an op's name or in its result's type.
_IMPLIED = frozenset({"function", "shape", "dtype", "centred", "cell", "over_batch"})


def graph_text(
    graph: Graph,
    groups: Sequence[tuple[str, Sequence[Node]]] = (),
    notes: Mapping[Value, str] = MappingProxyType({}),
    origins: bool = True,
) -> str:
    """The nodes of each of `groups` stand together under its title. A note follows its value."""
    printer = _Printer(notes, origins, _never_stored(graph, [nodes for _, nodes in groups]))
    lines = [f"input {printer.define(x)}: {printer.describe(x)}" for x in graph.inputs]
    for title, nodes in groups:
        for x in (x for node in nodes for x in node.inputs if x.root.node not in nodes):
            lines += printer.views_behind(x)
        lines += [f"{title}:", *(f"  {printer.line(node)}" for node in nodes)]
    lines += [printer.line(node) for node in graph.nodes if node.output not in printer.names]
    return "\n".join([*lines, f"output {', '.join(map(printer.operand, graph.outputs))}".strip()])


def _never_stored(graph: Graph, groups: Sequence[Sequence[Node]]) -> set[Value]:
    """The values that only their own group reads. They stay in registers."""
    return {
        y
        for nodes in groups
        for node in nodes
        for y in node.outputs
        if y not in graph.outputs and set(graph.readers.get(y, ())) <= set(nodes)
    }


class _Printer:
    def __init__(self, notes: Mapping[Value, str], origins: bool, unstored: set[Value]) -> None:
        self._notes, self._origins, self._unstored = notes, origins, unstored
        self.names: dict[Value, str] = {}

    def define(self, value: Value) -> str:
        return self.names.setdefault(value, f"%{len(self.names)}")

    def views_behind(self, value: Value) -> list[str]:
        """A view or a join that belongs to no group stands before the first that reads it."""
        views = []
        while value.node and isinstance(value.op, ops.View) and value not in self.names:
            views.append(value.node)
            value = value.source
        lines = []
        if value.node and isinstance(value.op, ops.Join) and value not in self.names:
            lines = [line for piece in value.node.inputs for line in self.views_behind(piece)]
            views.append(value.node)
        return [*lines, *map(self.line, reversed(views))]

    def line(self, node: Node) -> str:
        arguments = ", ".join([*map(self.operand, node.inputs), *_attributes(node.op)])
        names = ", ".join(map(self.define, node.outputs))
        types = ", ".join(map(self.describe, node.outputs))
        text = f"{names} = {node.op.name}({arguments}): {types}"
        if not self._origins or not (origins := node.origins):
            return text
        more = f" and {len(origins) - _MOST_ORIGINS} more" if len(origins) > _MOST_ORIGINS else ""
        return f"{text}  # {printable(', '.join(origins[:_MOST_ORIGINS]))}{more}"

    def operand(self, value: Value) -> str:
        if isinstance(value, Constant) and value.size == 1:
            number = value.item()
            return f"{number:.6g}" if isinstance(number, float) else str(number)
        if isinstance(value, Constant | Weight):
            return f"const[{_listed(value.shape)}]{_storage(value)}"
        return self.names[value]

    def describe(self, value: Value) -> str:
        note = f" {self._notes[value]}" if value in self._notes else ""
        storage = "" if value in self._unstored else _storage(value)
        return f"{_short(value.dtype)}[{_listed(value.shape)}]{storage}{note}"


def _storage(value: Value) -> str:
    if (layout := getattr(value, "layout", None)) is None:
        return ""
    text = f" as {_short(layout.dtype)}" if layout.dtype != value.dtype else ""
    if not layout.is_dense(value.shape, layout.order):
        text += f" strides {_listed(layout.strides)}"
    elif not layout.is_dense(value.shape):
        is_nhwc = value.rank == 4 and layout.is_dense(value.shape, channels_last(4))
        text += " nhwc" if is_nhwc else f" order {_listed(layout.order)}"
    return f"{text} from {layout.offset}" if layout.offset else text


def _attributes(op: ops.Op) -> Iterator[str]:
    for field in dataclasses.fields(op):
        value = getattr(op, field.name)
        if isinstance(value, ops.Window):
            yield from _window_attributes(value)
        elif field.name not in _IMPLIED and value != field.default:
            if (field.name, value) != ("groups", 1):
                yield f"{field.name}={_attribute(value)}"


def _window_attributes(window: ops.Window) -> Iterator[str]:
    yield f"window={'x'.join(map(str, window.size))}"
    for name, steps in (("strides", window.strides), ("dilations", window.dilations)):
        if set(steps) != {1}:
            yield f"{name}={_listed(steps)}"
    if any(pads := window.before + window.after):
        yield f"pads={_listed(pads)}"


def _attribute(value: Any) -> str:
    if isinstance(value, tuple):
        return _listed(value)
    if isinstance(value, np.dtype):
        return _short(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _listed(numbers: Sequence[int]) -> str:
    return printable(",".join(map(str, numbers)))


def _short(dtype: DType) -> str:
    if dtype in SMALL_TYPES:
        return dtype.name
    return {BOOL: "bool", BFLOAT16: "bf16"}.get(dtype) or f"{dtype.kind}{dtype.itemsize * 8}"
