"""Reads requests' bodies, within limits on each one's size and time, and on all of them."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request

from onnx2cudnn._http.protocol import Refusal
from onnx2cudnn._util.errors import InputError

_LARGEST_AT_ONCE = 16  # so many of the largest bodies may be in memory
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class Bodies:
    """A slow client holds only the memory that it has filled, and no place in any queue."""

    def __init__(self, most_bytes: int, most_seconds: float) -> None:
        self.most_bytes, self._most_seconds = most_bytes, most_seconds
        self._held = 0

    @asynccontextmanager
    async def of(self, request: Request) -> AsyncIterator[bytes]:
        """The unpacked body, which counts against the limit until the block ends."""
        chunks: list[bytes] = []
        try:
            await self._read(request, chunks)
            yield b"".join(chunks)
        finally:
            self._held -= sum(map(len, chunks))

    async def _read(self, request: Request, chunks: list[bytes]) -> None:
        coding = request.headers.get("content-encoding", "identity").lower()
        if coding not in ("identity", "gzip", "deflate"):
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "compress with gzip or deflate")
        unpacker, size = None if coding == "identity" else zlib.decompressobj(_ZLIB_OR_GZIP), 0
        try:
            async with asyncio.timeout(self._most_seconds):
                async for sent in request.stream():
                    room = self.most_bytes - size + 1
                    chunks.append(chunk := unpacker.decompress(sent, room) if unpacker else sent)
                    size, self._held = size + len(chunk), self._held + len(chunk)
                    check_size(
                        size + len(unpacker.unused_data if unpacker else b""), self.most_bytes
                    )
                    if self._held > _LARGEST_AT_ONCE * self.most_bytes:
                        raise Refusal(
                            HTTPStatus.SERVICE_UNAVAILABLE, "the server is full; try again"
                        )
        except TimeoutError:
            late = f"the body took more than {self._most_seconds:g} s to arrive"
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, late) from None
        except zlib.error as error:
            raise InputError(f"the body is not {coding}: {error}") from None
        except ClientDisconnect:
            raise InputError("the client left before its body had arrived") from None
        if unpacker and not unpacker.eof:
            raise InputError(f"the body's {coding} stream is cut off")


def check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"the request holds more than {limit} bytes; send fewer rows at a time"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
