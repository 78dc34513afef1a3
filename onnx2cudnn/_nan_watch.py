"""Notices when 16-bit storage has turned finite inputs into NaN."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnx2cudnn._device.nan_screen import INFINITY_BITS, is_screened
from onnx2cudnn._ir.types import FLOATS, NARROW_FLOATS, Array, widened
from onnx2cudnn._options import Precision
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.exchange import Exchange, tensors_in

_SIGN_BIT = 0x8000

_ADVICE = {
    "fp16": "a value has probably overflowed float16: try precision 'bf16', which has the range of "
    "float32, or run `onnx2cudnn verify` on these inputs to find the nodes to keep in float32",
    "bf16": "run `onnx2cudnn verify` on these inputs to see whether bf16 is the cause, and to find "
    "the nodes to keep in float32",
}


def spoilt_output(exchange: Exchange, outputs: Mapping[str, Any]) -> str | None:
    """The name of the first output on the host that holds NaN."""
    passed = exchange.passed_nan_screen()
    for name, output in outputs.items():
        for array in output if type(output) is list else (output,):
            if isinstance(array, np.ndarray) and array.dtype in FLOATS and array.size:
                if not (passed and is_screened(array)) and _holds_nan(array):
                    return name
    return None


def _holds_nan(array: Array) -> bool:
    """A maximum needs no temporary array. On 16-bit floats it is slow, so their bits are used."""
    if array.dtype not in NARROW_FLOATS:
        peak = array.max()
        return bool(peak != peak)
    infinity = INFINITY_BITS[array.dtype]
    positive, negative = array.view(np.int16).max(), array.view(np.uint16).max()
    return bool(positive > infinity or negative > _SIGN_BIT | infinity)


def are_finite(device: Device, feeds: Iterable[Any]) -> bool:
    floats = (x for x in tensors_in(feeds) if x is not None and x.dtype in FLOATS)
    return all(np.isfinite(widened(device.to_host(x))).all() for x in floats)


def warning(output: str, precision: Precision) -> str:
    fact = f"output {output!r} holds NaN in {precision}, though the inputs are finite"
    return f"{fact}\n  {_ADVICE[precision]}"
