"""What `padding="skip"` means: outputs are zeros at the tokens that attention hides.

No output can then tell whether those were computed, which is all that packing asks.
"""

from __future__ import annotations

from collections.abc import Collection

from onnx2cudnn._compile.analysis.tokens import streams
from onnx2cudnn._compile.passes.fuse.attention.expressions import inline_mask
from onnx2cudnn._compile.passes.packing.views import in_place
from onnx2cudnn._compile.passes.packing.visibility import may_be_seen
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph


def zero_padding(
    graph: Graph, fused: Graph, pool: ConstantPool, returned: Collection[int]
) -> Graph | None:
    """Zeroes the outputs at the positions `returned`. None if no attention hides any token.

    `fused` is the same graph with all its attention recognised, even what no kernel can run.
    """
    b, outputs, is_found = Builder(pool), list(graph.outputs), False
    for stream in streams(fused):
        masks = (inline_mask(b, mask) for mask in stream.masks if mask)
        if seen := may_be_seen(b, masks, stream.shape):
            is_found = True
            for position in returned:
                if tokens := stream.tokens.get(fused.outputs[position]):
                    y = outputs[position]
                    outputs[position] = b.where(in_place(b, seen, y.shape, tokens), y, 0)
    zeroed = Graph(graph.inputs, outputs)
    zeroed.output_needs = graph.output_needs
    return zeroed if is_found else None
