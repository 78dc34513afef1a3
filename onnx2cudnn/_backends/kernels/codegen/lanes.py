"""Generates the pointwise part of any kernel, for a few adjacent elements at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import SMALL_FLOATS, Shape, extremes


class Run(NamedTuple):
    """Axes that one coordinate can walk, named by the innermost of them."""

    axis: int
    size: int


def runs(shape: Shape, order: Iterable[int], operands: Sequence[Value] | None) -> list[Run]:
    """The axes of `order` that move, merged where all `operands` allow. None merges nothing."""
    strides = [x.layout.broadcast(len(shape)).strides for x in operands or ()]
    merged: list[Run] = []
    for axis in order:
        if (size := shape[axis]) == 1:
            continue
        if (
            merged
            and operands is not None
            and all(s[merged[-1].axis] == s[axis] * size for s in strides)
        ):
            size *= merged.pop().size
        merged.append(Run(axis, size))
    return merged


def vector_width(source: Source, size: int) -> int:
    """How many of `size` adjacent elements one thread takes: up to 16 bytes of each operand."""
    partition = source.partition
    sizes = {x: partition.most(x.size) for x in partition.operands}
    stored = (x for x in sizes if 4 * sizes[x] >= max(sizes.values()) or x in partition.outputs)
    most = min(8, 16 // min(x.layout.dtype.itemsize for x in stored))
    width = math.gcd(known_factor(size), most)
    return width if source.knows(size) or width >= min(most, 4) else 1


def place(
    source: Source, coordinates: list[str], index: str, walked: Sequence[Run], width: int
) -> None:
    """Sets the coordinates that `index` stands for. The last run advances `width` at a time."""
    sizes = [run.size for run in walked]
    if sizes:
        sizes[-1] //= width
    for run, coordinate in zip(walked, source.unravel(index, sizes), strict=True):
        coordinates[run.axis] = (
            source.let(f"{coordinate} * {width}") if run is walked[-1] and width > 1 else coordinate
        )


class Lanes:
    """`width` elements from `coordinates` on, along `axis`. A coordinate "0" never moves.

    Each value is an array of registers, loaded or computed when it is first asked for.
    """

    def __init__(
        self, source: Source, coordinates: Sequence[str], axis: int | None, width: int
    ) -> None:
        self.source, self.coordinates, self.axis, self.width = (
            source,
            list(coordinates),
            axis,
            width,
        )
        self.known: dict[Value, str] = {}
        self._codes: dict[Value, str] = {}  # what has been quantised here, in its storage type
        self._steps: dict[Value, str] = {}  # and as floats

    def declare(self, kind: str, expression: str | None = None) -> str:
        """A new array. In `expression`, `l` is the lane."""
        name = self.source.name()
        self.source.line(f"{kind} {name}[{self.width}];")
        if expression:
            self.assign(name, expression)
        return name

    def assign(self, name: str, expression: str) -> None:
        self.source.line(f"EACH(l, {self.width}) {name}[l] = {expression};")

    def get(self, value: Value) -> str:
        if value not in self.known:
            if value.node in self.source.partition.nodes:
                self.known[value] = self.compute(value)
            else:
                extra = len(self.coordinates) - value.rank
                axis = None if self.axis is None or self.axis < extra else self.axis - extra
                self.known[value] = self.read(value, self.coordinates[extra:], axis)
        return self.known[value]

    def read(self, value: Value, coordinates: Sequence[str], axis: int | None) -> str:
        """Loads from `value` at its own `coordinates`, with the lanes along its `axis`."""
        if isinstance(value, Constant):
            return self.declare(register_type(value), self.source.number(value.array, value.dtype))
        name = self.declare(register_type(value))
        self.source.line(f"load({name}, {self.address(value, coordinates, axis)});")
        return name

    def storable(self, value: Value) -> str:
        """As `get`, but codes need not come back from their storage type."""
        registers = self.get(value)
        return self._codes.get(value, registers)

    def store(self, value: Value) -> None:
        registers = self.storable(value)
        self.source.line(f"store({registers}, {self.address(value, self.coordinates, self.axis)});")

    def address(
        self, value: Value, coordinates: Sequence[str], axis: int | None, view: Layout | None = None
    ) -> str:
        """For `load` or `store`: a pointer, and a stride unless lanes form a vector."""
        layout, size = view or value.layout, self.source.size
        moving = {
            i: stride for i, stride in enumerate(layout.strides) if stride and coordinates[i] != "0"
        }
        terms = [
            coordinates[i] if stride == 1 else f"{coordinates[i]} * {size(stride)}"
            for i, stride in moving.items()
        ]
        address = f"{self.source.pointer(value)} + ({' + '.join(terms) or 0})"
        step = 0 if axis is None else layout.strides[axis]
        nbytes = min(16, self.width * layout.dtype.itemsize)
        aligned = layout.alignment >= nbytes and all(
            stride * layout.dtype.itemsize % nbytes == 0
            for i, stride in moving.items()
            if i != axis
        )
        if self.width == 1 or (step == 1 and aligned):
            return address
        return f"{address}, {step if step in (0, 1) else size(step)}"

    def compute(self, value: Value) -> str:
        """Applies the pointwise op that gives `value`."""
        assert value.node
        op, operands = value.node.op, [f"{self.get(x)}[l]" for x in value.node.inputs]
        if isinstance(op, ops.Cast):
            through = "i64" if op.wraps(value.source.dtype) else register_type(value.source)
            expression = f"{c_type(op.dtype)}({through}({operands[0]}))"
        elif isinstance(op, ops.Quantize):
            expression = self._quantized(value, op, *operands)
        elif isinstance(op, ops.Dequantize):
            code, scale, *zero = operands
            if value.source in self._steps:
                code = f"{self._steps[value.source]}[l]"
            elif value.source.dtype not in SMALL_FLOATS:
                code = f"from_code({code})"
            expression = f"({' - '.join((code, *zero))}) * {scale}"
        elif op.name == "gelu" and self.source.partition.stores_narrow:
            x, logit = operands[0], ""
            for natural in reversed(ops.pointwise.GELU_LOGIT):
                coefficient = -natural / math.log(2)
                logit = f"({logit} * ({x} * {x}) + {coefficient}f)" if logit else f"{coefficient}f"
            expression = f"{x} * reciprocal(1.f + exp2_approx({x} * {logit}))"
        elif op.name == "checked_index":
            expression = f"checked_index({', '.join(operands)}, {self.source.fault()})"
        else:
            expression = f"fn_{op.name}({', '.join(operands)})"
        return self.declare(register_type(value), expression)

    def _quantized(self, y: Value, op: ops.Quantize, x: str, scale: str, zero: str = "") -> str:
        kind, steps = c_type(y.dtype), f"{x} {'*' if op.multiplies else '/'} {scale}"
        if y.dtype in SMALL_FLOATS:
            shifted = f"{zero} ? {steps} + {zero} : {steps}" if zero else steps
            self._codes[y] = self.declare(kind, f"{kind}::saturated({shifted})")
            return f"{self._codes[y]}[l]"
        low, high = extremes(y.dtype)
        if op.multiplies and y.dtype.itemsize == 1:
            assert y.node
            real = y.node.inputs[0]
            if not zero and real.op and real.op.name == "relu" and real.source in self.known:
                x, low = f"{self.known[real.source]}[l]", 0  # saturating rectifies too
            biased = self.declare("float", f"requantized<{low}, {high}>({x}, {scale}, {zero or 0})")
        else:
            rounded = f"rounded_within({steps}, {low} - {zero or 0}, {high} - {zero or 0})"
            biased = self.declare("float", f"{rounded} + {zero}" if zero else rounded)
        self._steps[y] = self.declare("float", f"{biased}[l] - ROUNDER")
        return f"{kind}(__float_as_int({biased}[l]))"


def element(source: Source, value: Value, coordinates: Sequence[str]) -> str:
    """One element, the same for every lane."""
    return f"{Lanes(source, (), None, 1).read(value, coordinates, None)}[0]"
