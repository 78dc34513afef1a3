"""What the `onnx` package says of an op: its schema, and the function that defines it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnx2cudnn._importer.loading import quirks
from onnx2cudnn._importer.model import ItemType
from onnx2cudnn._ir.dims import Dim
from onnx2cudnn._ir.types import TensorType, require
from onnx2cudnn._util.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7
NEWEST_OPSET = 29
# ONNX Runtime runs these in the default domain, which lacks each up to the opset given.
_UNOFFICIAL = {
    "LayerNormalization": 16,
    "MeanVarianceNormalization": 8,
    "ThresholdedRelu": 9,
} | dict.fromkeys(
    "Affine Crop DynamicSlice ImageScaler MemcpyFromHost MemcpyToHost ParametricSoftplus Scale "
    "ScaledTanh SimplifiedLayerNormalization".split(),
    NEWEST_OPSET,
)


def find_schema(domain: str, op_type: str, opset: int) -> Any:
    """The schema of a standard op, or None for any other."""
    is_standard = not domain and not 0 < opset <= _UNOFFICIAL.get(op_type, 0)
    return _schema(op_type, opset) if is_standard else None


def _schema(op_type: str, opset: int) -> Any:
    """None where the installed `onnx` is too old to know the op at this opset."""
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        # Opsets before 7 differ only in the ops that have changed since.
        known = isinstance(op_type, str) and onnx.defs.has(op_type, OLDEST_OPSET)
        if opset > NEWEST_OPSET or not known or _schema(op_type, 7).since_version > opset:
            supported = f"{OLDEST_OPSET} to {NEWEST_OPSET}"
            raise UnsupportedError(f"opset {opset} is not supported; export with opset {supported}")
    if opset > onnx.defs.onnx_opset_version() or not isinstance(op_type, str):
        return None
    if not onnx.defs.has(op_type, opset):
        raise UnsupportedError(f"opset {opset} has no such operator")
    return onnx.defs.get_schema(op_type, opset)


def check_against(schema: Any, proto: onnx.NodeProto, attributes: Mapping[str, Any]) -> None:
    require(schema.min_input <= len(proto.input) <= schema.max_input, "wrong number of inputs")
    require(schema.min_output <= len(proto.output) <= schema.max_output, "wrong number of outputs")
    declared = schema.attributes
    for attribute in quirks.attributes_of(proto):
        if attribute.name not in declared:
            raise UnsupportedError(f"attribute '{attribute.name}' is not supported")
        right_type = attribute.type == int(declared[attribute.name].type)
        require(right_type, f"attribute '{attribute.name}' has the wrong type")
    for name, attribute in declared.items():
        require(name in attributes or not attribute.required, f"attribute '{name}' is missing")


def function_body(
    schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[ItemType]
) -> onnx.FunctionProto:
    def nearest(versions: list[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    if schema.has_function:
        version = nearest(schema.function_opset_versions)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_proto(x).SerializeToString() for x in inputs],
        )
    except Exception as error:  # whatever its C++ throws
        raise ModelError(
            f"ONNX does not define it for these inputs and attributes: {error}"
        ) from None
    require(body, "ONNX does not define it for these inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _type_proto(x: ItemType) -> onnx.TypeProto:
    helper = onnx.helper
    if isinstance(x, TensorType):
        shape = [None if isinstance(size, Dim) else size for size in x.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
    if x is None:
        return onnx.TypeProto()
    return helper.make_sequence_type_proto(_type_proto(x[0] if x else None))
