"""The two ways in which requests become one batch, and get their own parts of its outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.padding import RequestPadding
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._serving.admission import MOST_BATCH_BYTES, Terms
from onnx2cudnn._serving.buffers import HostBuffers
from onnx2cudnn._serving.rows import Arrays, check_rows

# NumPy's copies give up the GIL, and getting it back from busy callers takes longer than these do.
_QUICKLY_COPIED_BYTES = 1 << 16


class Request(NamedTuple):
    future: Future[dict[str, Array]]
    terms: Terms
    first_row: int
    contents: Sequence[bytes]  # of its inputs, unless the batch has memory for them


def is_copied_in_place(terms: Terms) -> bool:
    """Whether its caller copies a request into the batch's own memory, beside other callers."""
    return not terms.padding and terms.row_bytes * terms.rows > _QUICKLY_COPIED_BYTES


class Batch:
    is_in_place = False

    def __init__(self, kind: Hashable, capacity: int, due: float) -> None:
        self.kind, self.capacity, self.due = kind, capacity, due
        self.requests: list[Request] = []
        self.rows = self.nbytes = 0
        self.writers = 0  # threads that are still copying a request in

    def waste_with(self, terms: Terms) -> int | None:
        """The positions of padding that one more request would add. None if it has no room."""
        return 0 if self.rows + terms.rows <= self.capacity else None

    def add(self, request: Request) -> None:
        self.requests.append(request)
        self.rows += request.terms.rows

    def inputs_of(self, requests: Sequence[Request]) -> Arrays:
        """For some of its requests, which are adjacent."""
        raise NotImplementedError

    def release(self) -> None:
        """Gives its memory back."""


class InPlaceBatch(Batch):
    """Large rows of one shape, in memory that may be page-locked."""

    is_in_place = True

    def __init__(
        self, kind: Hashable, capacity: int, due: float, terms: Terms, buffers: HostBuffers
    ) -> None:
        super().__init__(kind, capacity, due)
        self._buffers, self.nbytes = buffers, capacity * terms.row_bytes
        self.arrays = {
            name: buffers.take(TensorType(dtype, (capacity, *shape[1:])))
            for name, (dtype, shape) in terms.types.items()
        }

    def inputs_of(self, requests: Sequence[Request]) -> Arrays:
        first, end = requests[0].first_row, requests[-1].first_row + requests[-1].terms.rows
        return {name: x[first:end] for name, x in self.arrays.items()}

    def release(self) -> None:
        for array in self.arrays.values():
            self._buffers.give_back(array)


class JoinedBatch(Batch):
    """Small requests, or those of different lengths. They are joined only when they run."""

    _longest = _positions = _widest_row = 0

    def waste_with(self, terms: Terms) -> int | None:
        """Padding has a budget: what is nearly free, or half as much as the true positions."""
        rows, added = self.rows + terms.rows, terms.rows * terms.length
        is_longest, true = terms.length > self._longest, self._positions + added
        padded = rows * (terms.length if is_longest else self._longest)
        nbytes = rows * (terms.row_bytes if is_longest else self._widest_row)
        is_wasteful = padded - true > terms.free_padding and 2 * padded > 3 * true
        if is_wasteful or rows > self.capacity or nbytes > MOST_BATCH_BYTES:
            return None
        return padded - self.rows * self._longest - added

    def add(self, request: Request) -> None:
        terms = request.terms
        self.requests.append(request)
        self.rows += terms.rows
        self.nbytes += terms.rows * terms.row_bytes
        self._positions += terms.rows * terms.length
        if terms.length >= self._longest:
            self._longest, self._widest_row = terms.length, terms.row_bytes

    def inputs_of(self, requests: Sequence[Request]) -> Arrays:
        longest = max([request.terms for request in requests], key=lambda terms: terms.length)
        rows, inputs = sum([request.terms.rows for request in requests]), {}
        for place, (name, (dtype, shape)) in enumerate(longest.types.items()):
            parts = [x.contents[place] for x in requests]
            if longest.padding and longest.padding.inputs[name]:
                parts = _padded(parts, requests, name, longest.padding, longest.length)
            inputs[name] = np.ndarray((rows, *shape[1:]), dtype, bytearray().join(parts))
        return inputs


def _padded(
    contents: Sequence[bytes],
    requests: Sequence[Request],
    name: str,
    padding: RequestPadding,
    length: int,
) -> list[bytes]:
    axes, is_zeroed, parts = padding.inputs[name], name in padding.zeroed, list[bytes]()
    for content, (_, terms, _, _) in zip(contents, requests, strict=True):
        extra = length - terms.length
        if axes == (1,) and terms.rows == 1:  # its last position is its last bytes
            size = len(content) // terms.length
            parts += content, bytes(size * extra) if is_zeroed else content[-size:] * extra
        else:
            dtype, shape = terms.types[name]
            x = np.ndarray(shape, dtype, content)
            widths = [(0, extra * (axis in axes)) for axis in range(x.ndim)]
            parts.append((np.pad(x, widths) if is_zeroed else np.pad(x, widths, "edge")).tobytes())
    return parts


def answers_to(requests: Sequence[Request], outputs: Arrays) -> list[dict[str, Array]]:
    """Each request's own rows and positions, which keep no other's memory alive."""
    if len(requests) == 1:
        return [dict(outputs)]
    check_rows(outputs, sum([request.terms.rows for request in requests]))
    answers: list[dict[str, Array]] = [{} for _ in requests]
    for name, y in outputs.items():
        for answer, part in zip(answers, _parts(y, name, requests), strict=True):
            is_small = part.nbytes <= _QUICKLY_COPIED_BYTES
            answer[name] = (
                np.ndarray(part.shape, part.dtype, bytearray(part.tobytes()))
                if is_small
                else part.copy()
            )
    return answers


def _parts(y: Array, name: str, requests: Sequence[Request]) -> Iterator[Array]:
    padding, start = requests[0].terms.padding, 0
    axes = padding.outputs[name] if padding else ()
    for _, terms, _, _ in requests:
        part = y[start : (start := start + terms.rows)]
        for axis in axes:
            part = part[(slice(None),) * axis + (slice(terms.length),)]
        yield part
