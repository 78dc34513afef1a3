"""GroupQueryAttention and ONNX Runtime's own RotaryEmbedding."""

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests.support import (
    assert_close,
    check,
    dims,
    onnxruntime_session,
    parse,
    partitions,
    random_inputs,
)

ANGLES = np.outer(np.arange(16), 0.5 ** np.arange(8))
TABLES = {"cos": np.float32(np.cos(ANGLES)), "sin": np.float32(np.sin(ANGLES))}
# The new tokens, the rows of the past, and each sample's length with the new tokens.
STEPS = {
    "a prompt": (5, 0, [5, 5]),
    "a prompt into a buffer": (5, 12, [5, 5]),
    "a token": (1, 6, [7, 7]),
    "a token of a ragged batch": (1, 6, [7, 3]),
    "a token into a buffer": (1, 12, [4, 9]),
    "a later chunk": (3, 4, [7]),
}
# Attributes, and the operands that follow the total length.
OPTIONS = {
    "plain": ("", ""),
    "rotary": (", do_rotary=1", ", cos, sin"),
    "interleaved": (", do_rotary=1, rotary_interleaved=1", ", cos, sin"),
    "a window": (", local_window_size=3", ""),
    "softcap and scale": (", softcap=2.0, scale=0.7", ""),
    "smooth": (", smooth_softmax=1", ""),
    "sinks": ("", ', "", "", "", "", sink'),
    "a bias": ("", ', "", "", "", bias'),
}


def group_query(count, past, lengths, attributes="", later="", packed=False, **constants):
    batch, total = len(lengths), max(lengths)
    widths = {"q": 128} if packed else {"q": 64, "k": 32, "v": 32}
    inputs = [f"float[{batch},{count},{width}] {name}" for name, width in widths.items()]
    inputs += [f"float[{batch},2,{past},16] {name}" for name in ("keys", "values")]
    inputs += [f"int32[{batch}] last", f"float[{batch},4,{count},{total}] bias", "float[4] sink"]
    operands = 'q, "", ""' if packed else "q, k, v"
    body = f"""y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>(
        {operands}, keys, values, last, total{later})"""
    constants = TABLES | {"total": np.int32(total)} | constants
    model = parse(", ".join(inputs), body, "y new_keys new_values", **constants)
    return model, {"last": np.int32(lengths) - 1}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(device, step, option):
    model, given = group_query(*STEPS[step], *OPTIONS[option])
    check(model, device, **given)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("step", ["a prompt", "a token of a ragged batch"])
def test_packed_projections(device, step, precision):
    model, given = group_query(*STEPS[step], *OPTIONS["rotary"], packed=True)
    check(model, device, precision, **given)
    assert "attention" in [step["kind"] for step in partitions(model, precision="fp16")]


@pytest.mark.parametrize(
    ("step", "positions"), [("a token", [[9], [2]]), ("a later chunk", [[8, 9, 3]])]
)
def test_given_positions(device, step, positions):
    model, given = group_query(*STEPS[step], ", do_rotary=1", ", cos, sin, at", at=positions)
    check(model, device, **given)


@pytest.mark.parametrize(
    ("step", "positions"),
    [("a prompt", [[3, 1, 1, 2, 0], [7] * 5]), ("a token", [[9, 4], [2, 6]])],
    ids=["a prompt counts on from the first", "spare ones"],
)
def test_positions_that_are_not_all_read(device, step, positions):
    model, given = group_query(*STEPS[step], ", do_rotary=1", ", cos, sin, at", at=positions)
    check(model, device, **given)


@pytest.mark.parametrize("option", ["plain", "rotary", "a window"])
@pytest.mark.parametrize(
    "step", [(1, 7, [7, 3]), (5, 5, [5, 5]), (3, 12, [7])], ids=["token", "prompt", "chunk"]
)
def test_a_layer_that_shares_anothers_cache(device, step, option):
    model, given = group_query(*step, *OPTIONS[option])
    for info in model.graph.input[1:3]:
        info.type.tensor_type.shape.dim[1].dim_value = 0
    check(model, device, **given)


def test_a_bit_width_of_zero_is_no_quantisation(device):
    model, given = group_query(*STEPS["a token"], ", kv_cache_bit_width=0")
    check(model, device, **given)


def test_without_a_causal_mask(device):
    model, given = group_query(*STEPS["a prompt"], ", causal=0")
    check(model, device, **given)


def run(model, device, **given):
    with Session(model, device=device, precision="fp32", tune="off") as session:
        return session.run(random_inputs(model, **given))


