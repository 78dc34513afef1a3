"""Keeps choices from one process to the next: in the cache on disk, and in compiled models."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.plan import NoPlan, Plan
from onnx2cudnn._backends.ranking import rank
from onnx2cudnn._plan.choice import Choice
from onnx2cudnn._plan.workbench import Workbench, library_of, loaded
from onnx2cudnn._util import disk_cache
from onnx2cudnn._util.errors import DeviceError

# Other code may have written an entry, so it can be wrong in any way.
_MISFITS = NoPlan, DeviceError, AttributeError, LookupError, OverflowError, TypeError, ValueError


class SavedChoices:
    """A choice comes from `bundled`, which a compiled model fills, or else from the disk."""

    def __init__(self, workbench: Workbench, bundled: Mapping[str, Any]) -> None:
        self._workbench, self._bundled = workbench, bundled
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
        """Compiled models hold these keys, so the text must stay as it is."""
        options = request.options
        text = (
            f"choice {self._workbench.identity} Options(precision={options.precision!r}, "
            f"tune={options.tune!r}, prefer={options.prefer!r}, "
            f"architecture={request.target.architecture}) {request.partition.signature!r}"
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def _restored(self, entry: Any, request: Request) -> Choice | None:
        """None unless today's code offers the same candidate, and makes the same engines."""
        ranking = rank(request)
        for candidate in ranking.candidates:
            try:
                if _backend_and_length(entry) != (candidate.family.backend, candidate.length):
                    continue
                pieces = zip(candidate.pieces(request.partition), entry["plans"], strict=True)
                plans = [
                    self._plan(family, replace(request, partition=piece), stored)
                    for (piece, family), stored in pieces
                ]
                return Choice(candidate, plans, str(entry["reason"]), ranking.declined)
            except _MISFITS:
                continue
        return None

    def _plan(self, family: Family, request: Request, stored: Mapping[str, Any]) -> Plan:
        if family.variants:
            by_label = {kernel.label: kernel for kernel in family.variants(request)}
            plan = Plan.of_kernel(by_label[stored["recipe"]])
        else:
            plan = library_of(self._workbench, family).restore(request, stored["recipe"])
        if plan.engine != stored["engine"]:
            raise NoPlan("the recipe now gives another engine")
        return loaded(self._workbench, [plan])[0]


def _written(choice: Choice) -> dict[str, Any]:
    return {
        "backend": choice.candidate.family.backend,
        "length": choice.candidate.length,
        "reason": choice.why_not_cudnn,
        "plans": [{"engine": plan.engine, "recipe": plan.recipe()} for plan in choice.plans],
    }


def _backend_and_length(entry: Mapping[str, Any]) -> tuple[str, int]:
    if "way" in entry:  # as the first release wrote them
        ((backend, length),) = re.findall(r"backend='(\w+)', length=(\d+)", entry["way"])
        return backend, int(length)
    return entry["backend"], entry["length"]
