"""Explains why cuDNN will not run a graph."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

from onnx2cudnn._ir.layout import channels_last
from onnx2cudnn._ir.types import BFLOAT16, FLOAT8S, FLOAT64, INT32, NARROW_FLOATS, UINT8
from onnx2cudnn._util.errors import UnsupportedError
from onnx2cudnn.cudnn._core import GraphCore
from onnx2cudnn.cudnn._enums import Kind
from onnx2cudnn.cudnn._library import is_oldest_version
from onnx2cudnn.cudnn._tensor import MOST_POINTWISE_COLUMNS, Tensor

_ENTRY = re.compile(r"CUDNN_STATUS_(\w+); Reason: (.*)")
# Entries that only pass on another's failure, or that concern other GPUs.
_NOISE = re.compile(r"ARCH_MISMATCH|[\w:>.-]+\([\w, ]*\)$|== status|: status$|global index -1")


class Refusal(UnsupportedError):
    """cuDNN has no engine for a graph.

    `reasons` are cuDNN's own, each given once. `advice` says what to change, where that is known.
    """

    __module__ = "onnx2cudnn.cudnn"

    def __init__(self, graph: GraphCore, log: str) -> None:
        self.reasons = _distinct_reasons(log)
        self.advice = list(dict.fromkeys(_advice(graph, log)))
        sections = {
            "cuDNN cannot run this graph:": str(graph).splitlines(),
            "reasons:": self.reasons,
            "what to change:": self.advice,
        }
        lines = [
            [title, *(f"  {line}" for line in body)] for title, body in sections.items() if body
        ]
        super().__init__("\n".join(itertools.chain(*lines)))

    @property
    def _summary(self) -> str:
        """The reasons and the advice on one line."""
        return "; ".join(self.reasons[:3] + self.advice)


def _distinct_reasons(log: str) -> list[str]:
    """The first entry of each engine's stack is the cause; the rest trace it outwards."""
    reasons = []
    for block in re.split(r'\{"engineId".*|\n\n', log):
        for line in filter(None, map(str.strip, block.splitlines())):
            if not (entry := _ENTRY.search(line)):
                reasons.append(line)
            elif not _NOISE.search(line):
                status = entry[1].removeprefix("NOT_SUPPORTED_").replace("_", " ").lower()
                reasons.append(f"{status}: {entry[2].split(' at: ')[0][:160]}")
                break
    return list(dict.fromkeys(reasons)) or ["no engine supports it"]


def _stored(graph: GraphCore) -> list[Tensor]:
    return [x for x in graph._tensors if x._is_stored]


def known_fault(graph: GraphCore) -> str | None:
    """Graphs that cuDNN offers an engine for, which then faults the GPU or is wrong."""
    for op in graph._operations:
        if op.name == "attention" and any(
            x.dtype not in NARROW_FLOATS for x in op.operands if x._is_stored
        ):
            return "attention on tensors other than float16 or bfloat16 faults the GPU"
    if any(op.name.startswith("conv") for op in graph._operations):
        if any(y._is_stored and y.dtype == INT32 for op in graph._operations for y in op.results):
            return "a convolution's sums come out wrong when they are stored as int32"
        for op in (op for op in graph._operations if op.kind == Kind.OPERATION_POINTWISE):
            batch = max(x.shape[0] for x in op.operands)
            for x in op.operands:
                if x._is_stored and x.shape[0] < batch and max(x.shape[2:], default=1) > 1:
                    return (
                        f"{x._name}, an image that a convolution's batch shares, can fault the GPU"
                    )
    if graph._is_pointwise:
        if any(op.name == "leaky_relu" for op in graph._operations) and not is_oldest_version():
            return "after 9.19, cuDNN's pointwise engine can ignore leaky ReLU's slope"
        if len(merged := graph._merged_axes() or []) != 3 or merged[0]:
            return "cuDNN can leave pointwise results unwritten unless the operands form one matrix"
        shape = graph._operations[-1].results[0].shape
        if math.prod(shape[axis] for axis in merged[2]) > MOST_POINTWISE_COLUMNS:
            return f"cuDNN's pointwise engine cannot launch on rows over {MOST_POINTWISE_COLUMNS:,}"
    for x in _stored(graph):
        if sum(s * (n - 1) for s, n in zip(x.strides, x.shape, strict=True)) >= 1 << 31:
            return f"{x._name} spans 2^31 elements or more, which not every engine can index"
    return None


