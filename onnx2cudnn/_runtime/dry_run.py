"""Finds and builds the programs of a run, given only the types of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._importer.model import Block
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.segment import Signature, Symbolic
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.binding import Binding
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.kv_cache.store import KVCacheStore
from onnx2cudnn._runtime.programs.policy import Purpose
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.errors import Error, InputError, ModelError, UnsupportedError
from onnx2cudnn._util.turns import pause

# Dummy data can keep a loop going for ever, so all such loops share this many repetitions.
_MOST_REPETITIONS = 64


class DummyInputs(NamedTuple):
    """The types of a run's inputs, and a way to make such inputs if they are needed."""

    types: Mapping[str, Signature]
    sample: Callable[[], dict[str, Datum]]
    are_real: bool = False  # so that their errors count, and their loops run to the end

    def entry(self, block: Block) -> Entry:
        return Entry(block, 0, tuple(self.types.items()))


@dataclass
class RunPath:
    """The segments of a run, each once and in order."""

    variants: dict[Entry, Variant] = field(default_factory=dict)
    # Where dummy inputs made the run fail: the last segment that was reached, and what went wrong.
    dead_end: tuple[Variant, Error] | None = None


class TrackingExecutor(Executor):
    """Notes the segments that it runs. An `exact` one builds them with no symbolic size."""

    def __init__(
        self,
        context: Context,
        purpose: Purpose = Purpose.INSPECT,
        exact: bool = False,
        store: KVCacheStore | None = None,
    ) -> None:
        super().__init__(context, store)
        self.run_path, self._purpose, self._exact = RunPath(), purpose, exact

    def variant(self, entry: Entry, symbolic: Symbolic) -> Variant:
        pause()
        engine, variants = self.context.engine, self.run_path.variants
        if entry not in variants:
            variant = engine.variant(entry, symbolic, self._purpose)
            variants[entry] = engine.at_exact_sizes(variant) if self._exact else variant
        return variants[entry]


class WarmUp(TrackingExecutor):
    """Runs a block on dummy inputs. It always ends, and raises no error that their values cause."""

    def __init__(
        self,
        context: Context,
        purpose: Purpose,
        exact: bool = False,
        block: Block | None = None,
        store: KVCacheStore | None = None,
    ) -> None:
        super().__init__(context, purpose, exact, store)
        self._block = block or context.engine.model.main
        self.first_inputs: dict[Variant, Sequence[Tensor]] = {}
        self._repetitions: float = 0
        self._has_guessed = False  # whether a dummy value has decided a shape or a branch

    def dry_run(self, inputs: DummyInputs, always_runs: bool = False) -> RunPath:
        """Builds every segment. As a rule it runs the block only to find those after the first."""
        first = self.context.with_room(self.variant, inputs.entry(self._block), ())
        if not always_runs and first.segment.end == len(self._block.nodes):
            return self.run_path
        if inputs.are_real:
            self._repetitions = -math.inf
            self.run(self._block, inputs.sample())
            self.context.device.finish()
        else:
            self.try_run(inputs.sample())
        return self.run_path

    def binding(self, variant: Variant) -> Binding:
        return self.context.binding(variant, self._store)

    @property
    def has_graphs(self) -> bool:
        """Whether each program that it has met has its CUDA graph."""
        return all(self.context.has_graph(x, self._store) for x in self.run_path.variants.values())

    def try_run(self, sample: dict[str, Datum], to_host: bool = False) -> None:
        device, self._repetitions = self.context.device, 0
        try:
            self.run(self._block, sample, to_host)
        except (InputError, ModelError, UnsupportedError, OutOfMemory, MemoryError) as error:
            # An InputError is an index or a length out of range, and so always due to the values.
            if not self._has_guessed and not isinstance(error, InputError):
                raise
            reached = self.run_path.variants.values()
            unfinished = [v for v in reached if v.segment.end < len(v.entry.block.nodes)]
            if unfinished:
                problem = error if isinstance(error, Error) else Error("out of host memory")
                self.run_path.dead_end = unfinished[-1], problem.with_traceback(None)
        finally:
            device.abandon()

    def execute(
        self, variant: Variant, inputs: Sequence[Tensor], to_host: bool
    ) -> Sequence[Tensor]:
        results = super().execute(variant, inputs, to_host)
        self.first_inputs.setdefault(variant, inputs)
        return results

    def read(self, datum: Datum) -> Array:
        self._has_guessed |= not isinstance(datum, Constant)
        return super().read(datum)

    def may_repeat(self) -> bool:
        self._repetitions += 1
        return self._repetitions <= _MOST_REPETITIONS
