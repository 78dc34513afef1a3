"""Finds what later nodes need of each name, for values that are made in another segment.

This sees op types alone, before any shape is known. Within a segment, `sensitivity.py`
knows more, and takes over.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx

from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._ir import need
from onnx2cudnn._ir.need import Level, Need

_DEFORMABLE = "mmdeploy.MMCVDeformConv2d", "mmdeploy.MMCVModulatedDeformConv2d"
# By op type: the positions of the inputs whose errors it magnifies.
_MAGNIFYING: dict[str, tuple[Sequence[int], Need]] = {
    **dict.fromkeys(("Sin", "Cos", "Tan"), ((0,), need.ANGLE)),
    **dict.fromkeys(("Log", "ReduceLogSum"), ((0,), need.LOGARITHM)),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Mod"), ((0,), need.WHOLE_NUMBER)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool"), ((1,), need.INDEX)),
    "DeformConv": ((2,), need.INDEX),
    **dict.fromkeys(("mmdeploy.grid_sampler", *_DEFORMABLE), ((1,), need.INDEX)),
    "Div": ((1,), need.DIVISOR),
    "Reciprocal": ((0,), need.DIVISOR),
    **dict.fromkeys(("NonMaxSuppression", "TRT.EfficientNMS_TRT"), ((0,), need.COORDINATE)),
    "Range": ((0, 1, 2), need.INDEX),
}
_INDEX_TYPES = {getattr(onnx.TensorProto, f"{u}INT{n}") for u in ("", "U") for n in (16, 32, 64)}
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"})
# Ops that hand their operands' errors on to their results.
_PASSING = frozenset(
    """Abs Add AffineGrid AveragePool Cast CastLike Ceil Clip Compress Concat CumSum DFT
    DepthToSpace Div Expand Flatten Floor Gather GatherElements GatherND Identity Max Mean Min Mul
    Neg Pad Pow ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare Reshape Resize
    Round STFT ScatterElements ScatterND Slice Split Sqrt Squeeze Sub Sum Tile Transpose Unsqueeze
    Where""".split()
)
_ACTIVATIONS = frozenset({"Exp", "Relu", "Sigmoid", "Softplus", "Tanh"})


def mark_needs(block: Block, results: Sequence[Need | None] = ()) -> None:
    """Fills the `needs` of a block and of those inside it, from what its `results` need."""
    for name, wanted in zip(block.outputs, results, strict=False):
        _ask(block, name, wanted)
    for node in reversed(block.nodes):
        for name, wanted in _through_blocks(node, block) if node.blocks else _through(node, block):
            _ask(block, name, wanted)


def _ask(block: Block, name: str, wanted: Need | None) -> None:
    if name and wanted:
        block.needs[name] = max(block.needs.get(name, wanted), wanted)


def _through(node: OnnxNode, block: Block) -> Iterator[tuple[str, Need | None]]:
    kind = node.op_type
    if kind in _MAGNIFYING:
        positions, own = _MAGNIFYING[kind]
        yield from ((name, own) for i, name in enumerate(node.inputs) if i in positions)
    elif kind == "Cast" and node.attributes.get("to") in _INDEX_TYPES:
        yield from ((name, need.INDEX) for name in node.inputs)
    for wanted in filter(None, map(block.needs.get, node.outputs)):
        if kind in _PRODUCTS:
            behind = wanted._replace(level=min(wanted.level, Level.ABSOLUTE))
            yield from ((name, behind) for name in node.inputs)
        elif kind in _PASSING or (kind in _ACTIVATIONS and wanted.level is Level.POSITION):
            yield from ((name, wanted) for name in node.inputs)


def _through_blocks(node: OnnxNode, block: Block) -> Iterator[tuple[str, Need | None]]:
    results = [*map(block.needs.get, node.outputs)]
    for inner in node.blocks:
        # A Loop's body gives a condition first, and takes an iteration number before that.
        before = [None] if node.op_type == "Loop" else []
        mark_needs(inner, [*before, *results])
        if node.op_type in ("Loop", "Scan"):
            taken = inner.inputs[len(before) : len(inner.inputs) - _scanned(node)]
            carried = [*map(inner.needs.get, taken)]
            handed_on = zip(carried, map(inner.needs.get, inner.outputs), strict=False)
            if any(wanted and (not met or met < wanted) for wanted, met in handed_on):
                mark_needs(inner, carried)
        yield from ((name, inner.needs.get(name)) for name in inner.captures)
        arguments = node.inputs
        if node.op_type == "Scan":  # that of opset 8 takes lengths first
            arguments = arguments[max(len(arguments) - len(inner.inputs), 0) :]
        yield from zip(arguments, map(inner.needs.get, inner.inputs), strict=False)


def _scanned(node: OnnxNode) -> int:
    count = node.attributes.get("num_scan_inputs")
    return count if isinstance(count, int) else 0
