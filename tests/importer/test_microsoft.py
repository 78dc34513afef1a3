"""The ops that ONNX Runtime's transformer optimiser leaves in models."""

import numpy as np
import pytest

from onnx2cudnn import InputError, UnsupportedError
from tests.support import check, onnxruntime_session, parse, partitions, primitives, random_inputs

KEPT = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = com.microsoft.Gelu(x) z = com.microsoft.BiasGelu(x, b)", "y z"),
        ("y = com.microsoft.FastGelu(x, b) z = com.microsoft.QuickGelu(x)", "y z"),
        ("y, m, d, z = com.microsoft.SkipLayerNormalization(x, s, g, b, b)", "y z"),
        ("y, m, d, z = com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, b)", "y z"),
        ("y, z = SimplifiedLayerNormalization<epsilon=0.01>(x, g)", "y z"),
        ("y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, s)", "y"),
        ("y = com.microsoft.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, s)", "y"),
    ],
)
def test_fused_layers(device, body, outputs):
    weights = "float[16] g, float[16] b"
    check(parse("float[2,5,16] x, float[2,5,16] s", body, outputs, weights=weights), device)


def test_layer_norm_in_an_opset_that_does_not_have_it(device):
    body = "y = LayerNormalization(x, g, g)"
    check(parse("float[2,5,16] x", body, weights="float[16] g", opset=11), device)


def test_embedding(device):
    body = "y, n, z = com.microsoft.EmbedLayerNormalization(ids, mask, w, p, s, g, b, mask)"
    weights = "float[9,16] w, float[7,16] p, float[2,16] s, float[16] g, float[16] b"
    model = parse("int32[2,5] ids, int32[2,5] mask", body, "y n z", weights=weights)
    check(model, device, ids=np.int32([[3, 1, 4, 1, 5], [8, 2, 6, 0, 0]]), mask=KEPT)


def attention(mask_shape, attributes=""):
    body = f"y = com.microsoft.Attention<num_heads=2{attributes}>(x, w, b, mask)"
    inputs = f"float[2,5,16] x, int32{list(mask_shape)} mask"
    return parse(inputs, body, weights="float[16,48] w, float[48] b")


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (KEPT, ""),
        (KEPT, ", unidirectional=1"),
        (np.int32([5, 3]), ", scale=0.2"),
        (np.int32([5, 3, 0, 5, 10, 0, 5, 10]), ", rotary_embedding_dim=0"),
        (np.int32([[1], [0]]), ""),
        (np.int32([5, 4, 0, 2]), ", qkv_hidden_sizes=[8,8,32]"),
        (KEPT[:, None] * np.tri(5, dtype=np.int32), ", mask_filter_value=-2.0"),
    ],
)
def test_attention_masks(device, mask, attributes):
    check(attention(mask.shape, attributes), device, mask=mask)


def test_attention_is_fused():
    assert "attention" in primitives(attention((2, 5)), precision="fp16")


def test_attention_with_a_past(device):
    body = 'y, z = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, "", past)'
    inputs = "float[2,3,16] x, float[2,2,2,4,8] past"
    check(parse(inputs, body, "y z", weights="float[16,48] w, float[48] b"), device)


@pytest.mark.parametrize(
    ("inputs", "arguments", "outputs"),
    [
        ("float[2,5,16] k, float[2,5,16] v, float[1,2,3,5] a", "b, mask, a", "y"),
        ("float[2,2,5,8] k, float[2,2,5,8] v", "b", "y"),
        ("float[2,3,16] k, float[2,3,16] v, float[2,2,2,8] p", 'b, mask, "", p, p', "y, pk, pv"),
    ],
)
def test_multi_head_attention(device, inputs, arguments, outputs):
    body = f"{outputs} = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, {arguments})"
    model = parse(
        f"float[2,3,16] q, {inputs}",
        body,
        outputs.replace(",", ""),
        weights="float[48] b",
        mask=KEPT,
    )
    check(model, device)


@pytest.mark.parametrize("keys", [2, 5])
def test_causal_attention_to_another_number_of_keys_is_refused(keys):
    body = "y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)"
    with pytest.raises(UnsupportedError, match="each query brings a key"):
        partitions(parse(f"float[2,3,16] q, float[2,{keys},16] k", body))


