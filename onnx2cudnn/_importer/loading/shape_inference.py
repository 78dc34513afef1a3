"""Infers the types of loops' scan outputs, which a loop of no iterations must still give."""

from __future__ import annotations

from collections.abc import Iterable

import onnx


def with_scan_output_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model`, its loop bodies declaring what ONNX's shape inference knows of their outputs."""
    if not _has_open_scan_output(model.graph.node):
        return model
    try:
        inferred = onnx.shape_inference.infer_shapes(model)
    except Exception:  # whatever its C++ thscanned; loading names any fault that matters
        return model
    del inferred.graph.output[:]
    inferred.graph.output.extend(model.graph.output)
    return inferred


def _has_open_scan_output(nodes: Iterable[onnx.NodeProto]) -> bool:
    for node in nodes:
        for graph in (a.g for a in node.attribute if a.type == a.GRAPH):
            scanned = graph.output[len(graph.input) - 1 :] if node.op_type == "Loop" else []
            if not all(map(_is_fixed, scanned)) or _has_open_scan_output(graph.node):
                return True
    return False


def _is_fixed(info: onnx.ValueInfoProto) -> bool:
    tensor = info.type.tensor_type
    return tensor.HasField("shape") and all(d.dim_value > 0 for d in tensor.shape.dim)
