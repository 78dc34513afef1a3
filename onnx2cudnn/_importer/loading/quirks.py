"""What exporters and optimisers write beyond ONNX's rules, and ONNX Runtime lets pass."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from onnx2cudnn._ir.types import Array

SAVE_A_PORTABLE_MODEL = (
    "ONNX Runtime saved this file for one machine's hardware; use the original model, or save it "
    "again on CPUExecutionProvider with graph_optimization_level=ORT_ENABLE_EXTENDED"
)
_SEARCHES = "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"
_BUILD = "give ONNX Runtime's model builder "
# What to do about a refusal, by the op or by a word of the objection to it.
_ADVICE = {
    **dict.fromkeys(_SEARCHES, "export the plain decoder, and run it with a Generator or a state"),
    **dict.fromkeys(
        ("GatedDeltaNet", "VarlenCausalConvWithState"),
        f"{_BUILD}linear_attn_op=linear_attention and use_paged_attention=false",
    ),
    "QMoE": f"{_BUILD}moe_quant_type=int4 or int8",
    "PagedAttention": f"{_BUILD}use_paged_attention=false",
    "state_window": f"{_BUILD}state_window=0",
}


def with_advice(op_type: str, objection: str) -> str:
    advice = _ADVICE.get(objection.partition("=")[0]) or _ADVICE.get(op_type)
    return f"{objection}; {advice}" if advice else objection


def is_for_one_machine(node: NodeProto) -> bool:
    """Whether it works on a layout, or holds an engine, that suits only where it was optimised."""
    if node.domain == "com.microsoft":
        return node.op_type in ("EPContext", "NhwcFusedConv")
    return node.domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def attributes_of(node: NodeProto) -> Iterator[AttributeProto]:
    """Those that say something. Names that start with two underscores are a tool's own notes."""
    for attribute in node.attribute:
        unset = attribute.name == "auto_pad" and not (attribute.s or attribute.ref_attr_name)
        if not unset and attribute.name[:2] != "__":
            yield attribute


def are_identical(x: Array, y: Array) -> bool:
    return (x.dtype, x.shape) == (y.dtype, y.shape) and x.tobytes() == y.tobytes()


def unread_strings(graph: GraphProto) -> set[str]:
    """The names of constant text that nothing computes with, such as a list of class labels."""
    strings = {x.name for x in graph.initializer if x.data_type == TensorProto.STRING}
    for node in graph.node:
        if node.op_type == "Constant" and any(map(_is_text, node.attribute)):
            strings.update(node.output)
    return strings.difference(names_used(graph)) if strings else strings


def _is_text(attribute: AttributeProto) -> bool:
    text = attribute.type in (AttributeProto.STRING, AttributeProto.STRINGS)
    return text or attribute.t.data_type == TensorProto.STRING


def names_used(graph: GraphProto) -> Iterator[str]:
    yield from (x.name for x in (*graph.input, *graph.output))
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from names_used(attribute.g)
