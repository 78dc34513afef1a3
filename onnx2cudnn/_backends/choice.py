"""How a partition runs, and keeping that on disk from one process to the next."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnx2cudnn import __version__, _cache
from onnx2cudnn._backends import cublas
from onnx2cudnn._backends.base import EFFORTS, Backend, BackendName, Declined, Plan
from onnx2cudnn._backends.ways import Way, rank
from onnx2cudnn._device.gpu import Gpu
from onnx2cudnn._device.kernel import nvrtc_version
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn.cudnn import _library


@dataclass(frozen=True, eq=False)
class Step:
    """A partition and what runs it. There is no plan where no GPU was asked."""

    partition: Partition
    backend: BackendName
    reason: str
    plan: Plan | None = None

    @property
    def workspace_bytes(self) -> int:
        return self.plan.workspace_bytes if self.plan else 0


@dataclass(frozen=True)
class Choice:
    way: Way
    why_not_cudnn: str
    plans: Sequence[Plan | None] = (None, None)

    def steps(self, partition: Partition) -> list[Step]:
        why = "" if self.way.is_whole_cudnn(partition) else self.why_not_cudnn
        return [
            Step(piece, backend, "; ".join(filter(None, (why, piece.reason))), plan)
            for (piece, backend), plan in zip(self.way.pieces(partition), self.plans, strict=False)
        ]


class SavedChoices:
    """Keyed by the partition, the options, the kind of GPU and every library's version."""

    def __init__(self, gpu: Gpu, options: Options, backends: Mapping[BackendName, Backend]) -> None:
        self._options, self._backends = options, backends
        versions = __version__, _library.version(), cublas.version(), nvrtc_version()
        self._context = (
            f"choice {versions} {gpu.name} {gpu.attribute('MULTIPROCESSOR_COUNT')} {options}"
        )

    def _key(self, partition: Partition) -> str:
        return f"{self._context} {partition.signature!r}"

    def store(self, partition: Partition, choice: Choice) -> None:
        with suppress(_library.StatusError):  # not every engine can be written down
            recipes = [plan.recipe() for plan in choice.plans if plan]
            entry = [dataclasses.astuple(choice.way), choice.why_not_cudnn, recipes]
            _cache.store(self._key(partition), json.dumps(entry).encode())

    def load(self, partition: Partition) -> Choice | None:
        if not (content := _cache.load(self._key(partition))):
            return None
        fields, why, recipes = json.loads(content)
        way, effort = Way(*fields), EFFORTS[self._options.tune]
        if way not in rank(partition, self._options).ways:
            return None
        try:
            pieces = zip(way.pieces(partition), recipes, strict=True)
            return Choice(
                way,
                why,
                [self._backends[name].restore(p, effort, recipe) for (p, name), recipe in pieces],
            )
        except (Declined, LookupError):
            return None
