"""The outputs of a loop that never runs, whose types no iteration is there to show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress

import onnx

from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.tracer import Signature, Tracer
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._util.errors import Error, ModelError


def with_inferred_rows(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model`, its loop bodies declaring what ONNX's shape inference knows of their outputs."""
    if not _leaves_rows_open(model.graph.node):
        return model
    try:
        inferred = onnx.shape_inference.infer_shapes(model)
    except Exception:  # whatever its C++ throws; loading names any fault that matters
        return model
    del inferred.graph.output[:]
    inferred.graph.output.extend(model.graph.output)
    return inferred


def _leaves_rows_open(nodes: Iterable[onnx.NodeProto]) -> bool:
    for node in nodes:
        for graph in (a.g for a in node.attribute if a.type == a.GRAPH):
            rows = graph.output[len(graph.input) - 1 :] if node.op_type == "Loop" else []
            if not all(map(_is_fixed, rows)) or _leaves_rows_open(graph.node):
                return True
    return False


def _is_fixed(info: onnx.ValueInfoProto) -> bool:
    tensor = info.type.tensor_type
    return tensor.HasField("shape") and all(d.dim_value > 0 for d in tensor.shape.dim)


def empty_output(body: Block, position: int, live: Mapping[str, Signature]) -> TensorType:
    """No rows of one output of `body`, which would have been called on `live`.

    As in ONNX Runtime, a size that is left open is 0, and so is a shape that nothing tells.
    """
    info = body.declared_outputs[position]
    if info.dtype is not None and info.shape is not None:
        return TensorType(info.dtype, (0, *(n if isinstance(n, int) else 0 for n in info.shape)))
    if row := _traced_type(body, info.name, live):
        return TensorType(row.dtype, (0, *row.shape))
    if info.dtype is None:
        raise ModelError(f"a loop never ran, and its body declares no type for '{info.name}'")
    return TensorType(info.dtype, (0,))


def _traced_type(body: Block, name: str, live: Mapping[str, Signature]) -> TensorType | None:
    """None where the type depends on data, or the body does not suit values it was never fed."""
    tracer = Tracer(ConstantPool())
    with suppress(Error):
        tracer.trace(body, range(len(body.nodes)), live, ())
    row = tracer.scope.get(name, body.constants.get(name))
    return None if row is None or isinstance(row, list) else row.type
