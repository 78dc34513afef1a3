"""How large a generator's pools are."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._generation.decoder import MOST_TOKENS, Decoder
from onnx2cudnn._generation.pages import PAGE, most_in_window, pages_for
from onnx2cudnn._generation.paging import TABLE, WINDOW_TABLE
from onnx2cudnn._generation.scheduler import ROUNDS_AHEAD, SLOTS, slots_for
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._util.errors import InputError

_USUAL_TOKENS, _LEAST_TOKENS = 2048, 32768  # for each request, and in all
_BYTES_ON_THE_CPU = 1 << 30


class Capacity(NamedTuple):
    pages: int
    window_pages: int
    requests: int  # that can run at once


def capacity(
    decoder: Decoder, device: Device, max_batch: int, cache_bytes: int | None, chunk_tokens: int
) -> Capacity:
    """Recurrent states may take half of the bytes, or all if there is no KV cache.

    Windowed layers get as many pages as the others, until they have enough for all requests.
    """
    nbytes = min(cache_bytes or _default_bytes(device), _room(device))
    whole, windowed, state = (
        slots * sum(x.type(1).row_bytes for x in decoder.pools if x.table == table)
        for table, slots in ((TABLE, PAGE), (WINDOW_TABLE, PAGE), (None, 1))
    )
    share = nbytes // 2 if (page := whole + windowed) else nbytes
    requests = (
        max(min(max_batch, (share // state - slots_for(0)) // SLOTS), 1) if state else max_batch
    )
    left = nbytes - slots_for(requests) * state - page  # with the zeros that padding reads
    if left < page:
        raise InputError(
            f"the cache needs at least {nbytes - left + page:,} bytes, and may have "
            f"{nbytes:,}; raise cache_bytes or memory_limit"
        )
    most = min(MOST_TOKENS // PAGE, requests * pages_for(decoder.positions))
    wanted = (
        most if cache_bytes else min(most, max(requests * _USUAL_TOKENS, _LEAST_TOKENS) // PAGE)
    )
    window_pages = 0
    if windowed:
        in_prompts = pages_for((ROUNDS_AHEAD + 1) * chunk_tokens)
        in_a_step = most_in_window(decoder.window, ROUNDS_AHEAD)
        window_pages = min(left // page, wanted, requests * in_a_step + in_prompts)
        if window_pages < in_a_step + in_prompts:  # so it could not slide over a long prompt
            most = wanted = window_pages
    pages = min((left - window_pages * windowed) // whole, wanted) if whole else most
    return Capacity(pages, window_pages, requests)


def _default_bytes(device: Device) -> int:
    if not isinstance(device, CudaDevice):
        return _BYTES_ON_THE_CPU
    return min(device.gpu.memory_bytes // 4, (device.gpu.memory_bytes - device.budget.held) // 2)


def _room(device: Device) -> int:
    """Half of what `memory_limit` leaves. The rest is for the arena."""
    budget = device.budget
    return (budget.limit - budget.held) // 2 if budget.limit else 1 << 62
