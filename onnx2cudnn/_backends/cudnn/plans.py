"""Builds cuDNN's execution plans for partitions."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onnx2cudnn._backends.cudnn import recurrent
from onnx2cudnn._backends.cudnn.translation import GATED, Spelling, Translation, spellings
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.attention.mma import empty_row_filler
from onnx2cudnn._device.budget import Budget, Charge
from onnx2cudnn._device.cuda_graph import GpuCommand
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.products import PRODUCTS, is_8_bit
from onnx2cudnn._program.libraries import Handles, LibraryCall, SerialisedCall
from onnx2cudnn._program.plan import NoPlan, Plan, Routine
from onnx2cudnn._util.threads import COMPILING
from onnx2cudnn.cudnn import Graph, Tensor
from onnx2cudnn.cudnn._engines import Engine, ExecutionPlan, engines
from onnx2cudnn.cudnn._enums import Knob
from onnx2cudnn.cudnn._library import Handle, StatusError, library
from onnx2cudnn.cudnn._refusal import Refusal, survives_serialising

_HANDLE_BYTES, _SHARE_FOR_HANDLES = 9 << 20, 1 / 16
_HOPPER, _CONFIGS_FOR_LONG_EPILOGUES = 90, (2, 9)


class _Built(NamedTuple):
    """An execution plan, with its engine's rank in cuDNN's heuristics.

    Unless it is `portable`, a later process builds it again from the engine of this rank.
    """

    plan: ExecutionPlan
    engine: str
    rank: int
    portable: bool = False


@dataclass(frozen=True)
class _Execution(LibraryCall):
    """A call of `cudnnBackendExecute`. It outlives its partition, so it keeps no translation."""

    built: _Built
    graph: Graph
    positions: Mapping[Tensor, int]  # among the partition's operands
    spelling: Spelling

    def bind(self, handles: Handles, addresses: Sequence[int], workspace: int) -> GpuCommand:
        by_tensor = {tensor: addresses[i] for tensor, i in self.positions.items()}
        return self.built.plan.bind(handles.cudnn, self.graph, by_tensor, workspace)

    def recipe(self) -> dict[str, Any]:
        built = self.built
        return {
            "graph": str(self.graph),
            "spelling": self.spelling._asdict(),
            "engine": built.engine,
            "rank": built.rank,
            "plan": built.plan.serialised() if built.portable else None,
        }

    def portable(self) -> SerialisedCall | None:
        graph = self.graph
        if not (survives_serialising(graph) and (text := self.built.plan.serialised())):
            return None
        return SerialisedCall(text, graph._by_uid(self.positions), graph._scalars())


def spelling_of(plan: Plan) -> Spelling | None:
    return first.spelling if isinstance(first := plan.routines[0], _Execution) else None


class Cudnn:
    """Builds cuDNN plans.

    A handle serves one thread, so each builder borrows one. Each holds device memory, so under a
    limit fewer threads build at once.
    """

    def __init__(self, stream: Stream, budget: Budget) -> None:
        library()
        self._budget = budget
        self._builders_stream = Stream(stream.gpu)  # they work while `stream` runs
        self._idle: list[Handle] = []
        affordable = (budget.limit or math.inf) * _SHARE_FOR_HANDLES / _HANDLE_BYTES
        self._most_builders = max(int(min(affordable, COMPILING)), 1)
        self._builders = threading.Semaphore(self._most_builders)
        self._charging = threading.Lock()
        self._charge: Charge | None = None

    def _charge_for_handles(self) -> None:
        with self._charging:
            if self._budget.limit and not self._charge:
                self._charge = self._budget.charge((self._most_builders + 1) * _HANDLE_BYTES)

    @contextmanager
    def _borrowed_handle(self) -> Iterator[Handle]:
        self._charge_for_handles()
        with self._builders:
            try:
                handle = self._idle.pop()
            except IndexError:
                handle = Handle(self._builders_stream)
            try:
                yield handle
            finally:
                self._idle.append(handle)

    def build(self, request: Request) -> list[Plan]:
        partition = request.partition
        with self._borrowed_handle() as handle:
            if isinstance(partition.nodes[0].op, ops.Recurrent):
                return recurrent.plans(request, handle)
            plans: list[Plan] = []
            for spelling in spellings(request):
                translation = Translation(partition, spelling)
                try:
                    for built in _build(request, translation, handle):
                        plans.append(self._plan(request, translation, built))
                except Refusal as refusal:
                    why = refusal._summary
            if not plans:
                raise NoPlan(f"cuDNN refused it: {why}")
            return plans

    def restore(self, request: Request, recipe: Any) -> Plan:
        if isinstance(request.partition.nodes[0].op, ops.Recurrent):
            return self.build(request)[int(recipe)]
        translation = Translation(request.partition, Spelling(**recipe["spelling"]))
        if recipe["graph"] != str(translation.graph):
            raise NoPlan("the plan is for another graph")
        with self._borrowed_handle() as handle:
            try:
                if recipe["plan"]:
                    plan = ExecutionPlan.deserialised(handle, recipe["plan"])
                    built = _Built(plan, recipe["engine"], recipe["rank"], portable=True)
                else:
                    ranked = _in_order_of_trial(request, translation.graph, handle)
                    engine = next(each for rank, each in ranked if rank == recipe["rank"])
                    built = _Built(engine.build(handle), str(engine), recipe["rank"])
            except (Refusal, StatusError, StopIteration) as error:
                raise NoPlan(str(error)) from None
        return self._plan(request, translation, built)

    def _plan(self, request: Request, translation: Translation, built: _Built) -> Plan:
        spelling = translation.spelling
        routines: list[Routine] = [
            _Execution(built, translation.graph, translation.positions, spelling)
        ]
        op = request.partition.nodes[0].op
        if isinstance(op, ops.Attention) and op.empty_rows:
            routines.append(empty_row_filler(request.partition, request.effort.specialise))
        notes = [built.engine]
        if spelling.quick_gate:
            gate = next(x.op.name for x in request.partition.nodes if x.op.name in GATED)
            notes.append(f"quick {GATED[gate]}")
        if spelling.as_convolution:
            notes.append("as a 1x1 convolution")
        if built.rank < 0:
            notes.append("knob turned")
        label = ", ".join(notes)
        return Plan(label, tuple(routines), built.plan.workspace_bytes, translation.restaged)

    def close(self) -> None:
        for handle in self._idle:
            handle.close()
        self._builders_stream.close()
        self._charge = None


def _in_order_of_trial(
    request: Request, graph: Graph, handle: Handle
) -> Iterator[tuple[int, Engine]]:
    """The engines to try, each with its rank in the heuristics.

    Only a few can be compiled, so those should differ. After two of them comes the first with a
    knob turned, whose rank is below zero, and then another engine than the first.
    """
    # Exact engines come late in the heuristics' list, behind all that use TF32.
    most = 64 if request.exact else 4 * request.effort.candidates
    ranked = enumerate(engines(graph, handle, exact=request.exact, most=most))
    yield (first := next(ranked))
    if not (leader := first[1]).compiles:
        yield from ranked
        return
    others = list(ranked)
    # With 8 bits, the heuristics' second choice is much like their first, and the third is not.
    second = int(is_8_bit(request.partition.nodes[0]))
    yield from others[second : second + 1]
    del others[second : second + 1]
    turned = (leader.turned(*each) for each in _turns(request, leader, handle))
    yield from ((-rank, engine) for rank, engine in enumerate(turned, 1) if engine)
    rivals = [each for each in others if each[1].compiles and each[1].index != leader.index]
    yield from dict.fromkeys((*rivals[:1], *others))


def _turns(request: Request, engine: Engine, handle: Handle) -> list[tuple[Knob, int]]:
    """Settings that the heuristics seldom offer, and that won a sweep of all on Hopper."""
    if (rows := engine.knobs.get(Knob.TILE_ROWS)) is not None:  # a norm's block is too small
        return [(Knob.TILE_ROWS, rows + 2)]
    anchor = request.partition.anchor
    if anchor and isinstance(anchor.op, PRODUCTS) and handle.stream.gpu.architecture == _HOPPER:
        return [(Knob.KERNEL_CONFIG, config) for config in _CONFIGS_FOR_LONG_EPILOGUES]
    return []


def _build(request: Request, translation: Translation, handle: Handle) -> list[_Built]:
    effort, graph = request.effort, translation.graph
    if translation.spelling.ask_for_compiled:  # a second opinion, whose first choices do well
        effort = replace(effort, compilations=max(effort.compilations // 2, 1))
    built: list[_Built] = []
    failures: list[str] = []
    compiled = 0
    for rank, engine in _in_order_of_trial(request, graph, handle):
        # Behind a precompiled engine, a compiled one is not worth its second.
        if built and engine.compiles and compiled in (0, effort.compilations):
            continue
        try:
            plan = engine.build(handle)
        except StatusError as error:
            failures.append(error.detail or error.status)
            continue
        portable = engine.compiles and survives_serialising(graph)
        built.append(_Built(plan, str(engine), rank, portable))
        if engine.compiles:
            compiled += 1
        if len(built) == effort.candidates or compiled == len(built) == effort.compilations:
            break
    if not built:
        raise Refusal(graph, "\n\n".join(failures))
    return built
