"""The public `Report`, and its forms: text, JSON, a page and a networkx graph."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import networkx as nx

from onnx2cudnn._report import arena
from onnx2cudnn._report.findings import findings
from onnx2cudnn._report.html import as_html
from onnx2cudnn._report.partitions import entries
from onnx2cudnn._report.run import Run
from onnx2cudnn._report.subject import Subject
from onnx2cudnn._report.summary import summary
from onnx2cudnn._report.text import as_text
from onnx2cudnn._runtime.dry_run import RunPath
from onnx2cudnn._runtime.profile import Profile

_FORMAT = 1


class Report:
    """What runs at each inference, on which backend, and why. It prints as text."""

    __module__ = "onnx2cudnn"

    def __init__(self, subject: Subject, run_path: RunPath, profile: Profile | None) -> None:
        self._subject, self._run_path, self._profile = subject, run_path, profile

    @cached_property
    def _run(self) -> Run:
        return Run(self._run_path)

    def _partitions(self) -> list[dict[str, Any]]:
        return entries(self._run, self._subject, self._profile.steps if self._profile else {})

    def to_dict(self) -> dict[str, Any]:
        """The whole report, ready for JSON."""
        subject, run, profile = self._subject, self._run, self._profile
        partitions = self._partitions()
        fields = subject.fields(run)
        if profile:
            total = sum(each.get("seconds", 0) for each in partitions) + profile.overhead_seconds
            fields |= {"seconds": total, "overhead_seconds": profile.overhead_seconds}
        return {
            "format": _FORMAT,
            **fields,
            "summary": summary(fields | {"partitions": partitions}),
            "findings": findings(partitions, subject),
            "partitions": partitions,
            "memory": arena.memory(run),
            "peak": arena.peak(arena.buffers(run), len(partitions)),
        }

    def to_networkx(self) -> nx.DiGraph[str]:
        """The model's ONNX nodes by name, each with its `op_type`, `partitions` and `parent`.

        An edge has `tensors`, the names of those that it carries. Each call gives a new graph.
        """
        run = self._run
        return run.nodes.to_networkx(self._partitions())

    def to_html(self, title: str | None = None) -> str:
        """One page with the graph, the arena and any times. It needs no other file or network."""
        return as_html(self.to_dict(), self._run, self._subject.title if title is None else title)

    def __str__(self) -> str:
        return as_text(self.to_dict(), self._subject.title)
