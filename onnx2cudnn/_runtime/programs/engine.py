"""What all runs of a model share: its compiler, and a bounded cache of its programs."""

from __future__ import annotations

import functools
import gc
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

from onnx2cudnn._backends.capabilities import RankedBackends
from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._compile.generalise import SymbolicTemplate
from onnx2cudnn._compile.pipeline import Backends, Entry, Template, compile_segment, graph_after
from onnx2cudnn._device import nvtx
from onnx2cudnn._importer.model import Block, Model
from onnx2cudnn._importer.state.spec import StateSpec, StateSpecs
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.dims import Pin, Sizes, Undecided
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.segment import Segment, Symbolic
from onnx2cudnn._plan.planner import Built, Planner
from onnx2cudnn._plan.selection import Progress, Selector
from onnx2cudnn._plan.work import Sliced, Work, finish
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.executable import RunCounter
from onnx2cudnn._runtime.kv_cache.writes import WriteFinder
from onnx2cudnn._runtime.programs.policy import Decision, Purpose, decide, is_hot
from onnx2cudnn._runtime.programs.templates import TemplateMatch, Templates
from onnx2cudnn._runtime.programs.variants import Key, Variant, VariantCache
from onnx2cudnn._runtime.stored.programs import Role, StoredPrograms

# What a run gives to the tuning of a hot shape. It waits for no thread that compiles.
_TUNING_SECONDS = 0.01


