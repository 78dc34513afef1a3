"""A program reduced to what launching it needs: plans, and where their operands are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnx2cudnn._backends.base import Plan
from onnx2cudnn._backends.choice import Step
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.gpu import Launch
from onnx2cudnn._device.memory import DeviceMemory
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._runtime.executor import WeightStore
from onnx2cudnn._runtime.program import Program

# A position in a list of base addresses, and the bytes from that base.
Location: TypeAlias = tuple[int, int]
_ABSOLUTE, _ARENA, _FIRST_END = range(3)


class Call(NamedTuple):
    title: str
    plan: Plan
    operands: tuple[Location, ...]
    workspace_offset: int

    def bind(self, bases: Sequence[int]) -> Launch:
        workspace = bases[_ARENA] + self.workspace_offset
        return nvtx.ranged(self.title)(self.plan.bind(addresses(self.operands, bases), workspace))


def addresses(locations: Sequence[Location], bases: Sequence[int]) -> list[int]:
    return [bases[base] + offset for base, offset in locations]


class LinkedProgram:
    """It refers to no graph, whose thousands of objects would slow Python's collector.

    Each input and output has a base of its own, so that a caller's tensor can stand in for it.
    """

    def __init__(self, program: Program, weights: WeightStore[DeviceMemory]) -> None:
        weights.prepare(program.weights())
        self._constants: set[Constant] = set()  # the store keeps only those that are held
        ends = *program.inputs, *program.outputs
        roots = dict.fromkeys(x.root for x in ends if not isinstance(x, Weight))
        bases = {root: i for i, root in enumerate(roots, _FIRST_END)}

        def locate(x: Value, layout: Layout | None = None) -> Location:
            if isinstance(x, Weight):
                self._constants.add(x.constant)
                return _ABSOLUTE, weights.get(x.constant, layout or x.layout).address
            if x.root in bases:
                return bases[x.root], x.layout.offset * x.layout.dtype.itemsize
            return _ARENA, program.offset(x)

        def link(step: Step) -> Call:
            plan, partition = step.plan, step.partition
            assert plan
            node = partition.anchor or partition.nodes[0]
            title = " ".join((node.op.name, *node.origins[:1])) if nvtx.ENABLED else ""
            operands = [locate(x, plan.restaged.get(i)) for i, x in enumerate(partition.operands)]
            return Call(title, plan, tuple(operands), program.offsets.get(step, 0))

        self.arena_bytes = program.arena_bytes
        self.inputs, self.outputs = [*map(locate, program.inputs)], [*map(locate, program.outputs)]
        self.calls = [*map(link, program.steps)]
        self._offsets = [program.offsets[root] for root in roots]
        self._whole = [x.root in bases and x.size == x.root.size for x in ends]

    def bases(self, arena: int) -> list[int]:
        """With every input and output in the arena."""
        return [0, arena, *(arena + offset for offset in self._offsets)]

    def stand_ins(self, tensors: Sequence[int]) -> dict[int, int]:
        """The bases that tensors replace, given an address for each input and then each output."""
        moved: dict[int, int] = {}
        ends = zip((*self.inputs, *self.outputs), self._whole, tensors, strict=True)
        for (base, _), whole, address in ends:
            if whole:
                moved.setdefault(base, address)
        return moved
