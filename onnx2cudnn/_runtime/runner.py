"""Walks a model's segments, and keeps a bounded cache of their programs."""

from __future__ import annotations

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from onnx2cudnn._device import nvtx
from onnx2cudnn._errors import ModelError
from onnx2cudnn._importer.model import Block, Model, OnnxNode
from onnx2cudnn._importer.tracer import Answers, Draw, Incoming, Place, Segment, Signature, Tracer
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Graph
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._options import Options
from onnx2cudnn._runtime import control
from onnx2cudnn._runtime.control import Datum
from onnx2cudnn._runtime.executor import Executable, Executor, Tensor
from onnx2cudnn._runtime.program import Program

_CACHED_PROGRAMS = 512
# A shape keeps coming back, and is worth tuning, if it makes up this many of so many runs.
_RETURNS, _RECENT_RUNS = 16, 256


class HostStep(NamedTuple):
    node: OnnxNode
    reason: str


@dataclass(eq=False)
class _Entry:
    segment: Segment
    program: Program | None  # hurried ones come by the hundred, and are kept only when observed
    executable: Executable
    provisional: bool  # built in a hurry, and to be tuned if it keeps coming back
    recent_runs: deque[int] = field(default_factory=lambda: deque(maxlen=_RETURNS))


class Shortcut(NamedTuple):
    """A model that is one finished program, for inputs of certain names and types."""

    executable: Executable
    sources: Sequence[str]  # the input that each of the program's inputs is
    outputs: Sequence[tuple[str, int]]  # and the program's output that each output is


def signature(datum: Datum) -> Signature:
    if datum is None or isinstance(datum, Constant):
        return datum
    if isinstance(datum, list):
        return tuple(x if isinstance(x, Constant) else TensorType(x.dtype, x.shape) for x in datum)
    return TensorType(datum.dtype, datum.shape)


