"""The ops that ONNX Runtime's transformer optimiser leaves in models."""

import numpy as np
import pytest

from onnx2cudnn import UnsupportedError
from tests.support import check, parse, partitions, primitives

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
