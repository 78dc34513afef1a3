"""The report as one page, which loads nothing and runs only its own script."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
from importlib import resources
from string import Template
from typing import Any

from onnx2cudnn._report import arena
from onnx2cudnn._report.flow import Flow
from onnx2cudnn._report.header import header
from onnx2cudnn._report.phrases import Record
from onnx2cudnn._report.run import HostStep, Run
from onnx2cudnn._util.printable import printable

_SCRIPTS = "elements report address layout graph arena search list details header main".split()


def as_html(report: Record, run: Run, title: str) -> str:
    """Names reach the page only inside its JSON, and the script shows them only as text."""
    buffers = arena.buffers(run)
    data = {
        **report,
        "title": title,
        "header": list(header(report)),
        "reads": Flow(run).reads,
        "tensors": _tensors(run),
        "model_nodes": _nodes(run, report),
        "buffers": buffers,
        "in_use": arena.bytes_in_use(buffers, len(report["partitions"])),
    }
    style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    text = json.dumps(_made_printable(data), separators=(",", ":"), allow_nan=False)
    return Template(_read("page.html")).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        data=text.replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _made_printable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _made_printable(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [*map(_made_printable, data)]
    return printable(data) if isinstance(data, str) else data


def _tensors(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "name": str(name),
            "type": str(producer.results.get(name) or ""),
            "producer": producer.index,
            "readers": sorted(reader.index for reader in readers),
        }
        for producer, name, readers in run.nodes.tensors()
    ]


def _nodes(run: Run, report: Record) -> list[dict[str, Any]]:
    """The model's own graph, with the partitions that each node is in, or has a helper in."""
    nodes, partitions = run.nodes.every(), iter(report["partitions"])
    within: list[list[int]] = [[] for _ in nodes]
    for part in run.parts:
        if isinstance(part, HostStep):
            within[run.nodes.of(part.question.path[-1]).index].append(next(partitions)["id"])
            continue
        for entry in itertools.islice(partitions, len(part.program.steps)):
            for name in {entry["node"], *entry["nodes"]} & part.named.keys():
                within[part.named[name].index].append(entry["id"])
    return [
        {
            "name": node.name,
            "op_type": node.op_type,
            "fate": node.fate,
            "partitions": ids,
            "sources": [source.index for source in run.nodes.sources(node)],
        }
        for node, ids in zip(nodes, within, strict=True)
    ]
