"""The public way to generate tokens."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Unpack

from onnx2cudnn._api.inputs import check_count
from onnx2cudnn._api.session import Session
from onnx2cudnn._generation.decoder import Decoder
from onnx2cudnn._generation.pages import PAGE
from onnx2cudnn._generation.requests import Choices, checked_request
from onnx2cudnn._generation.runner import Runner
from onnx2cudnn._generation.scheduler import Limits, Scheduler
from onnx2cudnn._generation.sizing import capacity
from onnx2cudnn._generation.warm_up import warm_up
from onnx2cudnn._generation.worker import Caller, Worker
from onnx2cudnn._serving.callbacks import CallerFuture
from onnx2cudnn._util.errors import Error, InputError

# A session's generators share one graph, and so its programs.
_decoders: weakref.WeakKeyDictionary[Session, Decoder] = weakref.WeakKeyDictionary()


class Generator:
    """Generates tokens for many callers, whose requests join and leave a batch at each step.

    A prompt is a sequence of token ids. All four ways to ask take `max_new_tokens`, and:

    - `temperature`: with none, or 0, the likeliest token is chosen.
    - `top_k`, and then `top_p`: they leave out the unlikely tokens.
    - `seed`: it alone decides the request's random numbers.
    - `stop`: tokens that end the request. Such a token is its last.

    Args:
        session: Of a decoder with a KV cache. It stays open, and others may use it meanwhile.
        max_batch: The most requests that run at once.
        cache_bytes: The most that the KV cache and recurrent states take. Requests wait for room.
        chunk_tokens: The most tokens of prompts that run between two steps of the other requests.
    """

    __module__ = "onnx2cudnn"

    def __init__(
        self,
        session: Session,
        max_batch: int = 128,
        cache_bytes: int | None = None,
        chunk_tokens: int = 2048,
    ) -> None:
        if not isinstance(session, Session):
            raise InputError(f"a Generator takes a Session, and this is a {type(session).__name__}")
        max_batch = check_count("max_batch", max_batch, "requests")
        chunk_tokens = check_count("chunk_tokens", chunk_tokens, "tokens")
        if cache_bytes is not None:
            cache_bytes = check_count("cache_bytes", cache_bytes, "bytes")
        session._lock.check_usable()
        decoder = _decoders.get(session) or _decoders.setdefault(session, Decoder(session))
        sizes = max_batch, cache_bytes, chunk_tokens
        pages, window_pages, running = capacity(decoder, session._device, *sizes)

        why_alone = decoder.why_not_batched(running)
        if running > 1 and why_alone:
            message = f"requests take turns, since one may affect another: {why_alone}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        elif running > 1 and (why := decoder.why_not_padded):
            message = f"only requests of one length run together, since {why}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        limits = Limits(
            pages,
            running,
            rows=1 if why_alone else running,
            chunk_tokens=chunk_tokens,
            pads=not decoder.why_not_padded,
            shares=not why_alone and all(pool.is_paged for pool in decoder.pools),
            window=decoder.window,
            window_pages=window_pages,
        )
        self._decoder, self._room, self._process = decoder, pages * PAGE + 1, os.getpid()
        self._limits, self._runner = limits, Runner(session, decoder, limits)
        self._worker = Worker(self._runner, Scheduler(limits))
        self._worker.start()
        self._finish = weakref.finalize(self, _abandon, self._worker, self._process)

    def prepare(self, prompt_tokens: int, max_new_tokens: int, **choices: Unpack[Choices]) -> None:
        """Builds now what requests of up to these lengths, with such choices, would wait for."""
        self._check_process()
        length = check_count("prompt_tokens", prompt_tokens, "tokens")
        self._check_fits(length + check_count("max_new_tokens", max_new_tokens, "tokens"))
        request = checked_request(self._decoder.vocab_size, [0] * length, max_new_tokens, **choices)
        warm_up(self._runner, self._limits, request)

    def submit(
        self, prompt: Sequence[int], max_new_tokens: int, **choices: Unpack[Choices]
    ) -> Future[list[int]]:
        """The future of the new tokens, or of what is wrong. It can be cancelled until it is done.

        Its callbacks run on a thread of the generator's, and may use the generator.
        """
        return self._submit(prompt, max_new_tokens, choices, None)

    def generate(
        self, prompt: Sequence[int], max_new_tokens: int, **choices: Unpack[Choices]
    ) -> list[int]:
        """The new tokens."""
        future = self._submit(prompt, max_new_tokens, choices, None)
        try:
            return future.result()
        finally:
            future.cancel()

    def stream(
        self, prompt: Sequence[int], max_new_tokens: int, **choices: Unpack[Choices]
    ) -> Iterator[int]:
        """Each new token as it is chosen. Leaving the iterator cancels the request."""
        tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        future = self._submit(prompt, max_new_tokens, choices, tokens.put)
        try:
            yield from iter(tokens.get, None)
            future.result()
        finally:
            future.cancel()

    async def stream_async(
        self, prompt: Sequence[int], max_new_tokens: int, **choices: Unpack[Choices]
    ) -> AsyncIterator[int]:
        """As `stream`."""
        tokens: asyncio.Queue[int | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(token: int | None) -> None:
            loop.call_soon_threadsafe(tokens.put_nowait, token)

        future = self._submit(prompt, max_new_tokens, choices, put)
        try:
            while (token := await tokens.get()) is not None:
                yield token
            future.result()
        finally:
            future.cancel()

    def stats(self) -> dict[str, int]:
        """Counts so far: `requests` that have ended, `batches`, new `tokens` and `reused_tokens`.

        And now: the requests still `queued`, those of them `running`, `pages` and `free_pages`.
        """
        return self._worker.stats()

    def close(self) -> None:
        """Finishes the requests that are queued, takes no more, and frees the cache."""
        self._close(cancels=False)

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After Ctrl-C it does not wait for requests."""
        self._close(cancels=error_type is KeyboardInterrupt)

    def _close(self, cancels: bool) -> None:
        self._finish.detach()
        if os.getpid() == self._process:
            self._worker.close(cancels)

    def _submit(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        choices: Choices,
        on_token: Callable[[int | None], object] | None,
    ) -> Future[list[int]]:
        self._check_process()
        future = CallerFuture()
        future.callbacks = self._worker.callbacks
        try:
            request = checked_request(self._decoder.vocab_size, prompt, max_new_tokens, **choices)
            self._check_fits(request.final_length)
        except InputError as error:
            future.set_exception(error)
            if on_token:
                on_token(None)
        else:
            self._worker.submit(Caller(request, future, on_token))
        return future

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise Error("a generator does not survive a fork; open one in each process")

    def _check_fits(self, total: int) -> None:
        positions = self._decoder.positions
        length = f"the prompt and max_new_tokens make {total} tokens"
        if total > positions:
            raise InputError(f"{length}, and the model takes at most {positions}")
        if total > self._room:
            raise InputError(
                f"{length}, and the cache has room for {self._room}; raise cache_bytes"
            )


def _abandon(worker: Worker, process: int) -> None:
    """A generator that is dropped finishes its requests. At exit nobody is left to take them."""
    if os.getpid() == process:
        is_exiting = not threading.main_thread().is_alive()
        worker.close(cancels=is_exiting, timeout=None if is_exiting else 0)