def wrong_engines(graph: GraphCore) -> tuple[int, ...]:
    """The indices of engines that are offered for `graph`, and give wrong numbers."""
    pools = (op for op in graph._operations if op.kind == Kind.OPERATION_RESAMPLE_FWD)
    return (3,) if any(op.operands[0].dtype == BFLOAT16 for op in pools) else ()


def survives_serialising(graph: GraphCore) -> bool:
    """After 9.19, a pointwise plan that is read back can give wrong results, or fault the GPU."""
    return is_oldest_version() or not graph._is_pointwise


def _advice(graph: GraphCore, log: str) -> Iterator[str]:
    names = [op.name for op in graph._operations]
    stored, fused = _stored(graph), len(names) > 1
    heavy = [
        op for op in graph._operations if re.search("conv|matmul|norm|pool|attention", op.name)
    ]
    if len(heavy) > 1 and "reduce_max" not in names:
        listed = " and ".join(op.name for op in heavy)
        yield f"pattern: no engine fuses {listed}; give each a graph of its own"
    if fused and any(x.dtype == FLOAT64 for x in stored):
        yield "type: float64 does not fuse; use float32, or one graph for each op"
    if "TF32" in log:
        yield "type: allow TF32, or use float16 or bfloat16"
    if "attention" in names or "reduce_max" in names:
        if stored[0].dtype not in NARROW_FLOATS:
            yield "type: attention needs float16 or bfloat16"
        if stored[0].shape[-1] % 8:
            yield "alignment: the head size must be a multiple of 8"
    for op in heavy:
        x, *others = op.operands
        multiplies = op.name.startswith(("conv", "matmul"))
        types = {y.dtype for y in op.operands[:2]}
        if multiplies and UINT8 in types:
            yield "type: products take no uint8; take 128 off its codes and zero point, as int8"
        elif multiplies and len(types) > 1 and not types <= FLOAT8S:
            yield f"type: give {x._name} and {others[0]._name} the same type"
        if op.name == "matmul" and len(x.shape) < 3:
            yield "rank: matmul takes [batch, rows, columns]; add a batch axis of size 1"
        if op.name.startswith("conv") and fused:
            if x._order != channels_last(len(x.shape)):
                yield 'layout: a fused convolution needs layout="channels_last" on every tensor'
            elif any(n * x.dtype.itemsize % 16 for n in others[0].shape[:2]):
                yield f"alignment: pad the channels to a multiple of {16 // x.dtype.itemsize}"
        if op.name.endswith("norm"):
            if others[0].dtype.itemsize > x.dtype.itemsize and fused:
                yield "type: give a fused norm's scale and bias the type of its input"
            elif fused:
                yield "pattern: a norm fuses only with an add before it"
    if "leaky ReLU's slope" in log:
        yield "pattern: for a slope up to 1, write it as the maximum of x and x times the slope"
    if "stored as int32" in log:
        yield "type: multiply the sums by a scale, and store them as float32"
    if "batch shares" in log:
        yield "pattern: repeat it for each image, or apply it in a graph of its own"
    if "cannot launch on rows" in log:
        yield "shape: give the long axis as two"
    if not heavy and "one matrix" in log:
        yield "layout: use one dense layout, and broadcast along only the first or the last axes"
    for x in stored:
        if all(stride != 1 for stride in x.strides):
            yield f"layout: {x._name} needs an axis with stride 1"