def expected_of(model, **given):
    return onnxruntime_session(model).run(None, random_inputs(model, **given))


@pytest.mark.parametrize("mask", [[5, 3, 0, 3, 6, 0, 5, 10], [2, 0, 3, 0, 5]])
def test_a_mask_of_lengths_and_offsets(device, mask):
    batch = len(mask) // 3
    body = 'y, k2, v2, scores = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, k, "", mask)'
    model = parse(
        f"float[{batch},3,16] q, float[{batch},5,16] k", body, "y scores", mask=np.int32(mask)
    )
    model.graph.output[1].type.tensor_type.elem_type = model.graph.input[
        0
    ].type.tensor_type.elem_type
    check(model, device)


def test_a_mask_for_the_longest_sequence_is_cut_to_the_tokens_so_far(device):
    def model(mask):
        body = "y, z = com.microsoft.Attention<num_heads=2>(x, w, b, mask, past)"
        inputs = "float[2,3,16] x, float[2,2,2,2,8] past"
        return parse(inputs, body, "y z", weights="float[16,48] w, float[48] b", mask=mask)

    mask = np.int32([[np.tri(7)], [np.eye(7)]])
    check(model(mask), device, expected=expected_of(model(mask[:, 0, 2:5, :5])))


@pytest.mark.parametrize("beams", [[[0] * 6], [[0] * 6, [0, 1, 1, 0, 0, 0]]])
def test_a_cache_that_keeps_its_length(device, beams):
    body = """y, pk, pv = com.microsoft.MultiHeadAttention<num_heads=2>(
        q, k, v, "", "", "", p, r, n, beams)"""
    inputs = "float[4,1,16] q, float[4,1,16] k, float[4,1,16] v, float[4,2,6,8] p, float[4,2,6,8] r"
    table = np.int32([beams] * (4 // len(beams)))
    check(parse(inputs, body, "y pk pv", n=np.int32([3]), beams=table), device)
    with pytest.raises(InputError, match="past_sequence_length 6 is out of range"):
        partitions(parse(inputs, body, "y pk pv", n=np.int32([6]), beams=table))


@pytest.mark.parametrize("turned", [0, 32])
def test_attention_with_rotary_embedding_and_a_shared_cache(device, turned):
    random = np.random.default_rng(0)
    half = (turned or 64) // 2
    angles = np.arange(5)[:, None] / 10000 ** (np.arange(half) / half)
    past = random.standard_normal((2, 1, 2, 6, 64), "f")
    constants = {
        "weights": "float[8,384] w, float[384] b",
        "cos": np.cos(angles).astype("f"),
        "sin": np.sin(angles).astype("f"),
        "at": [[2, 3, 4]],
        "pk": past[0, :, :, :2],
        "pv": past[1, :, :, :2],
        "past": past,
        "n": np.int32([2]),
    }
    rotary = f"RotaryEmbedding<num_heads=2, rotary_embedding_dim={turned}>"
    plain = f"""m = MatMul(x, w)  a = Add(m, b)  q, k, v = Split<axis=2, num_outputs=3>(a)
        rq = {rotary}(q, cos, sin, at)  rk = {rotary}(k, cos, sin, at)
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
            rq, rk, v, "", "", "", pk, pv)"""
    y, *cache = expected_of(parse("float[1,3,8] x", plain, "y keys values", opset=23, **constants))
    fused = f"""y, z = com.microsoft.Attention<num_heads=2, unidirectional=1, do_rotary=1,
        rotary_embedding_dim={turned}, past_present_share_buffer=1>(x, w, b, "", past, "", n)"""
    present = np.concatenate([cache, past[:, :, :, 5:]], 3)
    check(parse("float[1,3,8] x", fused, "y z", **constants), device, expected=[y, present])


@pytest.mark.parametrize(
    ("x", "scale", "attributes"),
    [("float16", "float", ""), ("float", "float16", ""), ("float", "float", "<stash_type=11>")],
)
@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_a_norm_gives_the_type_of_its_scale(device, op, x, scale, attributes):
    model = parse(f"{x}[5,16] x", f"y = {op}{attributes}(x, g)", weights=f"{scale}[16] g", opset=12)
    check(model, device, "fp32", tolerance=1e-5 if x == scale else 1e-3)
