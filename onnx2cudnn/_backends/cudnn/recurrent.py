"""Plans for recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from onnx2cudnn._backends.base import Declined, Effort, Plan, numbered
from onnx2cudnn._device.gpu import Launch
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn.cudnn._library import Handle, StatusError
from onnx2cudnn.cudnn._rnn import ALGORITHMS, RecurrentPlan


def plans(
    partition: Partition, effort: Effort, exact: bool, builder: Handle, runner: Callable[[], Handle]
) -> list[Plan]:
    (node,) = partition.nodes
    assert isinstance(node.op, ops.Recurrent)
    x, state = (TensorType(v.layout.dtype, v.shape) for v in (node.inputs[0], node.inputs[2]))
    inputs, outputs = (
        [*map(partition.operands.index, group)] for group in (node.inputs, node.outputs)
    )

    def bind(plan: RecurrentPlan, addresses: Sequence[int], workspace: int) -> Launch:
        return plan.bind(
            runner(), [addresses[i] for i in inputs], [addresses[i] for i in outputs], workspace
        )

    built: list[Plan] = []
    # The persistent algorithms take only sequences of one length.
    for algorithm in list(ALGORITHMS)[
        : effort.candidates if min(node.op.lengths) == x.shape[0] else 1
    ]:
        try:
            plan = RecurrentPlan(builder, node.op, x, state, exact=exact, algorithm=algorithm)
        except StatusError as error:
            if not built:
                raise Declined(str(error)) from None
        else:
            built.append(
                Plan(f"RNN, {algorithm}", functools.partial(bind, plan), plan.workspace_bytes)
            )
    return numbered(built)
