"""Has attention skip the keys that its mask hides, however the graph makes that mask.

attention(q, k, v, mask)  ->  attention(q, k, v, mask, key_spans(mask))
"""

from __future__ import annotations

from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value


def add_key_spans(graph: Graph, pool: ConstantPool, backends: Capabilities) -> Graph:
    if not any(_gains(node, backends) for node in graph.nodes):
        return graph
    b = Rewriter(graph, pool, ())

    def replace(node: Node) -> Value | None:
        if not _gains(node, backends):
            return None
        *operands, mask = (b.new.get(x, x) for x in node.inputs)
        return b.emit(node.op, *operands, mask, b.emit(ops.KeySpans(), mask))

    return b.sweep(replace)


def _gains(node: Node, backends: Capabilities) -> bool:
    if not isinstance(node.op, ops.Attention) or len(node.inputs) != 4:
        return False
    mask = node.inputs[3]
    _, heads, rows, keys = mask.shape
    if not backends.skips_hidden_keys(keys):
        return False
    if is_symbolic([keys]):
        return is_symbolic([rows])
    # One for each head is a bias, which hides nothing.
    is_cheap = heads == 1 or isinstance(mask, Constant)
    return is_cheap and node.output.shape[2] != 1
