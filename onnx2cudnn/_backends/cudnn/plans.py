"""Builds cuDNN's execution plans for partitions."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx2cudnn._backends.cudnn import recurrent, rules
from onnx2cudnn._backends.cudnn.translation import GATED, Translation
from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.attention.mma import empty_row_filler
from onnx2cudnn._backends.plan import NoPlan, Plan, Routine
from onnx2cudnn._device.budget import Budget, Charge
from onnx2cudnn._device.cuda_graph import GpuCommand
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._ir import ops
from onnx2cudnn._util.threads import COMPILING
from onnx2cudnn.cudnn import Graph, Tensor
from onnx2cudnn.cudnn._engines import Engine, ExecutionPlan, engines
from onnx2cudnn.cudnn._library import Handle, StatusError, library
from onnx2cudnn.cudnn._refusal import Refusal, survives_serialising

_HANDLE_BYTES, _SHARE_FOR_HANDLES = 9 << 20, 1 / 16


class _Built(NamedTuple):
    """An execution plan, with its engine's rank in cuDNN's heuristics.

    Unless it is `portable`, a later process builds it again from the engine of this rank.
    """

    plan: ExecutionPlan
    engine: str
    rank: int
    portable: bool = False


@dataclass(frozen=True)
class _Execution:
    """A call of `cudnnBackendExecute`. It outlives its partition, so it keeps no translation."""

    running_handle: Callable[[], Handle]
    built: _Built
    graph: Graph
    positions: Mapping[Tensor, int]  # among the partition's operands
    spelling: Mapping[str, bool]  # the translation's options

    def bind(self, addresses: Sequence[int], workspace: int) -> GpuCommand:
        by_tensor = {tensor: addresses[i] for tensor, i in self.positions.items()}
        return self.built.plan.bind(self.running_handle(), self.graph, by_tensor, workspace)

    def recipe(self) -> dict[str, Any]:
        built = self.built
        return {
            "graph": str(self.graph),
            "spelling": self.spelling,
            "engine": built.engine,
            "rank": built.rank,
            "plan": built.plan.serialised() if built.portable else None,
        }


class Cudnn:
    """Builds and runs cuDNN plans for one stream.

    A handle serves one thread, so one runs the plans and each builder borrows another.

    Each holds device memory, so under a limit fewer threads build at once.
    """

    def __init__(self, stream: Stream, budget: Budget) -> None:
        library()
        self._stream, self._budget = stream, budget
        self._builders_stream = Stream(stream.gpu)  # they work while `stream` runs
        self._running: Handle | None = None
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

    def _running_handle(self) -> Handle:
        self._running = self._running or Handle(self._stream)
        return self._running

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
                return recurrent.plans(request, handle, self._running_handle)
            translations = [Translation(partition)]
            if request.effort.tunes and partition.stores_narrow:
                if partition.anchor and any(node.op.name in GATED for node in partition.nodes):
                    translations.append(Translation(partition, quick_gate=True))
            if request.effort.tunes and rules.has_compiled_rival(partition, request.exact):
                translations.append(Translation(partition, ask_for_compiled=True))
            plans: list[Plan] = []
            for translation in translations:
                try:
                    for built in _build(request, translation.graph, handle):
                        plans.append(self._plan(request, translation, built))
                except Refusal as refusal:
                    if not plans:
                        raise NoPlan(f"cuDNN refused it: {refusal._summary}") from None
            return plans

    def restore(self, request: Request, recipe: Any) -> Plan:
        if isinstance(request.partition.nodes[0].op, ops.Recurrent):
            return self.build(request)[int(recipe)]
        translation = Translation(request.partition, **recipe["spelling"])
        if recipe["graph"] != str(translation.graph):
            raise NoPlan("the plan is for another graph")
        with self._borrowed_handle() as handle:
            try:
                if recipe["plan"]:
                    plan = ExecutionPlan.deserialised(handle, recipe["plan"])
                    built = _Built(plan, recipe["engine"], recipe["rank"], portable=True)
                else:
                    offered = _engines(request, translation.graph, handle)
                    engine = next(itertools.islice(offered, recipe["rank"], None))
                    built = _Built(engine.build(handle), str(engine), recipe["rank"])
            except (Refusal, StatusError, StopIteration) as error:
                raise NoPlan(str(error)) from None
        return self._plan(request, translation, built)

    def _plan(self, request: Request, translation: Translation, built: _Built) -> Plan:
        quick = translation.quick_gate
        spelling = {"quick_gate": quick, "ask_for_compiled": translation.ask_for_compiled}
        routines: list[Routine] = [
            _Execution(
                self._running_handle, built, translation.graph, translation.positions, spelling
            )
        ]
        op = request.partition.nodes[0].op
        if isinstance(op, ops.Attention) and op.empty_rows:
            routines.append(empty_row_filler(request.partition, request.effort.specialise))
        gates = (GATED[n.op.name] for n in request.partition.nodes if n.op.name in GATED)
        label = f"{built.engine}, quick {next(gates)}" if quick else built.engine
        return Plan(label, tuple(routines), built.plan.workspace_bytes, translation.restaged)

    def close(self) -> None:
        for handle in filter(None, (*self._idle, self._running)):
            handle.close()
        self._builders_stream.close()
        self._charge = None


def _engines(request: Request, graph: Graph, handle: Handle) -> Iterator[Engine]:
    # Exact engines come late in the heuristics' list, behind all that use TF32.
    most = 64 if request.exact else 4 * request.effort.candidates
    return engines(graph, handle, exact=request.exact, most=most)


def _in_order_of_trial(offered: Iterator[Engine], effort: Effort) -> Iterable[tuple[int, Engine]]:
    """The engines to try, each with its rank in the heuristics.

    Where only a few can be compiled, the second is another engine, and not the first with other
    knobs.
    """
    first = next(offered)
    ranked = enumerate(itertools.chain([first], offered))
    if not (first.compiles and effort.compilations > 1):
        return ranked
    leader, *others = ranked
    rivals = [(rank, x) for rank, x in others if x.compiles and x.index != first.index][:1]
    return [leader, *rivals, *(each for each in others if each not in rivals)]


def _build(request: Request, graph: Graph, handle: Handle) -> list[_Built]:
    effort = request.effort
    built: list[_Built] = []
    failures: list[str] = []
    compiled = 0
    for rank, engine in _in_order_of_trial(_engines(request, graph, handle), effort):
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
