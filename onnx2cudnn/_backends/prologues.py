"""Finds the pointwise partitions that a product can compute as it loads its input.

    relu(x * scale + bias), then a 1x1 convolution  ->  one `prologue_conv`

A batch norm before a convolution is of this form, and so is a squeeze-and-excitation gate.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import takes_pitched
from onnx2cudnn._ir.types import NARROW_FLOATS

KIND = "prologue_conv"
_MOST_COLUMNS = 128  # of one tile. With more, several blocks would compute the same inputs


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    for partition in graph.partitions:
        product = partition.nodes[0]
        if not partition.group and _is_thin_matrix(product):
            producer = graph.writer(product.inputs[0])
            if producer and _is_prologue(graph, producer, product):
                yield Match([producer, partition], order=(*producer.nodes, *partition.nodes))


def _is_thin_matrix(node: Node) -> bool:
    if not (isinstance(node.op, ops.Conv) and node.op.window.is_pointwise and node.op.groups == 1):
        return False
    w = node.inputs[1]
    return isinstance(w, Weight) and w.shape[0] <= _MOST_COLUMNS and w.layout.dtype in NARROW_FLOATS


def _is_prologue(graph: PartitionGraph, producer: Partition, product: Node) -> bool:
    """Whether it makes the product's input, for nothing else, of one tensor that lies alike."""
    x = product.inputs[0]
    if producer.anchor or producer.group or producer.outputs != (x,) or graph.must_be_stored(x):
        return False
    whole = [each for each in producer.inputs if each.shape == x.shape]
    if graph.readers(x) != [product] or len(whole) != 1 or whole[0].layout.dtype != x.layout.dtype:
        return False
    is_plain = all(node.op.name != "checked_index" for node in producer.nodes)
    return is_plain and takes_pitched(product, whole[0].layout, x.shape)
