"""The scheduler, on a model of the cache in which each slot holds the prefix that wrote it."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from onnx2cudnn._generation.pages import PAGE, first_in_window
from onnx2cudnn._generation.scheduler import Batch, Limits, Request, Scheduler

PAGES, RUNNING, CHUNK, STOP = 7, 3, 24, 0


def next_token(prefix):
    return hash(prefix) % 30


def request_for(prompt, count, stop=()):
    return Request([*prompt], len(prompt), len(prompt) + count, stop=stop)


class Traffic(RuleBasedStateMachine):
    """As in the worker, a round runs before the last one's tokens are known, and a fault repeats both."""

    @initialize(
        pads=st.booleans(),
        is_hybrid=st.booleans(),
        rows=st.integers(1, RUNNING),
        window=st.sampled_from([0, 0, 1, 16, 21]),
    )
    def start(self, pads, is_hybrid, rows, window):
        # Where there is a window, its pool is the one that requests wait for.
        pages, window_pages = (3 * PAGES, PAGES - 1) if window else (PAGES, 0)
        self.limits = Limits(pages, RUNNING, rows, CHUNK, pads, not is_hybrid, window, window_pages)
        self.window_keys = {}
        self.scheduler, self.launched, self.newest = Scheduler(self.limits), [], {}
        self.requests, self.cancelled, self.keys, self.states = [], set(), {}, {0: ()}

    @rule(
        text=st.integers(1, 2),
        length=st.integers(1, 60),
        last=st.integers(1, 3),
        count=st.integers(1, 40),
    )
    def arrive(self, text, length, last, count):
        self.requests.append(request_for([text] * (length - 1) + [last], count, [STOP]))
        self.scheduler.waiting.append(self.requests[-1])

    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        if live := [x for x in self.requests if not x.is_over]:
            self.scheduler.end(request := live[which % len(live)])
            self.cancelled.add(request)

    @rule(count=st.integers(1, 12), cancels=st.none() | st.integers(0, 9), fails=st.booleans())
    def run(self, count, cancels, fails):
        for _ in range(count):
            earlier, self.launched = self.launched, [*map(self.launch, self.scheduler.plan())]
            if cancels is not None:
                cancels = self.cancel(cancels)
            if fails:
                fails, earlier, self.launched = False, [*earlier, *self.launched], []
                earlier = (self.launch(batch) for batch, _ in earlier)
            for (rows, length), tokens in earlier:
                for row, token in zip(rows, tokens, strict=True):
                    if not row.request.is_over:
                        self.scheduler.record(row, length, token)

    def launch(self, batch):
        rows, length = [row for row in batch.rows if not row.request.is_over], batch.length
        assert len(rows) <= self.limits.rows and length <= CHUNK
        assert self.limits.pads or len({row.seen for row in rows}) <= 1
        texts = [self.text(row, length) for row in rows]
        tokens = [self.read(row, text) for row, text in zip(rows, texts, strict=True)]
        for row, text in zip(rows, texts, strict=True):
            self.write(row, text)
        return Batch(rows, length), tokens

    def text(self, row, length):
        """Up to its last new token, which may be known only on the device."""
        tokens = tuple(row.request.tokens[: row.seen + length])
        if len(tokens) < row.seen + length:
            tokens += (self.newest[row.read_slot],)
        assert len(tokens) == row.seen + length
        return tokens

    def read(self, row, tokens):
        pages = row.request.pages
        for place in range(row.seen):
            assert self.keys[pages[place // PAGE], place % PAGE] == tokens[: place + 1]
        if window := self.limits.window:
            for place in range(first_in_window(row.seen, window) * PAGE, row.seen):
                page = row.request.window_pages[place // PAGE]
                assert self.window_keys[page, place % PAGE] == tokens[: place + 1]
        assert self.limits.shares or self.states[row.read_slot] == tokens[: row.seen]
        return next_token(tokens)

    def write(self, row, tokens):
        pages = row.request.pages
        for place in range(row.seen, len(tokens)):
            self.keys[pages[place // PAGE], place % PAGE] = tokens[: place + 1]
            if self.limits.window:
                page = row.request.window_pages[place // PAGE]
                assert page
                self.window_keys[page, place % PAGE] = tokens[: place + 1]
        assert row.write_slot not in (0, row.read_slot)
        self.states[row.write_slot], self.newest[row.write_slot] = tokens, next_token(tokens)

    @invariant()
    def no_page_is_lost(self):
        held = {page for request in self.requests for page in request.pages}
        assert len(held) + self.scheduler.pool.free == self.limits.pages and 0 not in held
        held = {page for request in self.requests for page in request.window_pages if page}
        assert len(held) + self.scheduler.window_pool.free == self.limits.window_pages
        assert len(self.scheduler.running) <= RUNNING

    def teardown(self):
        if not hasattr(self, "requests"):
            return
        self.run(sum(request.final_length for request in self.requests) + RUNNING, None, False)
        assert self.scheduler.pool.free == self.limits.pages
        for request in set(self.requests) - self.cancelled:
            expected = request.tokens[: request.prompt_length]
            while len(expected) < request.final_length and expected[-1] != STOP:
                expected.append(next_token(tuple(expected)))
            assert request.is_over and request.tokens == expected


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=250, stateful_step_count=40, deadline=None)


def scheduler_with(*requests, chunk=64, **window):
    scheduler = Scheduler(Limits(10_000, 64, 64, chunk, pads=True, shares=True, **window))
    scheduler.waiting += requests
    return scheduler


def a_round(scheduler):
    """Gives each batch's rows and new tokens."""
    batches = scheduler.plan()
    for rows, length in batches:
        for row in rows:
            scheduler.record(row, length, 1)
    return [(len(rows), length) for rows, length in batches]


def test_a_long_prompt_runs_in_chunks_beside_the_steps_of_others():
    scheduler = scheduler_with(request_for([5], 9), request_for([6], 9), request_for([7] * 150, 2))
    rounds = [a_round(scheduler) for _ in range(5)]
    assert rounds[1:] == [[(2, 1), (1, 63)], [(2, 1), (1, 64)], [(2, 1), (1, 23)], [(3, 1)]]


def test_a_prompt_that_fits_in_one_chunk_is_not_cut():
    scheduler = scheduler_with(request_for([5] * 300, 2), request_for([6] * 300, 2), chunk=512)
    assert [a_round(scheduler) for _ in range(2)] == [[(1, 300)], [(1, 1), (1, 300)]]


def test_requests_that_arrive_together_compute_their_common_start_once():
    requests = [request_for([3] * 40 + [n], 2) for n in range(5)]
    scheduler = scheduler_with(*requests, chunk=2048)
    assert [a_round(scheduler) for _ in range(2)] == [[(1, 41)], [(1, 1), (4, 9)]]
    assert scheduler.reused_tokens == 4 * 2 * PAGE


def test_one_long_past_does_not_pad_many_short_ones():
    short = [request_for([n], 9) for n in range(40)]
    scheduler = scheduler_with(request_for([50] * 9000, 9), *short, chunk=10_000)
    assert [a_round(scheduler) for _ in range(2)][1] == [(3, 1), (38, 1)]


def test_a_prefix_is_reused_only_as_far_as_its_window_is_still_there():
    scheduler = scheduler_with(chunk=16, window=20, window_pages=5)

    def reused_by(prompt):
        before, request = scheduler.reused_tokens, request_for(prompt, 1)
        scheduler.waiting.append(request)
        while not request.is_over:
            a_round(scheduler)
        return scheduler.reused_tokens - before

    assert [reused_by([3] * n) for n in (200, 200, 40)] == [0, 192, 0]
