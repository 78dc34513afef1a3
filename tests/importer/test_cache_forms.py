"""KV caches that are quantised or paged, and positions along three axes."""

import ml_dtypes
import numpy as np
import pytest

from onnx2cudnn import InputError, ModelError, Session
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse

HEADS, KEY_HEADS, HEAD, PAGE = 4, 2, 16, 4
PACKED = (HEADS + 2 * KEY_HEADS) * HEAD
COUNTS = f"num_heads={HEADS}, kv_num_heads={KEY_HEADS}"
_ANGLES = np.outer(np.arange(40), 0.5 ** np.arange(HEAD // 2))
TABLES = {"cos": np.float32(np.cos(_ANGLES)), "sin": np.float32(np.sin(_ANGLES))}
random = np.random.default_rng(0)


def normal(*shape):
    return np.float32(random.standard_normal(shape))


def grouped(cache="float", width=HEAD, attributes="", operands="", **constants):
    pasts = ", ".join(f"{cache}[n,{KEY_HEADS},past,{width}] past_{x}" for x in "kv")
    body = f"""y, present_k, present_v = com.microsoft.GroupQueryAttention<{COUNTS}, do_rotary=1{attributes}>(
        x, , , past_k, past_v, last, total, cos, sin{operands})"""
    inputs = f"float[n,t,{PACKED}] x, {pasts}, int32[n] last, int32 total"
    return parse(inputs, body, "y present_k present_v", **TABLES, **constants)


def step(x, seen):
    total = seen + x.shape[1]
    return {"x": x, "last": np.full(len(x), total - 1, "i"), "total": np.array(total, "i")}


def quantised(cache, bits, kind):
    scale = np.float32(random.uniform(2, 4, (KEY_HEADS, 1, HEAD)) / 2 ** (bits - 1))
    scale = scale if kind == "PER_CHANNEL" else scale[0, 0, :1]
    attributes = f', kv_cache_bit_width={bits}, k_quant_type="{kind}", v_quant_type="{kind}"'
    return grouped(cache, HEAD * bits // 8, attributes, ", , , , scale, scale", scale=scale)


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("cache", "bits"), [("int8", 8), ("uint8", 4)])
def test_a_quantised_cache_plainly_and_in_a_state(placement, cache, bits, kind):
    model, seen = quantised(cache, bits, kind), 0
    oracle, empty = onnxruntime_session(model), np.zeros((2, KEY_HEADS, 0, HEAD * bits // 8), cache)
    pasts = {"past_k": empty, "past_v": empty}
    with Session(model, precision="fp32", **placement) as session, session.state() as state:
        for count in 5, 1, 1, 1:
            given, seen = step(normal(2, count, PACKED), seen), seen + count
            expected = oracle.run(None, given | pasts)
            assert_close([*session.run(given | pasts).values()], expected, TOLERANCES["fp32"])
            assert_close(state.run(given)["y"], expected[0], TOLERANCES["fp32"])
            pasts = dict(zip(pasts, expected[1:], strict=True))


def test_a_cache_of_float8(device):
    attributes = ', k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR"'
    model = grouped("float8e4m3fn", HEAD, attributes, ", , , , scale, scale", scale=[0.5])
    x, codes = normal(1, 1, PACKED), normal(1, KEY_HEADS, 3, HEAD).astype(ml_dtypes.float8_e4m3fn)
    with Session(model, device=device, precision="fp32") as session:
        y, *present = session.run(step(x, 3) | {"past_k": codes, "past_v": codes}).values()
    past = np.float32(codes) / 2
    _, *exact = onnxruntime_session(grouped()).run(
        None, step(x, 3) | {"past_k": past, "past_v": past}
    )
    for got, wanted in zip(present, exact, strict=True):
        assert_close(got, (2 * wanted).astype(codes.dtype), 0)
    half = HEAD // 2
    q = x[0, 0, : HEADS * HEAD].reshape(HEADS, HEAD)
    q = q * np.tile(TABLES["cos"][3], 2) + np.hstack([-q[:, half:], q[:, :half]]) * np.tile(
        TABLES["sin"][3], 2
    )
    k, v = (np.float32(each[0]).repeat(2, 0) / 2 for each in present)
    weights = np.exp(np.einsum("hd,htd->ht", q, k) / HEAD**0.5)
    expected = np.einsum("ht,htd->hd", weights / weights.sum(1, keepdims=True), v)
    assert_close(y, expected.reshape(y.shape), TOLERANCES["fp32"])


def test_a_cache_of_codes_needs_its_scale():
    empty = np.zeros((1, KEY_HEADS, 0, HEAD), "b")
    refusal = pytest.raises(ModelError, match="a cache of int8 does not suit")
    with Session(grouped("int8"), device="cpu") as session, refusal:
        session.run(step(normal(1, 2, PACKED), 0) | {"past_k": empty, "past_v": empty})


def paged(attributes="", operands="", inputs="", **constants):
    caches = ", ".join(f"float[pages,{PAGE},{KEY_HEADS},{HEAD}] past_{x}" for x in "kv")
    body = f"""y, present_k, present_v = com.microsoft.PagedAttention<{COUNTS}, do_rotary=1{attributes}>(
        x, , , past_k, past_v, bounds, seen, table, cos, sin{operands})"""
    inputs = (
        f"float[t,{PACKED}] x, {caches}, int32[m] bounds, int32[n] seen, int32[n,p] table{inputs}"
    )
    return parse(inputs, body, "y present_k present_v", **TABLES, **constants)


TABLE = np.int32([[7, 2, 5], [0, 6, -1], [3, 1, 4]])
POOL = np.full((8, PAGE, KEY_HEADS, HEAD), np.nan, "f")
VARIANTS = {
    "plain": ("", "", "", {}),
    "a window and a cap": (", local_window_size=3, softcap=2.0", "", "", {}),
    "sinks": ("", ", , , sinks", ", , sinks", {"sinks": normal(HEADS)}),
    "a bound on new tokens": ("", "", ", , , , , , , most", {"most": np.int32([6, 0])}),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", VARIANTS)
def test_paged_sequences_each_get_what_they_get_alone(placement, case, precision):
    attributes, theirs, ours, constants = VARIANTS[case]
    texts, empty = normal(3, 12, PACKED), np.zeros((1, KEY_HEADS, 0, HEAD), "f")
    oracle = onnxruntime_session(grouped(attributes=attributes, operands=theirs, **constants))
    pasts = {"past_k": empty, "past_v": empty}
    alone = [oracle.run(None, step(text[None], 0) | pasts)[0][0] for text in texts]
    seen, fed = np.zeros(3, "i"), {"past_k": POOL, "past_v": POOL}
    model = paged(attributes, ours, **constants)
    with Session(model, precision=precision, **placement) as session, session.state() as state:
        for counts in [5, 2, 0], [1, 1, 6], [1, 0, 1], [1, 1, 1], [4, 3, 4]:
            parts = [slice(start, start + n) for start, n in zip(seen, counts, strict=True)]
            x, expected = (
                np.vstack([*map(np.ndarray.__getitem__, each, parts)]) for each in (texts, alone)
            )
            given = {
                "x": x,
                "bounds": np.cumsum([0, *counts], dtype="i"),
                "seen": seen,
                "table": TABLE,
            }
            assert_close(state.run(given | fed)["y"], expected, TOLERANCES[precision])
            seen, fed = seen + np.int32(counts), {}


def paged_step(count, seen=0):
    lengths = {"bounds": np.int32([0, count]), "seen": np.int32([seen]), "table": TABLE[:1]}
    return {
        "x": normal(count, PACKED),
        "past_k": np.zeros_like(POOL),
        "past_v": np.zeros_like(POOL),
    } | lengths


def test_a_slot_mapping_says_where_tokens_are_written(device):
    model, given = paged(operands=", slots", inputs=", int32[t] slots"), paged_step(3)
    with Session(model, device=device, precision="fp32") as session:
        values = session.run(given | {"slots": np.int32([28, -1, 30])})["present_v"]
    expected = np.zeros((8 * PAGE, KEY_HEADS * HEAD), "f")
    expected[[28, 30]] = given["x"][[0, 2], -KEY_HEADS * HEAD :]
    assert_close(values, expected.reshape(POOL.shape), 0)


@pytest.mark.parametrize(("count", "seen"), [(3, 10), (3, -1), (7, 0)])
def test_tokens_beyond_their_pages_or_their_bound(device, count, seen):
    model = paged(operands=", , , , , , , most", most=np.int32([6, 0]))
    with Session(model, device=device) as session, pytest.raises(InputError):
        session.run(paged_step(count, seen))


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ("2,5,64", "mrope_section=[2,3,3], num_heads=4"),
        ("2,4,5,16", "mrope_section=[4,2,2], mrope_layout=1, interleaved=1"),
        ("2,5,64", "mrope_section=[5,1,2], mrope_layout=1, num_heads=2, rotary_embedding_dim=16, scale=0.5"),
    ],
)  # fmt: skip
def test_positions_along_three_axes(device, shape, attributes):
    body = f"y = com.microsoft.MRotaryEmbedding<{attributes}>(x, positions, cos, sin)"
    model = parse(f"float[{shape}] x, int64[3,2,5] positions", body, **TABLES)
    check(model, device, positions=random.integers(40, size=(3, 2, 5)))
