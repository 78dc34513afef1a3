"""Decides which requests run together, and on which tokens. It is plain data, with no device.

Planning needs no token's value, so a round is planned and launched while the one before it runs.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2cudnn._generation.pages import (
    PAGE,
    PagePool,
    digest,
    first_in_window,
    most_in_window,
    pages_for,
)

# So many tokens of a prompt take about as long as one more launch of the model does.
_TOKENS_OF_A_LAUNCH = 256
_FREE_PADDING = 16384  # positions of the past in a batch, which cost less than another launch
ROUNDS_AHEAD = 2  # the one that runs, and the next
# What a request carries goes from one slot to the next, so that rounds which fail can be repeated.
SLOTS = ROUNDS_AHEAD + 1


def slots_for(requests: int) -> int:
    """The first holds zeros, and the last takes what a warm-up writes."""
    return SLOTS * requests + 2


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
    recorded: int = 0  # and how many it is known to hold
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # 0 for those that the window has left
    digests: list[bytes] = field(default_factory=list)
    published: int = 0  # pages
    slots: tuple[int, ...] = ()  # of its newest token and its recurrent states, the current first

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
    window: int = 0  # tokens, of the layers that keep no more. They have a pool of their own
    window_pages: int = 0


class Scheduler:
    """Requests start in the order of arrival, each sure of all the pages that it can come to need.

    So none is ever preempted. In a round, each that is decoding takes one step, and prompts
    advance by a bounded chunk. A window's pages come and go as it slides, within a quota.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.pool = limits, PagePool(limits.pages)
        self.window_pool = PagePool(limits.window_pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._slots = [(*range(n, n + SLOTS),) for n in range(1, SLOTS * limits.running, SLOTS)]
        self.reused_tokens = 0

    def plan(self) -> list[Batch]:
        """The next round."""
        groups: dict[tuple[int, int], list[Row]] = defaultdict(list)

        def advance(request: Request, length: int) -> None:
            seen, (read, write, *others) = request.planned, request.slots
            row = Row(request, seen, read if seen else 0, write)
            groups[length, 0 if self.limits.pads else seen].append(row)
            request.planned, request.slots = seen + length, (write, *others, read)
            if self.limits.window:
                self._widen(request, [], pages_for(request.planned) - len(request.window_pages))

        prompts = [x for x in self.running if x.planned < x.prompt_length]
        for request in self.running:
            if request.prompt_length <= request.planned < request.final_length - 1:
                advance(request, 1)
        budget = self.limits.chunk_tokens
        for request in itertools.chain(prompts, iter(self._admit, None)):
            known, length = len(groups), request.prompt_length - request.planned
            if budget < length <= self.limits.chunk_tokens:
                break  # a second chunk would have to gather the first, and the next round takes all
            advance(request, length := min(length, budget))
            budget -= max(length, _TOKENS_OF_A_LAUNCH) if len(groups) > known else length
            if budget <= 0:
                break
        return [Batch(part, n) for (n, _), rows in groups.items() for part in self._parts(rows)]

    def _admit(self) -> Request | None:
        if not (self.waiting and self._slots):
            return None
        request = self.waiting[0]
        # The last token of a prompt is always computed, for its logits.
        shareable = (request.prompt_length - 1) // PAGE if self.limits.shares else 0
        cached = self.pool.cached(digests := request.digests_of(shareable))
        if len(cached) < shareable and self._is_being_filled(digests, len(cached)):
            return None
        in_window: list[int] = []
        if self.limits.window:
            if sum(map(self._quota, (*self.running, request))) > self.window_pool.count:
                return None
            count, in_window = self._cached_window(digests[: len(cached)])
            del cached[count:]
        if (pages := self.pool.take(cached, pages_for(request.final_length - 1))) is None:
            return None
        request.pages, request.slots, request.published = pages, self._slots.pop(), len(cached)
        request.planned = request.recorded = len(cached) * PAGE
        if in_window:
            request.window_pages = [0] * (len(cached) - len(in_window))
            self._widen(request, in_window, len(in_window))
        self.reused_tokens += request.planned
        self.running.append(self.waiting.popleft())
        return request

    def _quota(self, request: Request) -> int:
        """The most pages of the window's pool that it can hold at once, from now on."""
        prompt = max(request.prompt_length - request.recorded, 0)
        ahead = min(prompt + ROUNDS_AHEAD, ROUNDS_AHEAD * self.limits.chunk_tokens)
        return min(most_in_window(self.limits.window, ahead), pages_for(request.final_length - 1))

    def _cached_window(self, digests: Sequence[bytes]) -> tuple[int, list[int]]:
        """How many pages the longest prefix has whose last window is there, and that window's."""
        for count in range(len(digests), 0, -1):
            needed = digests[first_in_window(count * PAGE, self.limits.window) : count]
            if len(pages := self.window_pool.cached(needed)) == len(needed):
                return count, pages
        return 0, []

    def _widen(self, request: Request, cached: Sequence[int], count: int) -> None:
        pages = self.window_pool.take(cached, count)
        assert pages is not None, "the quotas leave room"
        request.window_pages += pages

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
            if len(part) == self.limits.rows or padded > 2 * (held + row.seen) + _FREE_PADDING:
                yield part
                part, held = [], 0
            part.append(row)
            held += row.seen
        yield part

    def record(self, row: Row, length: int, token: int) -> bool:
        """Takes a row's result. True if that is the request's next token, and no mid-prompt one."""
        request, end, window = row.request, row.seen + length, self.limits.window
        while self.limits.shares and (page := request.published) < end // PAGE:
            self.pool.publish(request.pages[page], name := request.digests_of(page + 1)[page])
            if window:
                self.window_pool.publish(request.window_pages[page], name)
            request.published += 1
        for page in range(*(first_in_window(n, window) for n in (row.seen, end))) if window else ():
            self.window_pool.give_back([request.window_pages[page]])
            request.window_pages[page] = 0
        request.recorded = end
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
            self.window_pool.give_back([page for page in request.window_pages if page])
            self._slots.append(request.slots)
            request.pages, request.window_pages = [], []
        else:
            self.waiting.remove(request)
