"""The report as a table, with repeated partitions on one row."""

from __future__ import annotations

import itertools
import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx2cudnn._printable import printable

_TIMING = re.compile(r"timed at [\d.]+ us, against [\d.]+ us as one cuDNN plan")


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def as_text(report: Mapping[str, Any]) -> str:
    partitions = report["partitions"]
    backends = Counter(entry["backend"] for entry in partitions)
    split = ", ".join(f"{count} {backend}" for backend, count in backends.most_common())
    lines = [
        f"{len(partitions)} partitions in {report['precision']}{f': {split}' if split else ''}"
    ]
    if report["predicted"]:
        lines.append("Predicted from rules: no GPU was asked.")
    if buckets := report["buckets"]:
        ranges = ", ".join("{size} {least}..{most}".format(**bucket) for bucket in buckets)
        lines.append(printable(f"These programs serve the bucket {ranges}."))
    pinned = "{size} is pinned by {node}: {reason}."
    lines += [printable(pinned.format(**pin)) for pin in report["pinned"]]
    memory = {
        name.removesuffix("_bytes"): format_bytes(size) for name, size in report["memory"].items()
    }
    footer = "weights {weights}; arena {arena} ({unshared} unshared); largest workspace {workspace}"
    return "\n".join([*lines, "", *_table(partitions), "", footer.format(**memory)])


def _types(entry: Mapping[str, Any]) -> str:
    """As in `u8,i8>f16`."""
    if "dtype" not in entry:
        return "-"
    text = f"{','.join(dict.fromkeys(entry['input_dtypes']))}>{entry['dtype']}"
    return re.sub(r"float8_|(?<=f)loat|(?<=u)int|(?<=i)nt", "", text)


def _table(partitions: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    groups: dict[tuple[str, str, str, str], list[Mapping[str, Any]]] = {}
    for entry in partitions:
        reason = _TIMING.sub("timed as quicker than one cuDNN plan", printable(entry["reason"]))
        key = entry["backend"], _chain(entry["ops"]), _types(entry), reason
        groups.setdefault(key, []).append(entry)
    rows = [["count", "total us", "backend", "ops", "types", "first at", "why"]]
    for (backend, chain, types, reason), entries in groups.items():
        first = printable(next(iter(entries[0]["nodes"]), "-"))
        first = first if len(first) <= 28 else f"...{first[-25:]}"
        time = f"{sum(entry.get('seconds', 0) for entry in entries) * 1e6:.1f}"
        rows.append([str(len(entries)), time, backend, chain, types, first, reason])
    if not any("seconds" in entry for entry in partitions):
        rows = [[count, *rest] for count, _, *rest in rows]
    widths = [min(32, max(map(len, column))) for column in zip(*rows, strict=True)][:-1]
    taken = sum(widths) + 2 * len(widths)
    widths.append(max(36, shutil.get_terminal_size((140, 0)).columns - taken))
    for row in rows:
        cells = [textwrap.wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
        for line in itertools.zip_longest(*cells, fillvalue=""):
            yield "  ".join(map(str.ljust, line, widths)).rstrip()


def _chain(names: Sequence[str]) -> str:
    return (
        " + ".join(names) if len(names) <= 8 else f"{' + '.join(names[:6])} + {len(names) - 6} more"
    )
