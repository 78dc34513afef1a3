"""Explains a decoder's failed run, where its inputs disagree with its KV caches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._util.errors import Error, IndexFault, InputError


def blame_inputs(error: Error, spec: StateSpec, given: Mapping[str, Any]) -> None:
    """Raises an `InputError` that adds any such mismatch to `error`, or else returns.

    Some models take such inputs, so this is no test for a run that has not failed.
    """
    if mismatch := next(_mismatches(spec, given, isinstance(error, InputError)), None):
        raise InputError(f"{error}\n  {mismatch}") from None
    if isinstance(error, IndexFault) and (cause := next(_excesses(error, spec, given), None)):
        raise InputError(f"{cause}\n  {error}") from None


def _excesses(fault: IndexFault, spec: StateSpec, given: Mapping[str, Any]) -> Iterator[str]:
    """An index that lies among the tokens' positions, and past its table, is taken for one."""
    for name, axis in spec.lengths.total:
        shape = getattr(given.get(name), "shape", ())
        if axis < len(shape) and fault.size <= fault.index < shape[axis]:
            covered = f"input {name!r} covers {shape[axis]} tokens"
            yield f"{covered}, and the model takes at most {fault.size}"


def _mismatches(spec: StateSpec, given: Mapping[str, Any], shapes_fit: bool) -> Iterator[str]:
    def size(name: str, axis: int) -> int | None:
        shape = getattr(given.get(name), "shape", ())
        return shape[axis] if axis < len(shape) else None

    pasts, new, totals = spec.lengths
    if pasts and new and (count := size(*new)) is not None:
        past = size(*pasts[0]) or 0
        for name, axis in totals:
            # Where the graph takes a shorter mask, that drops the last tokens.
            total = size(name, axis)
            if total and (total > past + count or (total < past + count and not shapes_fit)):
                yield f"{name!r} covers {total} tokens, and {past} are cached and {count} new"
    for name, axes in () if shapes_fit else spec.axes.items():
        if axes.presumed and name not in given:
            yield axes.cannot_tell
        for axis, place in axes.shared.items():
            cached, fed = size(name, axis), size(*place)
            if cached and fed and cached != fed:
                yield f"axis {place[1]} of {place[0]!r} is {fed}, and {name!r} is for {cached}"
