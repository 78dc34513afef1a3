"""Decides which requests run together, and on which tokens. It is plain data, with no device.

Planning needs no token's value, so a round is planned while the one before it still runs.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2cudnn._generation.pages import PAGE, PagePool, digest, pages_for

# So many tokens of a prompt take about as long as one more launch of the model does.
_TOKENS_OF_A_LAUNCH = 256
_FREE_PADDING = 16384  # positions of the past in a batch, which cost less than another launch


class Sampling(NamedTuple):
    temperature: float = 0  # which is greedy
    top_k: int = 0  # which keeps all
    top_p: float = 1
    seed: int = 0


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then those that have been chosen
    prompt_length: int
    final_length: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: Collection[int] = ()
    is_over: bool = False
    planned: int = 0  # how many tokens the cache holds once all that is planned has run
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    published: int = 0  # pages
    # A recurrent state is read from one slot and written to the other, so a failed run loses none.
    slots: tuple[int, int] = (0, 0)

    def digests_of(self, pages: int) -> list[bytes]:
        for page in range(len(self.digests), pages):
            earlier = self.digests[-1] if page else b""
            self.digests.append(digest(earlier, self.tokens[page * PAGE : (page + 1) * PAGE]))
        return self.digests[:pages]


class Row(NamedTuple):
    """A request's part in a batch."""

    request: Request
    seen: int  # the tokens before its own
    read_slot: int
    write_slot: int


class Batch(NamedTuple):
    """One run of the model, on as many new tokens in each row."""

    rows: Sequence[Row]
    length: int


class Limits(NamedTuple):
    pages: int
    running: int  # requests
    rows: int  # in a batch
    chunk_tokens: int  # of prompts, in one round
    pads: bool  # whether the rows of a batch may have pasts of different lengths
    shares: bool  # whether a prefix's pages may serve other requests


class Scheduler:
    """Requests start in the order of arrival, each with all the pages that it can come to need.

    So none is ever preempted. In a round, each that is decoding takes one step, and prompts
    advance by a bounded chunk.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self.pool = limits, PagePool(limits.pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._slots = [(2 * n + 1, 2 * n + 2) for n in range(limits.running)]
        self.reused_tokens = 0

    def plan(self) -> list[Batch]:
        """The next round."""
        groups: dict[tuple[int, int], list[Row]] = defaultdict(list)

        def advance(request: Request, length: int) -> None:
            seen, (read, write) = request.planned, request.slots
            row = Row(request, seen, read if seen else 0, write)
            groups[length, 0 if self._limits.pads else seen].append(row)
            request.planned, request.slots = seen + length, (write, read)

        prompts = [x for x in self.running if x.planned < x.prompt_length]
        for request in self.running:
            if request.prompt_length <= request.planned < request.final_length - 1:
                advance(request, 1)
        budget = self._limits.chunk_tokens
        for request in itertools.chain(prompts, iter(self._admit, None)):
            known = len(groups)
            advance(request, length := min(request.prompt_length - request.planned, budget))
            budget -= max(length, _TOKENS_OF_A_LAUNCH) if len(groups) > known else length
            if budget <= 0:
                break
        return [Batch(part, n) for (n, _), rows in groups.items() for part in self._parts(rows)]

    def _admit(self) -> Request | None:
        if not (self.waiting and self._slots):
            return None
        request = self.waiting[0]
        # The last token of a prompt is always computed, for its logits.
        shareable = (request.prompt_length - 1) // PAGE if self._limits.shares else 0
        cached = self.pool.cached(digests := request.digests_of(shareable))
        if len(cached) < shareable and self._is_being_filled(digests, len(cached)):
            return None
        if (pages := self.pool.take(cached, pages_for(request.final_length - 1))) is None:
            return None
        request.pages, request.slots = pages, self._slots.pop()
        request.published, request.planned = len(cached), len(cached) * PAGE
        self.reused_tokens += request.planned
        self.running.append(self.waiting.popleft())
        return request

    def _is_being_filled(self, digests: Sequence[bytes], page: int) -> bool:
        """Waiting for another request's page is quicker than computing it twice."""
        filling = (x for x in self.running if x.published <= page < len(x.digests))
        return any(x.digests[page] == digests[page] for x in filling)

    def _parts(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Pasts are padded to the longest, so a few long ones get a batch of their own."""
        part: list[Row] = []
        held = 0
        for row in sorted(rows, key=lambda row: -row.seen):
            padded = (len(part) + 1) * part[0].seen if part else 0
            if len(part) == self._limits.rows or padded > 2 * (held + row.seen) + _FREE_PADDING:
                yield part
                part, held = [], 0
            part.append(row)
            held += row.seen
        yield part

    def record(self, row: Row, length: int, token: int) -> bool:
        """Takes a row's result. True if that is the request's next token, and no mid-prompt one."""
        request, end = row.request, row.seen + length
        while self._limits.shares and (page := request.published) < end // PAGE:
            self.pool.publish(request.pages[page], request.digests_of(page + 1)[page])
            request.published += 1
        if end < request.prompt_length:
            return False
        request.tokens.append(token)
        if token in request.stop or len(request.tokens) == request.final_length:
            self.end(request)
        return True

    def end(self, request: Request) -> None:
        """Frees what it holds. Any rows that are planned for it must be left out."""
        request.is_over = True
        if request.pages:
            self.running.remove(request)
            self.pool.give_back(request.pages)
            self._slots.append(request.slots)
            request.pages = []
        else:
            self.waiting.remove(request)
