"""What a user should look at first: where the time goes, and what to do about it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from onnx2cudnn._report.phrases import (
    Record,
    counted,
    format_bytes,
    format_flops,
    format_seconds,
    ops_of,
    shapes_of,
)
from onnx2cudnn._report.subject import Subject

Group: TypeAlias = Sequence[Record]

_SLOWEST_SHOWN = 5
# Roughly what a GPU multiplies in the time that it moves a byte, to rank what was not timed.
_FLOPS_PER_BYTE = 200
# With less work than this a partition takes about as long as its launch.
_FILLING_BYTES = 4e6
_NEAR_FLOOR = 1.3


def findings(partitions: Sequence[Record], subject: Subject) -> list[dict[str, Any]]:
    """Those that have anything to say, each with its costliest items first."""
    launched = [p for p in partitions if p["backend"] != "host"]
    scale = _Scale(launched)
    found = (
        _time(launched, scale, subject),
        _attention(launched, scale),
        _memory(launched, scale),
        _precision(launched, scale),
        _copies(launched, scale),
        _host([p for p in partitions if p["backend"] == "host"]),
    )
    return [finding for finding in found if finding["items"]]


class _Scale:
    """Weighs partitions by their times or, without those, by their work."""

    def __init__(self, partitions: Group) -> None:
        self.is_timed = any("seconds" in p for p in partitions)
        self._whole = self.weight(partitions)

    def weight(self, group: Iterable[Record]) -> float:
        return _total(group, "seconds") if self.is_timed else sum(map(_work, group))

    def share(self, group: Iterable[Record]) -> float:
        return self.weight(group) / self._whole if self._whole else 0

    def cost(self, group: Group) -> str:
        if self.is_timed:
            return f"{format_seconds(_total(group, 'seconds'))}, {self.share(group):.0%}"
        flops, moved = _total(group, "flops"), format_bytes(_total(group, "bytes"))
        return f"{format_flops(flops)}, {moved}" if flops else moved

    def items(self, partitions: Group, field: str) -> list[dict[str, Any]]:
        """One for each text that `field` has."""
        groups = self.ranked(_grouped(partitions, lambda p: p[field]))
        return [_item(group, self.cost(group), group[0][field]) for group in groups]

    def ranked(self, groups: Iterable[Group]) -> list[Group]:
        return sorted(groups, key=self.weight, reverse=True)


def _work(partition: Record) -> float:
    """In bytes that take as long to move."""
    return float(max(partition["bytes"], partition["flops"] / _FLOPS_PER_BYTE))


def _total(group: Iterable[Record], field: str) -> float:
    return float(sum(p.get(field, 0) for p in group))


def _grouped(partitions: Group, key: Callable[[Record], Hashable]) -> list[Group]:
    groups: dict[Hashable, list[Record]] = {}
    for partition in partitions:
        groups.setdefault(key(partition), []).append(partition)
    return list(groups.values())


def _item(group: Group, cost: str, text: str) -> dict[str, Any]:
    ids = [p["id"] for p in group]
    return {"partitions": ids, "node": group[0]["node"], "cost": cost, "text": text}


def _finding(
    topic: str, title: str, items: Sequence[Record], advice: Iterable[str] = ()
) -> dict[str, Any]:
    return {"topic": topic, "title": title, "items": items, "advice": list(advice)}


def _against_floor(group: Group) -> str:
    floor = _total(group, "floor_seconds")
    return f"{_total(group, 'seconds') / floor:.1f}x floor" if floor else "no floor"


def _time(partitions: Group, scale: _Scale, subject: Subject) -> dict[str, Any]:
    def described(partition: Record) -> str:
        return f"{ops_of(partition)}: {shapes_of(partition)}"

    items = []
    for group in scale.ranked(_grouped(partitions, described))[:_SLOWEST_SHOWN]:
        cost = (
            f"{scale.cost(group)}, {_against_floor(group)}" if scale.is_timed else scale.cost(group)
        )
        items.append(_item(group, cost, described(group[0])))
    if scale.is_timed:
        total, floor = (format_seconds(_total(partitions, x)) for x in ("seconds", "floor_seconds"))
        title = f"Where the time goes: {total}, for a floor of {floor}"
    else:
        title = f"Where the work is: {scale.cost(partitions)} read and written"
    return _finding("time", title, items, _advice_on_time(partitions, scale, subject))


def _advice_on_time(partitions: Group, scale: _Scale, subject: Subject) -> Iterator[str]:
    options = subject.options
    if subject.is_decoder and not subject.is_step:
        yield "This is a plain run. `session.state` grows caches in place, and launches less."
    small = [p for p in partitions if _work(p) < _FILLING_BYTES]
    # Where nothing was timed, a small partition counts as one that just fills the GPU.
    other_work = sum(map(_work, partitions)) - sum(map(_work, small))
    is_idle = (
        scale.share(small) > 0.5 if scale.is_timed else len(small) * _FILLING_BYTES > other_work
    )
    if is_idle:
        yield (
            f"Too little work to fill the GPU, in {len(small):,} of "
            f"{counted(len(partitions), 'partition')}: a larger batch would cost little more."
        )
    wide = [p for p in partitions if p["flops"] and "float32" in p["input_dtypes"]]
    if options.precision in ("fp32", "tf32") and other_work and scale.share(wide) > 0.25:
        yield "Products in 16 bits are quicker: try precision 'fp16', and check it with `verify`."
    if not scale.is_timed:
        yield "This ranking is an estimate. On a GPU, `--profile` times each against its floor."
    elif _total(partitions, "seconds") < _NEAR_FLOOR * _total(partitions, "floor_seconds"):
        yield "It runs near its floor: only less work or fewer bits would make it much quicker."
    elif options.prefer == "cudnn":
        yield "With prefer 'fastest', generated kernels and cuBLASLt compete with cuDNN."
    elif options.tune != "full" and not is_idle:
        yield "With tune 'full', more candidates are timed for each partition."


def _attention(partitions: Group, scale: _Scale) -> dict[str, Any]:
    unfused = [p for p in partitions if "why_not_attention" in p]
    fused = sum(p["kind"] == "attention" for p in partitions)
    title = f"Attention that did not fuse: {len(unfused)} of {len(unfused) + fused}"
    advice = (
        "Each takes three or more launches in place of one, and its scores pass through memory."
    )
    return _finding("attention", title, scale.items(unfused, "why_not_attention"), [advice])


def _memory(partitions: Group, scale: _Scale) -> dict[str, Any]:
    large = [p for p in partitions if "why_large" in p]
    title = f"Tensors that are out of proportion: {len(large)}"
    return _finding("memory", title, scale.items(large, "why_large"))


def _precision(partitions: Group, scale: _Scale) -> dict[str, Any]:
    wider = [p for p in partitions if "why_wider" in p]
    title = f"Products with more bits than asked for: {len(wider)}"
    return _finding("precision", title, scale.items(wider, "why_wider"))


def _copies(partitions: Group, scale: _Scale) -> dict[str, Any]:
    copies = [p for p in partitions if "why_copied" in p]
    title = (
        f"Copies: {len(copies):,}, {'taking' if scale.is_timed else 'moving'} {scale.cost(copies)}"
    )
    advice = []
    if any("why_not_attention" in p for p in partitions):
        advice.append("Those that arrange heads for attention go away once it fuses.")
    return _finding("copies", title, scale.items(copies, "why_copied"), advice)


def _host(steps: Group) -> dict[str, Any]:
    waiting = [p for p in steps if p["waits"]]
    title = f"Host round trips: {len(waiting)}"
    if others := len(steps) - len(waiting):
        title += f", and {counted(others, 'step')} on the host with no wait"
    groups = _grouped(steps, lambda p: (p["ops"][0], p["waits"], p["reason"].partition("; ")[2]))
    items = [
        _item(group, "waits" if group[0]["waits"] else "no wait", group[0]["reason"])
        for group in groups
    ]
    advice = (
        "At a round trip the host waits for the GPU, which then idles. "
        "Where the model allows, export such numbers as constants or derive them from shapes."
    )
    return _finding("host", title, items, [advice] if waiting else [])
