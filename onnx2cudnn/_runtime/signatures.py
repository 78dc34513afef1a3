"""All that compiling may know of the data in a run."""

from __future__ import annotations

from collections.abc import Mapping

from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.segment import Signature
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._runtime.devices.base import Datum
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry


def signatures_of(live: Mapping[str, Datum]) -> tuple[tuple[str, Signature], ...]:
    return tuple([(name, _signature(datum)) for name, datum in live.items()])


def _signature(datum: Datum) -> Signature:
    if datum is None or isinstance(datum, Constant):
        return datum
    if isinstance(datum, KVCacheEntry):
        return datum.type
    if isinstance(datum, list):
        return tuple(x if isinstance(x, Constant) else TensorType(x.dtype, x.shape) for x in datum)
    return TensorType(datum.dtype, datum.shape)