class Engine:
    """Finds or builds the program for each segment and shape, and tunes hot shapes between runs.

    `choices` are a compiled model's tuning results, and `stored` its programs.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        device: Device,
        choices: Mapping[str, Any] = MappingProxyType({}),
        progress: Progress | None = None,
        stored: StoredPrograms | None = None,
    ) -> None:
        self.model, self.options, self.device = model, options, device
        self.stored = stored
        tuning_device = device.tuning_device
        self.selector = Selector(tuning_device, choices, progress) if tuning_device else None
        fixed_shapes = all(
            x.shape is not None and all(isinstance(n, int) for n in x.shape) for x in model.inputs
        )
        self.state_specs = StateSpecs(model)
        self.backends = RankedBackends(device.target, options)
        self.templates = Templates(model, self.state_specs, options, self.backends)
        self._planner = Planner(self.selector, device.target, options)
        self._decide = functools.partial(decide, options.tune, fixed_shapes)
        self._best = self._decide(Purpose.PREPARE).effort
        self.variants = VariantCache()
        self._counters: WeakKeyDictionary[Block, dict[tuple[int, int], RunCounter]] = (
            WeakKeyDictionary()
        )
        self._write_finders: WeakKeyDictionary[Segment, WriteFinder] = WeakKeyDictionary()
        self._has_run, self._has_ranges = bool(stored), False
        self._promotion: tuple[Key, Sliced[tuple[Template, Built]]] | None = None

    @property
    def decoder(self) -> StateSpec | None:
        """What the model carries between runs, if that includes KV caches."""
        usual = self.state_specs.usual
        return usual if usual and usual.growing else None

    def is_final(self, variant: Variant) -> bool:
        """Whether it is as well tuned as it will get."""
        return variant.effort is self._best

    def variant(self, entry: Entry, symbolic: Symbolic, purpose: Purpose = Purpose.RUN) -> Variant:
        """What runs for `entry`. `symbolic` names the sizes that were symbols before it."""
        # With tuning off, a variant may depend on nothing but its key.
        key = entry, symbolic if self.options.tune == "off" else ()
        cached = self.variants.get(key)
        if cached and (purpose is Purpose.RUN or self._will_do(cached, purpose)):
            variant = cached
        elif purpose is Purpose.RUN and (found := self._stored_variant(entry)):
            self.variants.keep(key, variant := found)
        else:
            decision = self._decide(purpose, is_first=not cached and self._is_first(entry, purpose))
            with _collector_paused():
                variant = self._specialise(entry, symbolic, decision, purpose is not Purpose.RUN)
            if not (cached and purpose is Purpose.PREPARE_RANGE and self.is_final(cached)):
                self.variants.keep(key, variant)
        variant.counter.has_first = True
        if purpose is Purpose.RUN:
            variant.counter.runs += 1
            variant.recent_runs.append(variant.counter.runs)
            if not self.is_final(variant) and not self._promotion and is_hot(variant.recent_runs):
                self._promote(key, variant)
        return variant

    @contextmanager
    def only_looking(self) -> Iterator[None]:
        """For a report, whose shapes must not keep the first real one from being tuned."""

        def counters() -> list[RunCounter]:
            return [counter for block in self._counters.values() for counter in block.values()]

        taken = {counter for counter in counters() if counter.has_first}
        try:
            yield
        finally:
            for counter in counters():
                counter.has_first = counter in taken

    def at_exact_sizes(self, variant: Variant) -> Variant:
        """The same with no symbolic size, for tools that follow a program step by step."""
        return self._exact(variant.entry, variant.effort, True, {}) if variant.domain else variant

    def _promote(self, key: Key, variant: Variant) -> None:
        """Starts to tune a hot shape for its exact sizes. If that fails, it is not tried again."""
        # Not a decode step: every generation passes through each length of the KV cache.
        if not variant.was_hot and not (variant.template and variant.template.scope.coarse):
            variant.was_hot = True
            setting = self.model.pool, self.options, self.backends
            work = _tuned(key[0], *setting, self._planner, self._best)
            self._promotion = key, Sliced(work)

    @property
    def is_tuning(self) -> bool:
        return self._promotion is not None

    def before_run(self) -> None:
        """Takes the tuning of a hot shape a little further."""
        if not self._promotion:
            return
        (key, work), self._promotion = self._promotion, None
        with _collector_paused():
            result = work.advance(_TUNING_SECONDS)
        if not result:
            self._promotion = key, work
            return
        template, built = result
        self.variants.keep(key, self._variant(key[0], template, built, {}))

    def after_run(self) -> None:
        self._has_run = True

    def build_ahead(self, entries: Iterable[Entry]) -> None:
        """Tunes the plans that these entries' buckets are going to need."""
        self._has_ranges = True
        self.choose_ahead(entries, (), self._best)
        self.variants.forget_buckets()  # they may hold generic programs that are now outdone

    def choose_ahead(self, entries: Iterable[Entry], symbolic: Symbolic, effort: Effort) -> None:
        """Builds those plans in parallel, where each run would wait for its own in turn."""
        matches = [self.templates.match(entry, symbolic) for entry in entries]
        buckets = [
            (template, sizes.bucket) for _, template, sizes, _ in matches if template and sizes
        ]
        with suppress(Undecided):
            self._planner.choose_ahead(buckets, effort)

    def _is_first(self, entry: Entry, purpose: Purpose) -> bool:
        """Whether a new shape counts as the first to come."""
        if purpose is Purpose.INSPECT and not (
            self.selector or self._has_ranges or entry.block.caches
        ):
            return True  # with no GPU nothing is built, so a report may as well show the best
        return not (self._has_run or self._counter(entry).has_first)

    def _will_do(self, cached: Variant, purpose: Purpose) -> bool:
        """Whether a cached variant needs no rebuilding, to be inspected or prepared."""
        if not cached.program:
            return False
        is_as_decided = bool(cached.template) == self._decide(purpose).in_bucket
        return purpose is Purpose.INSPECT or (self.is_final(cached) and is_as_decided)

    @nvtx.ranged("specialise")
    def _specialise(
        self, entry: Entry, symbolic: Symbolic, decision: Decision, needs_program: bool
    ) -> Variant:
        if not decision.in_bucket:
            return self._exact(entry, decision.effort, needs_program, {})
        match = self.templates.match(entry, symbolic)
        variant, pins = self._in_bucket(match, decision.effort)
        if not variant:  # it is compiled again for each shape, so it is not tuned
            untuned = self._decide(Purpose.RUN).effort
            variant = self._exact(match.entry, untuned, needs_program, pins)
        self.templates.learn(entry, pins)
        return variant

    def _in_bucket(
        self, match: TemplateMatch, effort: Effort
    ) -> tuple[Variant | None, Mapping[DimRef, Pin]]:
        entry, template, sizes, pins = match
        if not (template and sizes):
            return None, pins
        try:
            built = self._planner.bucket(template, sizes.bucket, effort)
        except Undecided as error:
            return None, dict.fromkeys(template.symbols, Pin("a kernel", str(error)))
        return self._variant(entry, template.compiled, built, pins, template, sizes), pins

    def _exact(
        self, entry: Entry, effort: Effort, needs_program: bool, pins: Mapping[DimRef, Pin]
    ) -> Variant:
        template = compile_segment(entry, self.model.pool, self.options, self.backends)
        built = finish(self._planner.exact(template, effort))
        variant = self._variant(entry, template, built, pins)
        if self.selector and not (needs_program or effort.specialise):
            variant.program = None
        return variant

    def _variant(
        self,
        entry: Entry,
        template: Template,
        built: Built,
        pins: Mapping[DimRef, Pin],
        symbolic: SymbolicTemplate | None = None,
        sizes: Sizes | None = None,
    ) -> Variant:
        effort, program, linked = built
        executable = template.segment, linked, not effort.specialise, self._counter(entry)
        return Variant(*executable, symbolic, sizes, entry, effort, program, pins)

    def role_of(self, block: Block) -> Role | None:
        """None for a block whose programs are not stored."""
        if block is self.model.main:
            return "run"
        return "state" if self.decoder and block is self.decoder.block else None

    def _stored_variant(self, entry: Entry) -> Variant | None:
        role = None if entry.position or entry.answers else self.role_of(entry.block)
        if not (self.stored and role and (found := self.stored.find(role, entry.live))):
            return None
        x, finder = found
        self._write_finders[x.segment] = finder
        executable = x.segment, x.linked, x.is_generic, self._counter(entry), x.domain, x.sizes
        return Variant(*executable, entry, self._best, None, {})

    def final_buckets(self) -> Iterator[tuple[SymbolicTemplate, Hashable, Built]]:
        """Those that are as well tuned as they will get, each with its key in its template."""
        return (each for each in self._planner.buckets() if each[2].effort is self._best)

    def write_finder(self, variant: Variant) -> WriteFinder:
        if not (finder := self._write_finders.get(variant.segment)):
            if variant.template:
                graph = variant.template.compiled.graph
            else:  # a program for exact sizes may have kept no IR
                setting = self.model.pool, self.options, self.backends
                graph = graph_after("recognise", variant.entry, *setting)
            finder = self._write_finders[variant.segment] = WriteFinder.of(graph, variant.segment)
        return finder

    def _counter(self, entry: Entry) -> RunCounter:
        return self._counters.setdefault(entry.block, {}).setdefault(_place(entry), RunCounter())

    def stop_tuning(self) -> None:
        if self._promotion:
            self._promotion[1].close()
        self._promotion = None

    def close(self) -> None:
        self.stop_tuning()
        self.variants.clear()
        self.templates.clear()
        self._planner.clear()


def _tuned(
    entry: Entry,
    pool: ConstantPool,
    options: Options,
    backends: Backends,
    planner: Planner,
    effort: Effort,
) -> Work[tuple[Template, Built]]:
    template = compile_segment(entry, pool, options, backends)
    yield None
    return template, (yield from planner.exact(template, effort))


def _place(entry: Entry) -> tuple[int, int]:
    """Identifies a segment within its block, whatever its shapes."""
    return entry.position, len(entry.answers)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would add a third to the time of compiling."""
    if not gc.isenabled():  # another thread may have paused it, and may resume it at any moment
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
