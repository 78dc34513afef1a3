"""The arrays that tell the wrapped graph about a batch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx2cudnn._generation import paging
from onnx2cudnn._generation.pages import PAGE, first_in_window, pages_for
from onnx2cudnn._generation.sampling import Sampler, sampler
from onnx2cudnn._generation.scheduler import Batch
from onnx2cudnn._ir.dims import coarse_rung_of
from onnx2cudnn._ir.segment import Symbolic
from onnx2cudnn._ir.types import INT32, INT64, UINT8, Array
from onnx2cudnn._runtime.decode.state import zeros

_ON_THE_DEVICE = [-1]


def feeds(batch: Batch, window: int) -> tuple[Sampler, dict[str, Array]]:
    (requests, seen, read, write), length = zip(*batch.rows, strict=True), batch.length
    rows, longest = [*zip(requests, seen, strict=True)], max(seen)
    tokens = [request.tokens[start : start + length] or _ON_THE_DEVICE for request, start in rows]
    inputs: dict[str, Array] = {
        paging.TOKENS: np.array(tokens, INT64),
        paging.SEEN: np.array(seen, INT64),
        paging.LONGEST: zeros(UINT8, (longest,)),
        paging.READ_SLOTS: np.array(read, INT32),
        paging.WRITE_SLOTS: paging.starts_of(np.array(write)),
    }
    # All the pasts of one bucket get a table of one width, so that it has no buckets of its own.
    width = coarse_rung_of(longest)[1] // PAGE
    end = max(width, pages_for(longest + length))
    tables = {paging.TABLE: np.zeros((len(rows), end), INT32)}
    for row, request in zip(tables[paging.TABLE], requests, strict=True):
        row[: len(request.pages)] = request.pages[:end]
    if window:
        table = tables[paging.WINDOW_TABLE] = np.zeros((len(rows), end), INT32)
        for row, (request, start) in zip(table, rows, strict=True):
            # By the time that this runs, an earlier page may be another request's.
            first = first_in_window(start, window)
            row[first : len(request.window_pages)] = request.window_pages[first:end]
    pages, within = np.divmod(inputs[paging.SEEN][:, None] + np.arange(length), PAGE)
    for name, table in tables.items():
        # A warm-up has no pages. It writes to page 0, of which padding reads only slot 0.
        slots = np.maximum(table[np.arange(len(rows))[:, None], pages] * PAGE + within, 1)
        inputs |= {name: table[:, :width], paging.NEW_SLOTS[name]: paging.starts_of(slots)}
    chooser, settings = sampler([x.sampling for x in requests], [start + length for start in seen])
    return chooser, inputs | settings


def varying(inputs: Mapping[str, Array]) -> Symbolic:
    """The sizes of `feeds` that change from one batch to the next."""
    second_axes = dict.fromkeys((paging.TOKENS, *paging.NEW_SLOTS.values()), "new")
    second_axes |= dict.fromkeys(paging.NEW_SLOTS, "pages")
    return (
        *((name, 0, "past" if name == paging.LONGEST else "batch") for name in inputs),
        *((name, 1, label) for name, label in second_axes.items() if name in inputs),
    )
