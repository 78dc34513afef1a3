"""GroupQueryAttention with `sliding_window_cache`, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from onnx2cudnn import InputError, Session, UnsupportedError
from tests.importer.test_decoder_ops import TABLES, group_query
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse, random_inputs

WINDOW = 4
WINDOWED = f", local_window_size={WINDOW}, sliding_window_cache=1, do_rotary=1"
# The new tokens, the cache's rows, each sample's length with the new tokens, and its new ones.
STEPS = {
    "a short prompt": (3, 4, [3, 3], None),
    "a prompt past the window": (9, 4, [9, 9], None),
    "a token of a ragged batch": (1, 4, [2, 5, 11], None),
    "a token into spare rows": (1, 7, [4, 7, 8, 9, 12], None),
    "a chunk that evicts what it reads": (6, 6, [11], None),
    "padded chunks": (3, 5, [9, 2, 6], [3, 2, 1]),
}


def resident(tokens, capacity):
    period = capacity - WINDOW + 1
    return tokens - period * max(-(-(tokens - capacity) // period), 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step(device, precision, step):
    count, capacity, lengths, new = STEPS[step]
    later, counts = (
        (", cos, sin" + ', ""' * 7 + ", new", {"new": np.int32(new)}) if new else (", cos, sin", {})
    )
    model, given = group_query(count, capacity, lengths, WINDOWED, later, **counts)
    inputs = random_inputs(model, **given)
    y, *caches = onnxruntime_session(model).run(None, inputs)
    for sample, length in enumerate(lengths):
        added = new[sample] if new else count
        for name, cache in zip(("keys", "values"), caches, strict=True):
            cache[sample, :, resident(length, capacity) :] = 0
            inputs[name][sample, :, resident(length - added, capacity) :] = np.nan
    if new:  # whose padding has no defined output
        del model.graph.output[0]
        with Session(
            group_query(count, capacity, lengths, WINDOWED, later, **counts)[0],
            device=device,
            precision=precision,
        ) as session:
            is_token = np.arange(count) < np.array(new)[:, None]
            assert_close(session.run(inputs)["y"][is_token], y[is_token], TOLERANCES[precision])
    check(model, device, precision, expected=caches if new else [y, *caches], **inputs)


def layer(attributes):
    caches = "float[b,2,p,16] past_k, float[b,2,p,16] past_v"
    body = f"""y, present_k, present_v = com.microsoft.GroupQueryAttention<
        num_heads=4, kv_num_heads=2{attributes}>(x, "", "", past_k, past_v, last, total, cos, sin)"""
    inputs = f"float[b,t,128] x, {caches}, int32[b] last, int32 total"
    return parse(inputs, body, "y present_k present_v", **TABLES)


def feeds(x, start, end):
    return {"x": x[:, start:end], "last": np.int32([end - 1]), "total": np.array(end, np.int32)}


@pytest.mark.parametrize("prompt", [2, 6])
def test_a_state_steps_past_the_window(placement, prompt):
    x, empty = (
        np.random.default_rng(0).standard_normal((1, 14, 128), "f"),
        np.zeros((1, 2, 0, 16), "f"),
    )
    whole = onnxruntime_session(layer(f", local_window_size={WINDOW}, do_rotary=1"))
    expected = whole.run(None, feeds(x, 0, 14) | {"past_k": empty, "past_v": empty})[0]
    ends = [0, prompt, *range(prompt + 1, 11), 13, 14]
    session = Session(layer(WINDOWED), precision="fp32", tune="off", **placement)
    with session, session.state() as state:
        steps = [state.run(feeds(x, *span))["y"] for span in itertools.pairwise(ends)]
    assert_close(np.hstack(steps), expected, TOLERANCES["fp32"])


def test_a_state_steps_back_past_the_window_and_cannot_skip_ahead(placement):
    x = np.random.default_rng(0).standard_normal((1, 14, 128), "f")
    session = Session(layer(WINDOWED), precision="fp32", tune="off", **placement)
    with session, session.state() as state:
        expected = state.run(feeds(x, 0, 10))["y"][:, 7:8]
        assert_close(state.run(feeds(x, 7, 8))["y"], expected, TOLERANCES["fp32"])
        with pytest.raises(InputError, match="out of range"):
            state.run(feeds(x, 13, 14))


def test_plain_runs_grow_an_empty_cache_to_the_window(placement):
    x = np.random.default_rng(0).standard_normal((1, 9, 128), "f")
    caches = dict.fromkeys(("past_k", "past_v"), np.zeros((1, 2, 0, 16), "f"))
    whole = onnxruntime_session(layer(f", local_window_size={WINDOW}, do_rotary=1"))
    expected = whole.run(None, feeds(x, 0, 9) | caches)[0]
    with Session(layer(WINDOWED), precision="fp32", tune="off", **placement) as session:
        for start, end in itertools.pairwise([0, *range(2, 10)]):
            y, k, v = session.run(feeds(x, start, end) | caches).values()
            caches = {"past_k": k, "past_v": v}
            assert k.shape[2] == min(end, WINDOW)
            assert_close(y, expected[:, start:end], TOLERANCES["fp32"])


def test_a_state_refuses_a_window_of_fixed_size():
    model = layer(WINDOWED)
    for past in model.graph.input[1:3]:
        past.type.tensor_type.shape.dim[2].dim_value = WINDOW
    with pytest.raises(UnsupportedError, match=r"feed the caches to session\.run"):
        Session(model, device="cpu").state()


def test_a_cache_that_lacks_part_of_the_window_is_refused(device):
    model, given = group_query(1, WINDOW - 1, [9], WINDOWED, ", cos, sin")
    with Session(model, device=device) as session, pytest.raises(InputError, match="out of range"):
        session.run(random_inputs(model, **given))


def alternating(attributes):
    """A windowed layer and then a full one, with lengths from a mask, as the builder has Gemma 2."""
    caches = [f"{kind}{n}" for n in (0, 1) for kind in "kv"]
    pasts = ", ".join(f"float[b,2,{'p' if x[1] == '1' else 'w'},head] past_{x}" for x in caches)
    body = """n = ReduceSum<keepdims=0>(attention_mask, second) m = Sub(n, one) last = Cast<to=6>(m)
        size = Shape(attention_mask) end = Gather(size, one) total = Cast<to=6>(end)
        a0 = Gather(words, input_ids)"""
    for n, more in enumerate([f", local_window_size={WINDOW}{attributes}", ""]):
        body += f""" x{n} = MatMul(a{n}, w) a{n + 1}, present_k{n}, present_v{n} =
            com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1{more}>(
            x{n}, "", "", past_k{n}, past_v{n}, last, total, cos, sin)"""
    return parse(
        f"int64[b,t] input_ids, int64[b,total_length] attention_mask, {pasts}",
        body,
        " ".join(["a2", *(f"present_{x}" for x in caches)]),
        weights="float[20,64] words, float[64,128] w",
        **TABLES | {"second": [1], "one": 1},
    )


@pytest.mark.parametrize("is_prepared", [False, True])
def test_windowed_and_full_layers_in_one_state(placement, is_prepared):
    ids, plain = np.arange(12)[None] * 7 % 20, alternating("")
    empty = {x.name: np.zeros((1, 2, 0, 16), "f") for x in plain.graph.input[2:]}
    whole = {"input_ids": ids, "attention_mask": ids**0} | empty
    with Session(
        alternating(", sliding_window_cache=1"), precision="fp16", tune="off", **placement
    ) as session:
        if is_prepared:
            session.prepare({"input_ids": (1, (1, 4)), "attention_mask": (1, (1, 16))})
        with session.state() as state:
            steps = [
                state.run({"input_ids": ids[:, start:end], "attention_mask": ids[:, :end] ** 0})[
                    "a2"
                ]
                for start, end in itertools.pairwise([0, *range(2, 13)])
            ]
    assert_close(
        np.hstack(steps), onnxruntime_session(plain).run(None, whole)[0], TOLERANCES["fp16"]
    )
