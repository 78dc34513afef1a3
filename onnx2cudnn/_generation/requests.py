"""Checks what a caller asks for."""

from __future__ import annotations

import math
import numbers
import secrets
from collections.abc import Collection, Sequence
from typing import Any, TypedDict

import numpy as np

from onnx2cudnn._api.inputs import check_count
from onnx2cudnn._generation.scheduler import Request, Sampling
from onnx2cudnn._util.errors import InputError

_HOTTEST = 1e30


class Choices(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: Collection[int] | int | None


def checked_request(
    vocab_size: int,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Collection[int] | int | None = None,
) -> Request:
    if not (tokens := _ids("the prompt", prompt, vocab_size)):
        raise InputError("the prompt is empty; give at least one token")
    total = len(tokens) + check_count("max_new_tokens", max_new_tokens, "tokens")
    stops = [stop] if isinstance(stop, numbers.Integral) else () if stop is None else stop
    if not (temperature is None or (_is_number(temperature) and 0 <= temperature < math.inf)):
        raise InputError(f"temperature is {temperature!r}; give a number, 0 or more")
    if not (top_p is None or (_is_number(top_p) and 0 < top_p <= 1)):
        raise InputError(f"top_p is {top_p!r}; give a number above 0, and at most 1")
    if not (seed is None or isinstance(seed, numbers.Integral)):
        raise InputError(f"seed is {seed!r}; give a whole number")
    k = vocab_size if top_k is None else check_count("top_k", top_k, "tokens")
    key = secrets.randbits(64) if seed is None else int(seed) % (1 << 64)
    sampling = Sampling()
    if temperature:
        sampling = Sampling(min(temperature, _HOTTEST), k if k < vocab_size else 0, top_p or 1, key)
    return Request(tokens, len(tokens), total, sampling, frozenset(_ids("stop", stops, vocab_size)))


def _is_number(x: object) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool)


def _ids(title: str, given: Any, vocab_size: int) -> list[int]:
    try:
        ids = np.asarray([*given] if isinstance(given, set | frozenset) else given)
    except (TypeError, ValueError):
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{title} must be a flat sequence of token ids, which are whole numbers")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise InputError(
            f"{title} holds {outside[0]}, and the model's tokens are 0 to {vocab_size - 1}"
        )
    return list(ids.tolist())