class Runner:
    """`build` compiles a graph, in a hurry or not."""

    def __init__(
        self,
        model: Model,
        executor: Executor,
        options: Options,
        build: Callable[[Graph, bool], Program],
    ) -> None:
        self.executor, self._model, self._build = executor, model, build
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._runs: dict[Hashable, int] = {}  # by the place in the model where a segment starts
        self._observed: dict[Program | HostStep, None] | None = None
        self._fed: dict[Program, Sequence[Tensor]] | None = None
        self._thorough = False
        # Untuned results must not depend on the shapes that came before, so all are built alike.
        fixed = all(
            x.shape is not None and all(isinstance(n, int) for n in x.shape) for x in model.inputs
        )
        self._always_hurried = not fixed if options.tune == "off" else None

    def run(self, block: Block, live: dict[str, Datum], to_host: bool = False) -> list[Datum]:
        """Runs a block on its inputs and the values that it captures."""
        position, answers = 0, cast(Answers, ())
        while True:
            entry = self._entry(
                block, position, {name: signature(x) for name, x in live.items()}, answers
            )
            segment, position = entry.segment, entry.segment.end
            finished = position == len(block.nodes)
            results: Sequence[Tensor] = ()
            if segment.computes:
                inputs = cast(list[Tensor], [_find(source, live, ()) for source in segment.sources])
                results = entry.executable.run(inputs, to_host and finished)
                if self._fed is not None:
                    assert entry.program
                    self._fed.setdefault(entry.program, inputs)
            asked = {
                ordinal: _find(place, live, results) for ordinal, place in segment.questions.items()
            }
            live = {name: _resolve(place, live, results) for name, place in segment.live.items()}
            if self._observed is not None:
                self._observe(entry, block)
            if finished:
                return [
                    live[name] if name in live else block.constants.get(name)
                    for name in block.outputs
                ]
            if asked:
                known = (
                    (ordinal, self._model.pool.intern(self.read(x))) for ordinal, x in asked.items()
                )
                answers = (*segment.answers, *known)
                continue
            node = block.nodes[position]
            scope = {
                name: live[name] if name in live else block.constants.get(name)
                for name in node.reads
            }
            live |= zip(node.outputs, control.run_stepwise(self, node, scope), strict=False)
            position, answers = position + 1, ()

    def shortcut(self, live: Mapping[str, Datum]) -> Shortcut | None:
        """A way to repeat the run just made on `live`, if it needs nothing but its program."""
        main = self._model.main
        entry = self._entries.get(((main, 0, 0), (), *((n, signature(x)) for n, x in live.items())))
        if not entry or entry.provisional or entry.segment.end < len(main.nodes):
            return None
        segment = entry.segment
        sources = [x.name for x in segment.sources if type(x) is Incoming and x.element is None]
        places = [(name, at) for name in main.outputs if type(at := segment.live.get(name)) is int]
        distinct = len({at for _, at in places}) == len(main.outputs) > 0
        if not distinct or len(sources) < len(segment.sources):
            return None
        return Shortcut(entry.executable, sources, places)

    def repeat(
        self, shortcut: Shortcut, inputs: Mapping[str, Tensor], to_host: bool
    ) -> dict[str, Tensor]:
        executable, sources, outputs = shortcut
        results = executable.run([inputs[name] for name in sources], to_host)
        self._runs[self._model.main, 0, 0] += 1
        return {name: results[at] for name, at in outputs}

    def read(self, datum: Datum) -> Array:
        if datum is None or isinstance(datum, list):
            raise ModelError("a sequence or an empty optional stands where a tensor is needed")
        return datum.array if isinstance(datum, Constant) else self.executor.to_host(datum)

    def plan(
        self, types: Mapping[str, Signature], sample: Callable[[], dict[str, Datum]], thorough: bool
    ) -> list[Program | HostStep]:
        """What a run consists of. Where that depends on data, the model runs on a sample."""
        main, observed = self._model.main, cast(dict[Program | HostStep, None], {})
        self._observed, self._thorough = observed, thorough
        try:
            entry = self._entry(main, 0, types, ())
            if entry.segment.end == len(main.nodes):
                assert entry.program
                return [entry.program]
            self.run(main, sample())
            self.executor.finish()
            return list(observed)
        finally:
            self._observed, self._thorough = None, False

    def inputs_of_programs(self, live: dict[str, Datum]) -> dict[Program, Sequence[Tensor]]:
        """Runs the model, and gives what each program was first fed."""
        self._fed = {}
        try:
            self.run(self._model.main, live)
            self.executor.finish()
            return self._fed
        finally:
            self._fed = None

    def clear(self) -> None:
        self._entries.clear()

    def _observe(self, entry: _Entry, block: Block) -> None:
        assert self._observed is not None and entry.program
        self._observed[entry.program] = None
        if entry.segment.end < len(block.nodes):
            reason = "the host reads a few numbers, on which a shape or a branch depends"
            reason = (
                reason
                if entry.segment.questions
                else "the host counts the iterations, and launches the body"
            )
            self._observed[HostStep(block.nodes[entry.segment.end], reason)] = None

    def _entry(
        self, block: Block, position: int, live: Mapping[str, Signature], answers: Answers
    ) -> _Entry:
        site = (block, position, len(answers))
        key = (site, answers, *live.items())
        runs = self._runs.get(site, 0)
        watched = self._observed is not None or self._fed is not None
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
            due = entry.provisional and (self._keeps_coming_back(entry, runs) or self._thorough)
            hurried, stale = not due, due or (watched and not entry.program)
        elif self._always_hurried is not None:
            hurried = self._always_hurried
        else:
            hurried = runs > 0 and not self._thorough and not self.executor.predicts
        if not entry or stale:
            with _collector_paused():
                trace = nvtx.ranged("trace")(Tracer(self._model.pool).trace)
                entry = self._compile(*trace(block, position, live, answers), hurried, watched)
            self._entries[key] = entry
            if len(self._entries) > _CACHED_PROGRAMS:
                self._entries.popitem(last=False)
        self._runs[site] = runs + 1
        return entry

    def _keeps_coming_back(self, entry: _Entry, run: int) -> bool:
        entry.recent_runs.append(run)
        return len(entry.recent_runs) == _RETURNS and run - entry.recent_runs[0] < _RECENT_RUNS

    @nvtx.ranged("compile")
    def _compile(self, graph: Graph, segment: Segment, hurried: bool, watched: bool) -> _Entry:
        program = self._build(graph, hurried)
        executable = self.executor.load(program, capture=not hurried)
        provisional = hurried and self._always_hurried is None
        return _Entry(segment, program if watched or not hurried else None, executable, provisional)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects, and collecting meanwhile would add a third to its time."""
    if not gc.isenabled():  # another thread may have paused it, and may resume it at any moment
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def _find(
    place: Place | Draw, live: Mapping[str, Datum], results: Sequence[Tensor]
) -> Tensor | Constant:
    if isinstance(place, int):
        return results[place]
    if isinstance(place, Draw):
        return place.key()
    if isinstance(place, Incoming):
        found: Any = live[place.name]
        return cast(Tensor, found if place.element is None else found[place.element])
    return place


def _resolve(
    place: Place | list[Place] | None, live: Mapping[str, Datum], results: Sequence[Tensor]
) -> Datum:
    if isinstance(place, list):
        return [_find(element, live, results) for element in place]
    return None if place is None else _find(place, live, results)
