"""Fourier transforms, as matrix products in float64, which no precision setting narrows."""

from __future__ import annotations

import math

import numpy as np

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT64, Array, require

# A longer transform is split into two shorter ones, if its length has a factor.
_LONGEST_DIRECT = 256


def _roots(rows: int, columns: int, period: int, inverse: bool) -> Array:
    """Powers of a root of unity, as `[rows, columns, 2]`. Quarter turns are exact."""
    angles = np.outer(np.arange(rows), np.arange(columns)) % period * (2 * math.pi / period)
    parts = np.stack([np.cos(angles), np.sin(angles if inverse else -angles)], -1)
    return np.where(np.abs(parts) < 1e-14, 0.0, parts)


def _matrix(length: int, parts: int, inverse: bool) -> Constant:
    """Maps a signal, with 1 or 2 parts to each sample, to its interleaved spectrum."""
    roots = _roots(length, length, length, inverse)
    times_i = roots[..., ::-1] * (-1, 1)
    return Constant.of(np.stack([roots, times_i][:parts], 1).reshape(length * parts, 2 * length))


def _times(b: Tracer, x: Value, factors: Array) -> Value:
    """A complex product, with the parts on the last axis."""
    swapped = b.slice(x, x.rank - 1, range(1, -1, -1))
    direct = b.mul(x, b.constant(factors[..., :1]))
    return b.add(direct, b.mul(swapped, b.constant(factors[..., 1:] * (-1, 1))))


def _transform(b: Tracer, x: Value, inverse: bool) -> Value:
    """The unscaled transform of `[..., length, 1 or 2]`, as `[..., length, 2]`."""
    *batch, length, parts = x.shape
    if length <= _LONGEST_DIRECT:
        y = b.matmul(b.flatten(x, x.rank - 2), b.pool.cached(_matrix)(length, parts, inverse))
        return b.reshape(y, (*batch, length, 2))
    few = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if few == 1:
        return _prime_transform(b, x, inverse)
    many = length // few
    y = _transform(b, b.move_axis(b.reshape(x, (*batch, many, few, parts)), -2, -3), inverse)
    y = _transform(
        b, b.move_axis(_times(b, y, _roots(few, many, length, inverse)), -2, -3), inverse
    )
    return b.reshape(b.move_axis(y, -2, -3), (*batch, length, 2))


def _prime_transform(b: Tracer, x: Value, inverse: bool) -> Value:
    """By Bluestein's method: a convolution with a chirp, at a length that is a power of two."""
    length, axis = x.shape[-2], x.rank - 2
    padded, steps = 1 << (2 * length).bit_length(), np.arange(length)
    chirp = np.exp((1j if inverse else -1j) * math.pi * (steps**2 % (2 * length)) / length)
    kernel = np.zeros(padded, complex)
    kernel[steps] = kernel[-steps] = chirp.conj()
    factors, response = (
        np.stack([z.real, z.imag], -1) for z in (chirp, np.fft.fft(kernel) / padded)
    )
    y = _resized(b, _times(b, _resized(b, x, axis + 1, 2), factors), axis, padded)
    y = _transform(b, _times(b, _transform(b, y, False), response), True)
    return _times(b, _resized(b, y, axis, length), factors)


def _resized(b: Tracer, x: Value, axis: int, length: int) -> Value:
    """`x`, cut or padded with zeros at the end of `axis`."""
    kept = min(length, x.shape[axis])
    return b.pad_end(b.slice(x, axis, range(kept)), axis, length - kept)


@lowers("DFT", since=20, pins=True)
def dft(
    b: Tracer,
    x: Value,
    dft_length: int | None = None,
    axis: int = -2,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    axis, along = x.axis(axis), x.rank - 2
    require(axis <= along and x.shape[-1] in (1, 2), f"{x.type} holds no signal on axis {axis}")
    to_real = inverse and onesided
    natural = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    length = natural if dft_length is None else dft_length
    require(length > 0, "the length of the transform must be positive")
    limits.check_table(length, 8)  # a prime length is padded to up to four times as many pairs
    y, half = b.move_axis(b.cast(x, FLOAT64), axis, along), length // 2 + 1
    if to_real:  # each bin that has a mirror image stands for it too
        counts = np.where(2 * np.arange(half) % length, 2.0, 1.0)
        y = b.mul(_resized(b, y, along, half), b.constant(counts[:, None]))
    y = _transform(b, _resized(b, y, along, length), bool(inverse))
    if onesided:
        y = b.slice(y, along + 1, range(1)) if inverse else b.slice(y, along, range(half))
    return b.move_axis(b.cast(b.div(y, length) if inverse else y, x.dtype), along, axis)


@lowers("DFT", pins=True)
def dft_of_second_axis(
    b: Tracer,
    x: Value,
    dft_length: int | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return dft(b, x, dft_length, axis, inverse=inverse, onesided=onesided)


@lowers("STFT", pins=True)
def stft(
    b: Tracer,
    x: Value,
    step: int,
    window: Value | None = None,
    frame_length: int | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = b.unsqueeze(x, 2) if x.rank == 2 else x  # as PyTorch exports a real signal
    if frame_length is None:
        frame_length = window.size if window else x.shape[1]
    require(step > 0 and 0 < frame_length <= x.shape[1], f"no frame fits in {x.type}")
    limits.check_table((x.shape[1] - frame_length) // step + 1, frame_length)
    starts = np.arange(0, x.shape[1] - frame_length + 1, step)
    frames = b.cast(b.take(x, 1, starts[:, None] + np.arange(frame_length)), FLOAT64)
    if window:
        require(window.shape == (frame_length,), "the window's length is not the frame's")
        frames = b.mul(frames, b.unsqueeze(b.cast(window, FLOAT64), 1))
    return b.cast(dft(b, frames, onesided=onesided), x.dtype)


@lowers("MelWeightMatrix", pins=True)
def mel_weight_matrix(
    b: Tracer,
    bands: int,
    dft_length: int,
    sample_rate: int,
    low: float,
    high: float,
    *,
    output_datatype: int = 1,
) -> Value:
    require(min(bands, dft_length, sample_rate) > 0, "its sizes and rate must be positive")
    limits.check_table(dft_length // 2 + 1, bands)
    lowest, highest = 2595 * np.log10(1 + np.array([low, high]) / 700)
    mels = lowest + np.arange(bands + 2) * (highest - lowest) / (bands + 2)
    edges = (dft_length + 1) * 700 * (10 ** (mels / 2595) - 1) // sample_rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(dft_length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.select([bins < centre, bins > centre], [rising, falling], 1).clip(0)
    return b.constant(weights.astype(element_type(output_datatype)))
