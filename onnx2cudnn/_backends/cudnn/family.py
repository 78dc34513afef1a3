"""cuDNN's two families: one plan for a whole partition, or one for a convolution's start."""

from __future__ import annotations

from onnx2cudnn._backends import prologues
from onnx2cudnn._backends.cudnn import rules
from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.products import is_8_bit


def _supports_whole(request: Request) -> Declined | None:
    objection = rules.objection(request.partition, request.exact)
    return Declined(objection) if objection else None


def is_precompiled(request: Request) -> bool:
    partition = request.partition
    op = partition.nodes[0].op
    if isinstance(op, ops.Conv | ops.ConvTranspose) and not is_8_bit(partition.nodes[0]):
        return rules.precompiled_epilogue(partition).length == len(partition.nodes)
    return isinstance(op, ops.Recurrent)


def may_gain_by_splitting(request: Request) -> bool:
    """Not where a precompiled engine takes the whole epilogue, unless it does so slowly."""
    partition = request.partition
    is_slow = rules.is_grouped(partition) and rules.has_compiled_rival(partition, request.exact)
    return is_slow or not is_precompiled(request)


def _heads(request: Request) -> dict[int, str | None]:
    """The convolution with as much as precompiled engines take, and with nothing.

    Each is given by its count of nodes, with any objection to it.
    """
    partition = request.partition
    if is_8_bit(partition.nodes[0]):
        return {}
    return {
        length: rules.objection(partition.split(length, "")[0], request.exact)
        for length in (rules.precompiled_epilogue(partition).length, 1)
        if length < len(partition.nodes)
    }


def _supports_start(request: Request) -> Declined | None:
    objections = [*_heads(request).values()]
    return Declined(last) if objections and all(objections) and (last := objections[-1]) else None


def _lengths(request: Request) -> list[int]:
    return [length for length, objection in _heads(request).items() if not objection]


FUSED = Family(
    name="cudnn", backend="cudnn", anchors=(ops.Op,), group=prologues.KIND, supports=_supports_whole
)
SPLIT = Family(
    name="cudnn_split",
    backend="cudnn",
    anchors=(ops.Conv, ops.ConvTranspose),
    supports=_supports_start,
    lengths=_lengths,
)
