"""What each open axis of a carried input is, and so what shape the input starts with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._importer.state.axis_flow import AxisFlow, Place
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import Shape, TensorType
from onnx2cudnn._util.errors import InputError


class Axes:
    """Those of the input `info`, which takes `output`. The first rule that fits an axis holds.

    1. It is `growing` if the output is the input with more concatenated along it.
    2. It is `shared` with an axis of a `fed` input that has its name, or that the graph ties it to.
    3. It is `growing` if anything is concatenated along it, as in a sliding window.
    4. The graph does not tell. The first such axis is presumed to be the batch, and if nothing
       grows yet, the others are presumed to. `check_start` puts that to the test.
    """

    def __init__(
        self,
        info: TensorInfo,
        output: TensorInfo,
        fed: Collection[TensorInfo],
        flow: AxisFlow,
        main: Block,
    ) -> None:
        self.info, name, sizes = info, info.name, _open_sizes(info)
        places = {(x.name, axis): size for x in fed for axis, size in _open_sizes(x).items()}
        self.growing: list[int] = []
        self.shared: dict[int, Place] = {}
        untold: list[int] = []
        for axis, size in sizes.items():
            alike = [place for place, label in places.items() if size and label == size]
            alike += [place for place in places if place in flow.ties.get((name, axis), ())]
            if alike and not flow.extends(output.name, (name, axis)):
                self.shared[axis] = alike[0]
            else:
                (self.growing if (name, axis) in flow.joined else untold).append(axis)
        batch = next((place for place in places if place[1] == 0), None)
        if batch and untold and all(axis for _, axis in self.shared.values()):
            self.shared[untold.pop(0)] = batch
        self._has_placeholder = not self.growing and _is_made_by_one_branch(main, output.name, name)
        self._is_named_as_a_cache = name.startswith("past") and output.name.startswith("present")
        self.presumed: list[int] = []
        if not (self.growing or self._has_placeholder):
            later = dict(enumerate(output.shape or ()))
            self.growing = self.presumed = [i for i in untold if sizes[i] != later.get(i)] or untold
        self._is_checked = not (self._has_placeholder or name in main.constants)

    def first_type(self, fed: Mapping[str, Any]) -> TensorType:
        info = self.info
        if info.shape is None or info.dtype is None:
            raise InputError(self.cannot_tell)
        shape = [size if isinstance(size, int) else 0 for size in info.shape]
        for axis, (source, its_axis) in self.shared.items():
            if fed.get(source) is None:
                raise InputError(self.cannot_tell)
            shape[axis] = np.shape(fed[source])[its_axis]
        return TensorType(info.dtype, tuple(shape))

    def check_start(self, first: Shape, following: Shape) -> None:
        """Refuses a first run whose result shows that its input started in the wrong shape."""
        if self._is_checked and len(first) == len(following) and self.info.shape:
            had_spare_zeros = 0 not in first and any(following[i] > first[i] for i in self.shared)
            if had_spare_zeros or not all(following[i] for i in self.presumed):
                raise InputError(self.cannot_tell)

    @property
    def cannot_tell(self) -> str:
        return f"the model does not tell the first shape of {self.info.name!r}; feed it once"

    def is_placeholder(self, shape: Shape) -> bool:
        """Whether an output of this shape means that the input stays as it is.

        So a merged decoder marks its cross-attention cache, in the branch that only reads it.
        """
        empty = [axis for axis, size in enumerate(shape) if size == 0]
        return self._has_placeholder and any(
            self._is_named_as_a_cache or axis in self.shared for axis in empty
        )


def _open_sizes(x: TensorInfo) -> dict[int, str | None]:
    return {axis: size for axis, size in enumerate(x.shape or ()) if not isinstance(size, int)}


def _is_made_by_one_branch(main: Block, output: str, past: str) -> bool:
    """Whether an `If` gives `output`, with a branch that makes it anew, of nothing from `past`."""
    node, name = _producer(main, output)
    if not node or node.op_type != "If":
        return False
    for branch in node.blocks:
        _, result = _producer(branch, given := branch.outputs[node.outputs.index(name)])
        constant = branch.constants.get(result) or main.constants.get(result)
        if not constant or constant.size:
            read = branch.pruned([given]).captures
            if past not in read and not any(past in x.reads for x in main.nodes_behind(read)):
                return True
    return False


def _producer(block: Block, name: str) -> tuple[OnnxNode | None, str]:
    """The node that gives `name`, identities and casts aside, and what it calls that."""
    while (node := block.producer(name)) and node.op_type in ("Identity", "Cast"):
        name = node.inputs[0]
    return node, name
