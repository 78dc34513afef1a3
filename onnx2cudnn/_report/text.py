"""The report for a terminal: its findings, and a table with equal partitions on one row."""

from __future__ import annotations

import itertools
import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from onnx2cudnn._report.header import header
from onnx2cudnn._report.phrases import (
    Record,
    counted,
    format_bytes,
    ops_of,
    shapes_of,
    short_types,
)
from onnx2cudnn._util.printable import printable

_TIMING = re.compile(r"timed at [\d.]+ us, against [\d.]+ us as one cuDNN plan")
_ENDING = re.compile(r"; (?=ends here: )")
_MOST_ITEMS, _MOST_TENSORS = 8, 4
_NARROWEST_COLUMN = 14


def as_text(report: Record, title: str) -> str:
    producer = report["model"]["producer"]
    about = [("model", [f"{title}, from {producer}" if producer else title]), *header(report)]
    sections = [
        _labelled(about),
        _columns([[line] for line in report["summary"]]),
        *map(_finding, report["findings"]),
        *_partitions(report["partitions"], report["precision"]),
        _labelled(_memory(report)),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _labelled(facts: Sequence[tuple[str, Sequence[str]]]) -> Iterator[str]:
    return _columns(
        [["" if i else label, line] for label, lines in facts for i, line in enumerate(lines)]
    )


def _finding(finding: Record) -> Iterator[str]:
    yield finding["title"]
    items = finding["items"]
    rows = [[*_which(x["partitions"]), x["cost"], x["node"] or "-", x["text"]] for x in items]
    yield from _columns(rows[:_MOST_ITEMS], "  ", names=3)
    if rest := sum(len(item["partitions"]) for item in items[_MOST_ITEMS:]):
        yield f"  and {rest:,} more, which `--json` and `--html` list"
    yield from _columns([["->", advice] for advice in finding["advice"]], "  ")


def _partitions(partitions: Sequence[Record], precision: str) -> list[list[str]]:
    """The table, and the notes that its last column refers to."""
    backends = Counter(entry["backend"] for entry in partitions)
    split = ", ".join(f"{count} {backend}" for backend, count in backends.most_common())
    heading = f"{counted(len(partitions), 'partition')} in {precision}"
    if not partitions:
        return [[heading]]
    notes: dict[str, str] = {}
    groups: dict[tuple[str, ...], list[Record]] = {}
    for entry in partitions:
        reason = _TIMING.sub("timed as quicker than one cuDNN plan", entry["reason"])
        why = (notes.setdefault(x, str(len(notes) + 1)) for x in _ENDING.split(reason))
        key = entry["backend"], ops_of(entry), _types(entry), shapes_of(entry), ",".join(why)
        groups.setdefault(key, []).append(entry)
    rows = [["first", "count", "total us", "backend", "ops", "types", "shapes", "node", "notes"]]
    for (*cells, numbers), alike in groups.items():
        time = f"{sum(entry.get('seconds', 0) for entry in alike) * 1e6:.1f}"
        rows.append(
            [*_which([x["id"] for x in alike]), time, *cells, alike[0]["node"] or "-", numbers]
        )
    if not any("seconds" in entry for entry in partitions):
        rows = [row[:2] + row[3:] for row in rows]
    explained = [[number, note] for note, number in notes.items()]
    table = _columns(rows, "  ", names=rows[0].index("node"))
    return [[f"{heading}: {split}", *table], ["Notes", *_columns(explained, "  ")]]


def _memory(report: Record) -> list[tuple[str, list[str]]]:
    sizes = {x.removesuffix("_bytes"): format_bytes(n) for x, n in report["memory"].items()}
    line = "weights {weights}; arena {arena} ({unshared} unshared); largest workspace {workspace}"
    facts = [("memory", [line.format(**sizes)])]
    if peak := report["peak"]:
        held = [x for x in peak["tensors"] if not x["in_place"]]
        size, count = format_bytes(peak["bytes"]), counted(len(held), "tensor")
        lines = [f"{size} at #{peak['partition']}, in {count}"]
        lines += [f"{format_bytes(x['bytes']):>9}  {x['name']}" for x in held[:_MOST_TENSORS]]
        facts.append(("peak", lines))
    return facts


def _which(ids: Sequence[int]) -> list[str]:
    return [f"#{ids[0]}", f"{len(ids)}x"]


def _types(entry: Record) -> str:
    """As in `u8,i8>f16`."""
    if "dtype" not in entry:
        return "-"
    return short_types(f"{','.join(dict.fromkeys(entry['input_dtypes']))}>{entry['dtype']}")


def _columns(
    rows: Sequence[Sequence[str]], indent: str = "", names: int | None = None
) -> Iterator[str]:
    """Aligns cells, and narrows the widest columns until all fit the terminal.

    Cells wrap, except in the column of `names`, which lose their start.
    """
    rows = [[*map(printable, row)] for row in rows]
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size((140, 0)).columns - len(indent) - 2 * (len(widths) - 1)
    for limit in range(max(room, _NARROWEST_COLUMN), _NARROWEST_COLUMN - 1, -1):
        if sum(widths := [min(width, limit) for width in widths]) <= room:
            break
    for row in rows:
        cells = [
            [_end_of(cell, width)] if column == names else textwrap.wrap(cell, width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for line in itertools.zip_longest(*cells, fillvalue=""):
            yield (indent + "  ".join(map(str.ljust, line, widths))).rstrip()


def _end_of(name: str, width: int) -> str:
    return name if len(name) <= width else f"...{name[3 - width :]}"
