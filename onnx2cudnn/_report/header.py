"""The lines that say what a report is about, for the text and the page alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2cudnn._report.phrases import Record, format_bytes, short_types, some


def header(report: Record) -> Iterator[tuple[str, list[str]]]:
    """Each label, and the lines beside it."""
    yield "inputs", _tensors(report["model"]["inputs"])
    yield "outputs", _tensors(report["model"]["outputs"])
    options = {name: x for name, x in report["options"].items() if x and x != "exact"}
    yield "options", [", ".join(f"{name} {_option(x)}" for name, x in options.items())]
    gpu = report["gpu"]
    yield "gpu", [f"{gpu}, predicted from rules: no GPU was asked" if report["predicted"] else gpu]
    if report["step"]:
        yield "run", ["one step of a state"]
    uses_data = any(p["backend"] == "host" or "seconds" in p for p in report["partitions"])
    if report["made_up_inputs"] and uses_data and not report["step"]:
        yield "data", ["made up, so what depends on them may differ: give real inputs with -i"]
    if buckets := report["buckets"]:
        yield "bucket", [", ".join("{size} {least}..{most}".format(**x) for x in buckets)]
    if pins := report["pinned"]:
        yield "pinned", ["{size} is pinned by {node}: {reason}".format(**pin) for pin in pins]


def _option(value: str | int | list[str]) -> str:
    if isinstance(value, list):
        return some(value, 3)
    return format_bytes(value) if isinstance(value, int) else value


def _tensors(tensors: Sequence[Record]) -> list[str]:
    """Those of one type share a line, as a decoder has dozens."""
    names: dict[str, list[str]] = {}
    for tensor in tensors:
        names.setdefault(_type(tensor), []).append(tensor["name"])
    return [f"{some(alike, 3)}: {type}" for type, alike in names.items()] or ["none"]


def _type(tensor: Record) -> str:
    shape = tensor["declared_shape"] if tensor["shape"] is None else tensor["shape"]
    sizes = "..." if shape is None else ",".join(map(_size, shape))
    text = f"{short_types(tensor['dtype'] or '')}[{sizes}]"
    return f"sequence of {text}" if tensor["kind"] == "sequence" else text


def _size(size: int | str | list[int] | None) -> str:
    if isinstance(size, list):
        return "..".join(map(str, size))
    return "?" if size is None else str(size)
