"""Finds the stored program for a run's shapes. Each is read when it is first needed."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from onnx2cudnn._device import nvrtc
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.interface import Interface
from onnx2cudnn._ir.segment import Signature
from onnx2cudnn._ir.types import Array
from onnx2cudnn._program.domain import Domain, form_and_dims
from onnx2cudnn._program.linked import LinkedProgram
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._runtime.executable import Executable, RunCounter
from onnx2cudnn._runtime.kv_cache.writes import WriteFinder
from onnx2cudnn._runtime.stored.codec import Reader
from onnx2cudnn._runtime.weights import LaidOut, WeightStore

INDEX, HEAP = "programs/index.json", "programs/heap"

# Whose programs they are: a plain run's, or those of a decoder's usual state.
Role: TypeAlias = Literal["run", "state"]


def form_text(role: Role, form: Iterable[Any]) -> str:
    """A flag that a state has made a constant counts by its content."""

    def plain(part: Any) -> object:
        is_constant = type(part) is tuple and isinstance(part[1], Constant)
        return (part[0], part[1].array.tolist()) if is_constant else part

    return repr((role, *map(plain, form)))


class _Segment:
    """A whole block, with its programs by their buckets. One for exact shapes has a single one."""

    def __init__(self, heap: Array, entry: Mapping[str, Any]) -> None:
        self._reader = reader = Reader(heap, entry["scope"])
        live, *rest = reader.read(entry["domain"])
        self.domain = Domain(live, reader.scope, *rest)
        self.segment, self.finder, self._slices = reader.read(entry["content"])
        self.is_generic: bool = entry["is_generic"]
        self._programs: dict[Hashable, LinkedProgram] = {}

    def program(self, key: Hashable, weights: Sequence[LaidOut]) -> LinkedProgram | None:
        if key not in self._programs and key in self._slices:
            linked = self._reader.read_at(*self._slices[key])
            own = [weights[number] for number in linked.weights]
            self._programs[key] = dataclasses.replace(linked, weights=own)
        return self._programs.get(key)


class StoredPrograms:
    """While it lives, the kernels that it holds need no compiling."""

    def __init__(self, members: Mapping[str, Array]) -> None:
        heap, self._index = members[HEAP], json.loads(members[INDEX].tobytes())
        self._code = {key: heap[start:end] for key, (start, end) in self._index["code"].items()}
        nvrtc.precompiled.update(self._code)
        self.interface: Interface = Reader(heap).read(self._index["interface"])
        self.arena_bytes: int = self._index["arena_bytes"]
        self._segments: dict[str, list[_Segment]] = {}
        for entry in self._index["segments"]:
            self._segments.setdefault(entry["form"], []).append(_Segment(heap, entry))
        self._weights: list[LaidOut] = []
        self._counter = RunCounter()

    def upload(self, members: Mapping[str, Array], device: Device, store: WeightStore) -> None:
        self._weights = [store.adopt(key, members[name]) for key, name in self._index["weights"]]
        if isinstance(device, CudaDevice):
            device.staging.expect(self._index["transfer_bytes"])

    def find(
        self, role: Role, live: Iterable[tuple[str, Signature]]
    ) -> tuple[Executable, WriteFinder] | None:
        form, dims = form_and_dims(live)
        for stored in self._segments.get(form_text(role, form), ()):
            domain = stored.domain
            if not (sizes := domain.fit(dims)):
                continue
            if linked := stored.program(domain.key_of(sizes.bucket), self._weights):
                bucket = (domain, sizes) if domain.symbols else (None, None)
                found = Executable(
                    stored.segment, linked, stored.is_generic, self._counter, *bucket
                )
                return found, stored.finder
        return None
