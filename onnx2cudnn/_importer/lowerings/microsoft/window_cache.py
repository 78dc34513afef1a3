"""A KV cache that keeps only a window of the latest tokens, from its first row on."""

from __future__ import annotations

from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather_elements
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require, with_axis


def check_fits(past: Value, new: Value) -> None:
    fits = past.rank == 4 and all_equal(*(with_axis(x.shape, 2, 0) for x in (past, new)))
    require(fits, f"a cache of {past.type} cannot take {new.type}")


class WindowCache:
    """One step's view of a cache of `held` rows, for `count` new ones and `total` tokens at most.

    `start` and `lengths` are each sample's tokens before and after the step. Attention reads the
    past's rows and then the new ones, and `positions` has the token that each of those is. A cache
    that is shorter than the window grows until it is full, so a caller can start it empty.
    """

    def __init__(
        self,
        b: Tracer,
        window: int,
        held: int,
        count: int,
        total: int,
        start: Value,
        lengths: Value,
    ) -> None:
        self._b, self._window, self._capacity = b, window, max(window, held)
        before = from_start(b, self._resident(start), held + 1)
        past, first = b.positions((1, 1, 1, held), 3), b.sub(start, before)
        # A row that holds no token counts as one past the end, which no query sees.
        pieces = [
            b.where(b.apply("less", past, before), b.add(first, past), lengths),
            b.add(start, b.positions((1, 1, 1, count), 3)),
        ]
        self.positions = b.concat(
            [b.expand(x, (lengths.shape[0], *x.shape[1:])) for x in pieces], 3
        )
        self._is_token = b.apply("less", b.move_axis(self.positions, 3, 2), lengths)

        rows, after = (
            b.positions((1, 1, max(held, min(total, window)), 1), 2),
            self._resident(lengths),
        )
        kept, self._is_kept = b.add(b.sub(lengths, after), rows), b.apply("less", rows, after)
        is_old = b.apply("less", kept, start)
        sources = b.where(is_old, b.sub(kept, first), b.add(b.sub(kept, start), held))
        self._sources = b.where(self._is_kept, sources, 0)

    def _resident(self, tokens: Value) -> Value:
        """How many are kept. Rows beyond the window fill up, and are then all dropped at once."""
        b, period = self._b, self._capacity - self._window + 1
        beyond = b.apply("max", b.sub(tokens, self._window), 0)
        return b.add(b.apply("min", tokens, self._window), b.apply("mod", beyond, period))

    def joined(self, past: Value | None, new: Value) -> Value:
        """What attention reads, with zeros for whatever the unused rows held."""
        if past and past.size:
            check_fits(past, new)
            new = self._b.concat([past, new], 2)
        return self._b.where(self._is_token, new, 0)

    def present(self, joined: Value) -> Value:
        b = self._b
        sources = b.expand(self._sources, with_axis(joined.shape, 2, self._sources.shape[2]))
        return b.where(self._is_kept, gather_elements(b, joined, sources, axis=2), 0)
