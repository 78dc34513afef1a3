"""Plans for recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx2cudnn._backends.family import Request
from onnx2cudnn._device.cuda_graph import GpuCommand
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._program.libraries import Handles, LibraryCall
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn.cudnn._library import Handle, StatusError
from onnx2cudnn.cudnn._rnn import ALGORITHMS, RecurrentPlan


@dataclass(frozen=True)
class _Forward(LibraryCall):
    """A call of `cudnnRNNForward`. `inputs` and `outputs` are positions among the operands."""

    plan: RecurrentPlan
    inputs: Sequence[int]
    outputs: Sequence[int]
    rank: int

    def bind(self, handles: Handles, addresses: Sequence[int], workspace: int) -> GpuCommand:
        inputs = [addresses[i] for i in self.inputs]
        outputs = [addresses[i] for i in self.outputs]
        return self.plan.bind(handles.cudnn, inputs, outputs, workspace)

    def recipe(self) -> int:
        return self.rank


def plans(request: Request, handle: Handle) -> list[Plan]:
    operands, (node,) = request.partition.operands, request.partition.nodes
    assert isinstance(node.op, ops.Recurrent)
    x, state = (TensorType(v.layout.dtype, v.shape) for v in (node.inputs[0], node.inputs[2]))
    inputs, outputs = [*map(operands.index, node.inputs)], [*map(operands.index, node.outputs)]
    # The persistent algorithms take only sequences of one length.
    count = request.effort.candidates if min(node.op.lengths) == x.shape[0] else 1
    built: list[Plan] = []
    for algorithm in list(ALGORITHMS)[:count]:
        try:
            plan = RecurrentPlan(
                handle, node.op, x, state, exact=request.exact, algorithm=algorithm
            )
        except StatusError as error:
            if not built:
                raise NoPlan(str(error)) from None
        else:
            forward = _Forward(plan, inputs, outputs, len(built))
            built.append(Plan(f"RNN, {algorithm}", (forward,), plan.workspace_bytes))
    return built