def test_heads_are_normalised_before_they_turn(device):
    """ONNX Runtime's CPU refuses the weights, so it is given operands that are normalised already."""
    weight, arguments = np.linspace(0.5, 2, 16, dtype=np.float32), STEPS["a token"]
    later = ', cos, sin, "", "", "", "", "", weight, weight'
    model, given = group_query(*arguments, ", do_rotary=1", later, weight=weight)
    plain, _ = group_query(*arguments, *OPTIONS["rotary"])
    inputs = random_inputs(model, **given)

    def normalised(x):
        heads = x.reshape(-1, 16)
        return (heads / np.sqrt((heads**2).mean(1, keepdims=True) + 1e-6) * weight).reshape(x.shape)

    expected = run(plain, "cpu", **inputs | {name: normalised(inputs[name]) for name in "qk"})
    check(model, device, expected=expected.values(), **inputs)


@pytest.mark.parametrize("later", ["", ', "", "", "", "", "", "", "", "", "", valid'])
def test_a_padded_chunk_gives_what_it_gives_alone(device, later):
    past = 4 if later else 0
    padded, given = group_query(5, past, [past + 5], later=later, valid=np.int32([3]))
    alone, _ = group_query(3, past, [past + 3])
    inputs = random_inputs(padded, last=given["last"] - 2)
    shorter = {name: inputs[name][:, :3] for name in "qkv"} | {"bias": inputs["bias"][..., :3, :-2]}
    got, expected = run(padded, device, **inputs), run(alone, "cpu", **inputs | shorter)
    np.testing.assert_allclose(got["y"][:, :3], expected["y"], atol=1e-5)
    np.testing.assert_array_equal(got["new_keys"][:, :, :-2], expected["new_keys"])


@pytest.mark.parametrize("valid", [0, 2])
def test_padding_may_reach_past_the_rotary_table(device, valid):
    later = ', cos, sin, "", "", "", "", "", "", "", valid'
    model, given = group_query(4, 24, [16], ", do_rotary=1", later, valid=np.int32([valid]))
    inputs = random_inputs(model, **given)
    inputs["k"][:, valid:] = inputs["v"][:, valid:] = np.nan
    y, *caches = run(model, device, **inputs).values()
    expected_y, *expected = onnxruntime_session(model).run(None, inputs)
    assert_close([y[:, :valid], *caches], [expected_y[:, :valid], *expected], 1e-5)


def test_what_a_buffer_holds_past_its_tokens_is_never_read(device):
    model, given = group_query(1, 12, [4, 9])
    inputs = random_inputs(model, **given)
    expected = run(model, "cpu", **inputs)
    for name in ("keys", "values"):
        inputs[name][0, :, 3:] = inputs[name][1, :, 8:] = np.nan
    check(model, device, expected=expected.values(), **inputs)


@pytest.mark.parametrize("last", [-1, 7])
@pytest.mark.parametrize("step", ["a token", "a prompt"])
def test_a_length_out_of_range(device, step, last):
    model, _ = group_query(*STEPS[step])
    with pytest.raises(InputError, match=f"index {last} is out of range"):
        run(model, device, last=np.int32([4, last]))


@pytest.mark.parametrize(
    ("count", "past", "total", "valid"),
    [
        (1, 3, 20, None),
        (2, 0, 3, None),
        (4, 3, 5, None),
        (2, 3, 9, 2),
        (4, 16, 8, 5),
        (4, 16, 2, 3),
    ],
)
def test_lengths_that_disagree_with_the_cache(device, count, past, total, valid):
    later = ', "", "", "", "", "", "", "", "", "", valid' if valid else ""
    model, given = group_query(count, past, [total], later=later, valid=np.int32([valid or 0]))
    with pytest.raises(Exception, match=r"total_sequence_length|query_seqlens"):
        onnxruntime_session(model).run(None, random_inputs(model, **given))
    with pytest.raises(InputError, match="out of range"):
        run(model, device, **given)


def test_a_negative_position_is_reported_as_it_was_given(device):
    body = "y = com.microsoft.RotaryEmbedding(x, at, cos, sin)"
    model = parse("float[1,2,16] x, int64[1,2] at", body, **TABLES)
    with pytest.raises(InputError, match="index -1 is out of range for an axis of size 16"):
        run(model, device, at=np.int64([[-1, 0]]))


@pytest.mark.parametrize("positions", [[4], [[0, 1, 2], [7, 3, 15]]])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 32), "interleaved=0"),
        ((2, 3, 32), "interleaved=1"),
        ((2, 4, 3, 16), "interleaved=0"),
        ((2, 3, 48), "num_heads=2, rotary_embedding_dim=16"),
    ],
)
def test_rotary_embedding(device, shape, attributes, positions):
    body = f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    inputs = f"float[{dims(shape)}] x, int64[{dims(np.shape(positions))}] at"
    check(parse(inputs, body, **TABLES), device, at=np.int64(positions))
