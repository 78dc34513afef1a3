"""Running totals, and sorting."""

from __future__ import annotations

from collections.abc import Callable

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.ops.ordering import Accumulation
from onnx2cudnn._ir.scans import accumulate, delayed
from onnx2cudnn._ir.types import require

_QUICKLY_SORTED = 256  # elements, which a block of threads would mostly wait for


def _running(function: Accumulation) -> Callable[..., Value]:
    def lower(b: Tracer, x: Value, axis: int = 0, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = x.axis(axis)
        if not x.size:
            return x
        length = x.shape[axis]
        walk = (length - 1, length, -1) if reverse else (0, length)
        y = accumulate(b, function, b.widen(b.narrow(x, axis, *walk)), axis)
        y = delayed(b, function, y, axis) if exclusive else y
        return b.narrow(b.cast(y, x.dtype), axis, *walk)

    return lower


lowers("CumSum")(_running("add"))
lowers("CumProd")(_running("mul"))
lowers("LogCumSumExp")(_running("logaddexp"))


@lowers("TopK")
def top_k(
    b: Tracer, x: Value, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """The results are always sorted, which is one of the orders that `sorted=0` allows."""
    axis = x.axis(axis)
    require(0 <= k <= x.shape[axis], f"k is {k}, and axis {axis} of {x.type} does not allow it")
    is_few = not is_symbolic([k]) and 0 < k <= ops.Top.MOST and x.dtype.itemsize <= 4
    if is_few and _QUICKLY_SORTED < x.shape[axis] < 1 << 31:
        indices = b.emit(ops.Top(axis, bool(largest), k), x)
    else:
        indices = b.slice(b.emit(ops.ArgSort(axis, bool(largest)), x), axis, range(k))
    return b.emit(ops.GatherElements(axis), x, indices), indices
