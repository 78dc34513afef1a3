"""The kernel in which one team of threads takes a whole row."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnx2cudnn._backends.kernels.codegen.inlining import InlinedLanes
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._backends.kernels.rows.team import Team, TeamShape
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._program.kernel import Kernel


def combining_function(op: ops.Reduce) -> str:
    return {"sum": "add", "mean": "add", "prod": "mul"}.get(op.function, op.function)


def exponential(row_max: str) -> Callable[[str], str]:
    return lambda x: f"quick_exp({x} - {row_max})"


def squared_distance(mean: str) -> Callable[[str], str]:
    return lambda x: f"({x} - {mean}) * ({x} - {mean})"


def store_normalised(team: Team, centre: str, factor: str) -> None:
    """Finishes a softmax or a norm and its epilogue, given each row's maximum or mean."""
    partition = team.source.partition
    node = partition.anchor
    assert node

    def normalised(lanes: Lanes, node: Node) -> str:
        x, *affine = (f"{lanes.get(operand)}[l]" for operand in node.inputs)
        centred = (
            exponential(centre)(x) if isinstance(node.op, ops.Softmax) else f"({x} - {centre})"
        )
        result = f"{centred} * {factor}"
        if affine:
            result = f"{result} * {affine[0]} + {affine[1]}"
        return lanes.declare(team.kind, result)

    team.load_invariants()
    with team.elements() as lanes:
        lanes.bodies[node] = normalised
        lanes.get(node.output)
        *earlier, last = (y for y in partition.outputs if y not in node.outputs[1:])
        for y in earlier:
            lanes.store(y)
        views = (n for n in partition.epilogue if isinstance(n.op, ops.Reshape | ops.Transpose))
        functools.reduce(InlinedLanes.after, views, lanes).store(last)


class WholeRows:
    def __init__(
        self, partition: Partition, specialised: bool, shape: TeamShape | None = None
    ) -> None:
        assert partition.anchor and isinstance(partition.anchor.op, ops.RowOp)
        self._node, self._op = partition.anchor, partition.anchor.op
        self._source = Source(partition, specialised, "rows/team")
        self._source.is_in_order = True
        self.team = Team(self._source, self._node.inputs[0], self._op.axes, shape)

    def generate(self) -> Kernel:
        op, team = self._op, self.team
        team.enter()
        if isinstance(op, ops.Reduce):
            self._reduce(op)
        elif isinstance(op, ops.RowMax):
            self._row_max()
        else:
            team.hold()
            centre, factor = self._softmax() if isinstance(op, ops.Softmax) else self._norm()
            store_normalised(team, centre, factor)
        size, stride = team.shape
        label, variant = f"{op.name}, {size} threads a row", f"team{size}"
        if stride > 1:
            label, variant = f"{label}, {stride} apart", f"{variant}x{stride}"
        return self._source.finish(label, variant, team.row_blocks, team.threads)

    def _mean(self, term: Callable[[str], str] = str) -> str:
        team = self.team
        return team.per_row(f"{team.combine('add', term)} / {self._source.size(team.length)}")

    def _reduce(self, op: ops.Reduce) -> None:
        team = self.team
        total = self._mean() if op.function == "mean" else team.combine(combining_function(op))
        with self._source.block(f"if ({team.member} == 0)"):
            team.row.known[self._node.output] = team.row.declare(team.kind, total)
            team.row.store(self._source.partition.outputs[0])

    def _row_max(self) -> None:
        team = self.team
        team.hold()
        row_max = team.combine("max")
        with team.elements() as lanes:
            lanes.known[self._node.output] = lanes.declare(team.kind, row_max)
            for y in self._source.partition.outputs:
                lanes.store(y)

    def _softmax(self) -> tuple[str, str]:
        row_max = self.team.combine("max")
        return row_max, self.team.per_row(f"1 / {self.team.combine('add', exponential(row_max))}")

    def _norm(self) -> tuple[str, str]:
        op, team, source = self._op, self.team, self._source
        assert isinstance(op, ops.Norm | ops.NormWithStatistics)
        mean = "0" if op.name == "rmsnorm" else self._mean()
        variance = self._mean(squared_distance(mean))
        factor = team.per_row(f"rsqrt({variance} + {source.number(op.epsilon, team.x.dtype)})")
        if isinstance(op, ops.NormWithStatistics):
            with source.block(f"if ({team.member} == 0)"):
                for y, statistic in zip(self._node.outputs[1:], (mean, factor), strict=True):
                    team.row.known[y] = team.row.declare(team.kind, statistic)
                    team.row.store(y)
        return mean, factor
