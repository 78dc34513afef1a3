"""Notices when 16-bit storage has turned finite inputs into NaN or infinity."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx2cudnn._device.nan_screen import INFINITY_BITS, Fault, is_screened
from onnx2cudnn._ir.options import Precision
from onnx2cudnn._ir.types import FLOATS, NARROW_FLOATS, Array, widened
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.exchange import Exchange, tensors_in

_SIGN_BIT = 0x8000

_ADVICE = {
    "fp16": "a value has probably overflowed float16: try precision 'bf16', which has the range of "
    "float32, or run `onnx2cudnn verify` on these inputs to find the nodes to keep in float32",
    "bf16": "run `onnx2cudnn verify` on these inputs to see whether bf16 is the cause, and to find "
    "the nodes to keep in float32",
}


class Spoilt(NamedTuple):
    output: str
    fault: Fault


def spoilt_output(
    exchange: Exchange, outputs: Mapping[str, Any], finite: Container[str]
) -> Spoilt | None:
    """The first output on the host that holds NaN, or an infinity though it should be `finite`."""
    suspected = exchange.suspected_faults()
    for name, output in outputs.items():
        for array in output if type(output) is list else (output,):
            if isinstance(array, np.ndarray) and array.dtype in FLOATS and array.size:
                is_suspected = suspected if name in finite else Fault.NAN in suspected
                if is_suspected or not is_screened(array):
                    if fault := _fault_in(array, name in finite):
                        return Spoilt(name, fault)
    return None


def _fault_in(array: Array, is_finite: bool) -> Fault | None:
    """Scans by maximum, which needs no temporary. 16-bit floats are slow, so it takes bits."""
    if array.dtype in NARROW_FLOATS:
        positive, negative = int(array.view(np.int16).max()), int(array.view(np.uint16).max())
        peak, infinity = max(positive, negative - _SIGN_BIT), INFINITY_BITS[array.dtype]
        has_nan, has_infinity = peak > infinity, peak == infinity
    else:
        top = float(array.max())
        has_nan = math.isnan(top)
        has_infinity = is_finite and (top == math.inf or array.min() == -math.inf)
    return Fault.NAN if has_nan else Fault.INFINITY if is_finite and has_infinity else None


def are_finite(device: Device, feeds: Iterable[Any]) -> bool:
    floats = (x for x in tensors_in(feeds) if x is not None and x.dtype in FLOATS)
    return all(np.isfinite(widened(device.to_host(x))).all() for x in floats)


def warning(spoilt: Spoilt, precision: Precision) -> str:
    what = "NaN" if spoilt.fault is Fault.NAN else "an infinity"
    fact = f"output {spoilt.output!r} holds {what} in {precision}, though the inputs are finite"
    return f"{fact}\n  {_ADVICE[precision]}"
