"""An LSTM layer with one kernel for each time step, where cuDNN has two at large batches."""

from __future__ import annotations

from onnx2cudnn._backends.family import NEEDS_EXACT_SIZES, Family, Request
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.kernels.lstm.generator import GATES, generate
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import NARROW_FLOATS
from onnx2cudnn._program.kernel import Kernel


def supports(request: Request) -> Declined | None:
    node = request.partition.nodes[0]
    assert isinstance(node.op, ops.Recurrent)
    if node.op.cell != "lstm":
        return Declined("the cell is not an LSTM")
    x, weights, h, _ = node.inputs
    if not request.effort.specialise:
        return NEEDS_EXACT_SIZES
    if x.layout.dtype not in NARROW_FLOATS:
        return Declined("the input is not a 16-bit float")
    if declined := why_not_on_mma(x.layout.dtype, request.target):
        return declined
    if not isinstance(weights, Weight):
        return Declined("the weights are not constant")
    if min(node.op.lengths) != x.shape[0]:
        return Declined("some sequences end early")
    if x.shape[2] % 8 or h.shape[2] % 8:
        return Declined(f"{x.shape[2]} inputs and {h.shape[2]} units are not multiples of 8")
    if max(x.size, weights.size, GATES * node.output.size) >= 1 << 30:
        return Declined("an operand is too large for 32-bit offsets")
    return None


def variants(request: Request) -> list[Kernel]:
    return generate(request.partition, request.effort.candidates, request.target)


FAMILY = Family(name="lstm", anchors=(ops.Recurrent,), supports=supports, variants=variants)
