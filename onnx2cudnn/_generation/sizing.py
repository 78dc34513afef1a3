"""How large a generator's pools are."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._generation.decoder import MOST_TOKENS, Decoder
from onnx2cudnn._generation.pages import PAGE, pages_for
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._util.errors import InputError

_USUAL_TOKENS, _LEAST_TOKENS = 2048, 32768  # for each request, and in all
_BYTES_ON_THE_CPU = 1 << 30


class Capacity(NamedTuple):
    pages: int
    requests: int  # that can run at once


def capacity(decoder: Decoder, device: Device, max_batch: int, cache_bytes: int | None) -> Capacity:
    """Recurrent states may take half of the bytes, or all if there is no KV cache."""
    nbytes = min(cache_bytes or _default_bytes(device), _room(device))
    token, state = (
        sum(x.type(1).row_bytes for x in decoder.pools if x.is_paged == is_paged)
        for is_paged in (True, False)
    )
    share = nbytes // 2 if token else nbytes
    requests = max(min(max_batch, (share // state - 1) // 2), 1) if state else max_batch
    left = nbytes - (2 * requests + 1) * state - PAGE * token  # with the zeros that padding reads
    if left < PAGE * token:
        raise InputError(
            f"the cache needs at least {nbytes - left + PAGE * token:,} bytes, and may have "
            f"{nbytes:,}; raise cache_bytes or memory_limit"
        )
    tokens = min(left // token, MOST_TOKENS) if token else MOST_TOKENS
    if token and not cache_bytes:
        tokens = min(tokens, max(requests * _USUAL_TOKENS, _LEAST_TOKENS))
    return Capacity(min(tokens // PAGE, requests * pages_for(decoder.positions)), requests)


def _default_bytes(device: Device) -> int:
    if not isinstance(device, CudaDevice):
        return _BYTES_ON_THE_CPU
    return min(device.gpu.memory_bytes // 4, (device.gpu.memory_bytes - device.budget.held) // 2)


def _room(device: Device) -> int:
    """Half of what `memory_limit` leaves. The rest is for the arena."""
    budget = device.budget
    return (budget.limit - budget.held) // 2 if budget.limit else 1 << 62
