import numpy as np
import onnx.reference
import pytest

from tests.support import check, parse, random_inputs

HEADS = "float[2,4,6,16] q, float[2,2,9,16] k, float[2,2,9,16] v"
PAST = "float[2,2,5,16] past_k, float[2,2,5,16] past_v"
CASES = {
    "grouped heads": (HEADS, "y = Attention<scale=0.2>(q, k, v)"),
    "joined heads": (
        "float[2,6,64] q, float[2,9,16] k, float[2,9,24] v",
        "y = Attention<q_num_heads=4, kv_num_heads=1>(q, k, v)",
    ),
    "causal": (
        "float[2,4,9,16] q, float[2,4,9,16] k, float[2,4,9,16] v",
        "y = Attention<is_causal=1>(q, k, v)",
    ),
    "boolean mask": (f"{HEADS}, bool[2,1,6,9] mask", "y = Attention<is_causal=1>(q, k, v, mask)"),
    "additive mask": (f"{HEADS}, float[6,9] mask", "y = Attention(q, k, v, mask)"),
    "past": (
        f"{HEADS}, {PAST}",
        "y, keys, values = Attention<is_causal=1>(q, k, v, , past_k, past_v)",
    ),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_the_attention_op(device, case, precision):
    inputs, body = CASES[case]
    model = parse(inputs, body, body.split(" = ")[0].replace(",", ""), opset=23)
    expected = onnx.reference.ReferenceEvaluator(model).run(None, random_inputs(model))
    steps = check(model, device, precision, expected=[x.astype(np.float32) for x in expected])
    assert ("attention" in steps) == (precision != "fp32")


@pytest.mark.parametrize("attributes", ["interleaved=0", "interleaved=1", "rotary_embedding_dim=8"])
def test_rotary_embedding(device, attributes):
    half = 4 if "dim" in attributes else 8
    body = f"y = RotaryEmbedding<num_heads=2, {attributes}>(x, cos, sin, positions)"
    model = parse(
        "float[2,3,32] x, int64[2,3] positions",
        body,
        weights=f"float[7,{half}] cos, float[7,{half}] sin",
        opset=23,
    )
    check(model, device, positions=np.int64([[0, 1, 2], [6, 4, 5]]))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("past", ["", ", past_k, past_v"])
@pytest.mark.parametrize(
    ("opset", "mask"),
    [
        (23, np.float32([[0], [3], [-np.inf], [0], [-2], [1]])),
        (23, np.bool_([[[[True]]], [[[False]]]])),
        (23, np.float32(2)),
        (24, np.float32(2)),
        (24, np.zeros((6, 1), np.float32)),
    ],
)
def test_a_mask_of_one_column_broadcasts_only_in_opset_23(device, opset, mask, past, precision):
    inputs = f"{HEADS}, {PAST}, {'bool' if mask.dtype == bool else 'float'}[] mask"
    model = parse(inputs, f"y = Attention(q, k, v, mask{past})", opset=opset)
    whole = np.broadcast_to(mask, (2, 4, 6, 14 if past else 9)).copy()
    if opset == 24 and mask.ndim:
        whole[..., 1:] = -np.inf
    feeds = random_inputs(model, mask=whole)
    expected = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    check(model, device, precision, expected=[expected[0].astype(np.float32)], mask=mask)
