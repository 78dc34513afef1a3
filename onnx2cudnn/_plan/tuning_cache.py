"""Keeps tuning's choices from one process to the next: on disk, and in compiled models."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.ranking import Row
from onnx2cudnn._plan.choice import Choice
from onnx2cudnn._plan.tuning_device import TuningDevice, library_of, loaded
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn._util import disk_cache
from onnx2cudnn._util.errors import DeviceError

# Other code may have written an entry, so it can be wrong in any way.
_MISFITS = NoPlan, DeviceError, AttributeError, LookupError, OverflowError, TypeError, ValueError


class TuningCache:
    """Looks a choice up in `bundled`, which a compiled model fills, and then on disk."""

    def __init__(self, tuning_device: TuningDevice, bundled: Mapping[str, Any]) -> None:
        self._device, self._bundled = tuning_device, bundled
        self._in_use: WeakValueDictionary[str, Choice] = WeakValueDictionary()
        self.newly_made = 0  # choices that neither had

    def store(self, request: Request, choice: Choice) -> None:
        self.newly_made += 1
        self._in_use[key := self._key(request)] = choice
        disk_cache.store(key, json.dumps(_written(choice)).encode())

    def load(self, request: Request) -> Choice | None:
        key = self._key(request)
        choice = self._restored(self._bundled[key], request) if key in self._bundled else None
        if not choice and (content := disk_cache.load(key)):
            choice = self._restored(json.loads(content), request)
        if choice:
            self._in_use[key] = choice
        return choice

    def bundle(self) -> dict[str, Any]:
        """Every choice in use, as JSON data."""
        return {key: _written(choice) for key, choice in sorted(self._in_use.items())}

    def _key(self, request: Request) -> str:
        options = request.options
        settings = options.precision, options.tune, options.prefer, request.target.architecture
        text = f"choice {self._device.identity} {settings} {request.partition.signature!r}"
        return hashlib.sha256(text.encode()).hexdigest()

    def _restored(self, entry: Any, request: Request) -> Choice | None:
        """Rebuilds a stored choice. None unless the same candidate and engines are offered now."""
        ranking = rank(request)
        for candidate in ranking.candidates:
            try:
                if (entry["family"], entry["length"]) != (candidate.family.name, candidate.length):
                    continue
                pieces = zip(candidate.pieces(request.partition), entry["plans"], strict=True)
                plans = [
                    self._plan(row, replace(request, partition=piece), stored)
                    for (piece, row), stored in pieces
                ]
                return Choice(candidate, plans, str(entry["reason"]), ranking.declined)
            except _MISFITS:
                continue
        return None

    def _plan(self, row: Row, request: Request, stored: Mapping[str, Any]) -> Plan:
        if row.family.variants:
            by_label = {kernel.label: kernel for kernel in row.variants(request)}
            plan = Plan.of_kernel(by_label[stored["recipe"]])
        else:
            plan = library_of(self._device, row.family).restore(request, stored["recipe"])
        if plan.engine != stored["engine"]:
            raise NoPlan("the recipe now gives another engine")
        return loaded(self._device, [plan])[0]


def _written(choice: Choice) -> dict[str, Any]:
    return {
        "family": choice.candidate.family.name,
        "length": choice.candidate.length,
        "reason": choice.why_not_cudnn,
        "plans": [{"engine": plan.engine, "recipe": plan.recipe()} for plan in choice.plans],
    }
