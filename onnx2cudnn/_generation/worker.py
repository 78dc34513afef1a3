"""The thread that takes a generator's requests, runs their batches and answers them."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnx2cudnn._generation.runner import Runner
from onnx2cudnn._generation.sampling import NOT_A_NUMBER
from onnx2cudnn._generation.scheduler import Batch, Request, Row, Scheduler
from onnx2cudnn._serving.callbacks import Callbacks, CallerFuture
from onnx2cudnn._util.errors import Error

_MOST_PENDING_CALLBACKS = 1024
# Waking a stream's reader holds the GIL for about half of this. Many streams are woken less often
# than each step, and take several tokens at once, or the device would wait for them.
_WAKING_SECONDS = 7e-5
_NOT_FINITE = "the model's logits are not finite; if they overflow, try precision 'bf16'"


@dataclass(eq=False)
class Caller:
    """`on_token` gets each new token, and None once the future is done."""

    request: Request
    future: CallerFuture
    on_token: Callable[[int | None], object] | None = None
    told: int = 0  # tokens

    def tell(self, is_done: bool = False) -> None:
        if not self.on_token:
            return
        untold = self.request.tokens[self.request.prompt_length + self.told :]
        self.told += len(untold)
        try:
            for token in [*untold, None] if is_done else untold:
                self.on_token(token)
        except RuntimeError:  # its event loop has closed
            self.future.cancel()


# A caller comes when it submits, and again if it cancels.
_Message: TypeAlias = Caller | Literal["finish", "cancel all"]


class Worker(threading.Thread):
    """It alone touches the scheduler. Other threads reach it through the inbox."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        super().__init__(name="onnx2cudnn generator", daemon=True)
        self._runner, self._scheduler = runner, scheduler
        self.callbacks = Callbacks(_MOST_PENDING_CALLBACKS)
        self.callbacks.start()
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._callers: dict[Request, Caller] = {}
        self._unrecorded: deque[Batch] = deque()
        self._untold: set[Caller] = set()
        self._last_told = 0.0
        self._posting, self._is_open, self._is_finishing = threading.RLock(), True, False
        self._submitted = self._answered = self._batches = self._tokens = 0

    def submit(self, caller: Caller) -> None:
        with self._posting:
            if not self._is_open:
                raise Error("the generator is closed; open a new one")
            self._submitted += 1
            self._inbox.put(caller)
        caller.future.on_cancel(lambda: self._inbox.put(caller))

    def close(self, cancels: bool, timeout: float | None = None) -> None:
        with self._posting:
            self._is_open = False
            self._inbox.put("cancel all" if cancels else "finish")
        current = threading.current_thread()
        for thread in () if current is self else (self, self.callbacks):
            if thread is not current:
                thread.join(timeout)

    def stats(self) -> dict[str, int]:
        scheduler, answered = self._scheduler, self._answered
        return {
            "requests": answered,
            "batches": self._batches,
            "queued": self._submitted - answered,
            "running": len(scheduler.running),
            "tokens": self._tokens,
            "reused_tokens": scheduler.reused_tokens,
            "pages": scheduler.pool.count + scheduler.window_pool.count,
            "free_pages": scheduler.pool.free + scheduler.window_pool.free,
        }

    def run(self) -> None:
        try:
            while self._callers or not self._is_finishing:
                self._plan(waits=not self._callers)
                try:
                    self._runner.in_turn(self._overlap)
                except Exception:  # a fault does not say which batch met it
                    while self._unrecorded:
                        self._run_alone(*self._unrecorded.popleft())
                self._tell()
        except BaseException as error:
            self.close(cancels=False)
            self._read_inbox(waits=False)
            for caller in [*self._callers.values()]:
                self._answer(caller, error)
            raise
        finally:
            self.callbacks.close()
            self._runner.close()

    def _read_inbox(self, waits: bool) -> None:
        with suppress(queue.Empty):
            while True:
                message, waits = self._inbox.get(waits), False
                if not isinstance(message, Caller):
                    self._is_finishing = True
                    for caller in self._callers.values() if message == "cancel all" else ():
                        caller.future.cancel()
                elif message.request in self._callers:
                    self._end(message.request)
                elif not message.request.is_over:
                    self._callers[message.request] = message
                    self._scheduler.waiting.append(message.request)

    def _plan(self, waits: bool = False) -> None:
        self._read_inbox(waits)
        self._unrecorded += self._scheduler.plan()

    def _overlap(self) -> None:
        """Keeps a round queued behind the one that runs, until another thread wants the session."""
        results: deque[Callable[[], list[int]]] = deque()
        while self._unrecorded:
            earlier = len(results)
            try:
                results += map(self._runner.launch, [*self._unrecorded][earlier:])
            finally:
                for _ in range(earlier):
                    if time.perf_counter() - self._last_told > len(self._untold) * _WAKING_SECONDS:
                        self._tell()
                    tokens = results.popleft()()
                    self._record(self._unrecorded.popleft(), tokens)
            if not self._runner.is_wanted:
                self._plan()

    def _tell(self) -> None:
        """Streams are woken while the device has work, since each then wants a turn at the GIL."""
        self._last_told = time.perf_counter()
        while self._untold:
            self._untold.pop().tell()

    def _run_alone(self, rows: Sequence[Row], length: int) -> None:
        """A batch that fails is halved, until the requests at fault stand alone."""
        if not (rows := [row for row in rows if not row.request.is_over]):
            return None
        try:
            tokens = self._runner.run(batch := Batch(rows, length))
        except Exception as error:
            if len(rows) == 1:
                return self._end(rows[0].request, error)
        else:
            return self._record(batch, tokens)
        self._run_alone(rows[: len(rows) // 2], length)
        self._run_alone(rows[len(rows) // 2 :], length)

    def _record(self, batch: Batch, tokens: Sequence[int]) -> None:
        self._batches += 1
        for row, token in zip(batch.rows, tokens, strict=True):
            if (request := row.request).is_over:
                continue
            if token == NOT_A_NUMBER:
                self._end(request, Error(_NOT_FINITE))
            elif self._scheduler.record(row, batch.length, token):
                self._tokens += 1
                caller = self._callers[request]
                if request.is_over:
                    self._answer(caller)
                elif caller.told:
                    self._untold.add(caller)
                else:
                    caller.tell()

    def _end(self, request: Request, error: Exception | None = None) -> None:
        if not request.is_over:
            self._scheduler.end(request)
            self._answer(self._callers[request], error)

    def _answer(self, caller: Caller, error: BaseException | None = None) -> None:
        request, future = caller.request, caller.future
        del self._callers[request]
        self._answered += 1  # first, so that whoever has an answer finds it in the counts
        if future.set_running_or_notify_cancel():
            if error:
                future.set_exception(error)
            else:
                future.set_result(request.tokens[request.prompt_length :])
        self._untold.discard(caller)
        caller.tell(is_done=True)
