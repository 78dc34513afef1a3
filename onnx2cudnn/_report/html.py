"""The report as one page, which loads nothing and runs only its own script."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from onnx2cudnn._ir.graph import Value
from onnx2cudnn._report.text import printable
from onnx2cudnn._runtime.program import Program
from onnx2cudnn._runtime.runner import HostStep

_SCRIPTS = "elements.js", "layout.js", "graph.js", "arena.js", "main.js"


def as_html(report: Mapping[str, Any], parts: Sequence[Program | HostStep], title: str) -> str:
    """Names reach the page only inside its JSON, and the script shows them only as text."""
    partitions = [p | {"nodes": [*map(printable, p["nodes"])]} for p in report["partitions"]]
    data = {**report, "title": printable(title), "partitions": partitions, **_structure(parts)}
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    return Template(_read("page.html")).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _structure(parts: Sequence[Program | HostStep]) -> dict[str, Any]:
    """The partitions that each one reads, and the arena's buffers, both by `id`.

    Values cross from one segment to the next through the host, so its step stands between them.
    """
    reads: list[list[int]] = []
    buffers: list[dict[str, Any]] = []
    before: list[int] = []  # what the next part waits for
    for part in parts:
        start = len(reads)
        if isinstance(part, HostStep):
            reads.append(before)
            before = [start]
        elif part.steps:
            writers: dict[Value, list[int]] = dict.fromkeys(part.inputs, before)
            for step in part.steps:
                sources = (i for x in step.partition.inputs for i in writers.get(x.root, ()))
                reads.append(sorted(set(sources)))
                writers |= {y: [len(reads) - 1] for y in step.partition.outputs}
            before = sorted({i for y in part.outputs for i in writers.get(y.root, ())})
            buffers += _buffers(part, start)
    return {"reads": reads, "buffers": buffers}


def _buffers(program: Program, start: int) -> list[dict[str, Any]]:
    return [
        {
            "role": ("result" if owner.node else "input")
            if isinstance(owner, Value)
            else "workspace",
            "offset": program.offsets[owner],
            "bytes": life.nbytes,
            "first": start + life.first,
            "last": start + min(life.last, len(program.steps) - 1),
        }
        for owner, life in program.lifetimes.items()
    ]
