import numpy as np
import pytest

import onnx2cudnn
from tests import inspection
from tests.support import (
    WITH_TF32,
    check,
    needs_ampere,
    onnxruntime_session,
    parse,
    partitions,
    primitives,
    random_inputs,
)

LOWEST = float(np.finfo(np.float32).min)


def attention(
    scores,
    *,
    queries=20,
    keys=20,
    width=32,
    heads=4,
    inputs="",
    weights_from="p",
    after="",
    **constants,
):
    """Projections, heads, `scores` (which goes from q and kt to s), softmax, and the product."""
    hidden = heads * width
    body = f"""
        q0 = MatMul(x, wq) q1 = Reshape(q0, split) q = Transpose<perm=[0,2,1,3]>(q1)
        k0 = MatMul(m, wk) k1 = Reshape(k0, split) kt = Transpose<perm=[0,2,3,1]>(k1)
        v0 = MatMul(m, wv) v1 = Reshape(v0, split) v = Transpose<perm=[0,2,1,3]>(v1)
        {scores} p = Softmax(s) {after} o = MatMul({weights_from}, v)
        o1 = Transpose<perm=[0,2,1,3]>(o) o2 = Reshape(o1, join) y = MatMul(o2, wo)"""
    return parse(
        f"float[2,{queries},{hidden}] x, float[2,{keys},{hidden}] m{inputs}",
        body,
        weights=", ".join(f"float[{hidden},{hidden}] w{name}" for name in "qkvo"),
        split=[0, 0, heads, width], join=[0, 0, hidden], scale=width**-0.5, root=width**-0.25, size=width**0.5,
        zero=0.0, one=1.0, **constants,
    )  # fmt: skip


def check_fused(model, device, precision="fp16", **inputs):
    steps = check(model, device, precision, **inputs)
    assert steps[steps.index("attention") + 1].startswith("matmul")
    report = partitions(model, device=device, precision=precision, prefer="cudnn", tune="off")
    assert [step["backend"] for step in report if step["kind"] == "attention"] == ["cudnn"]


SCALED = "r = MatMul(q, kt) t = Mul(r, scale)"
PLAIN = "r = MatMul(q, kt) s = Mul(r, scale)"


@pytest.mark.parametrize(
    "scores",
    [
        PLAIN,
        "r = MatMul(q, kt) s = Div(r, size)",
        "a = Mul(q, scale) s = MatMul(a, kt)",
        "a = Mul(scale, kt) s = MatMul(q, a)",
        "a = Mul(q, root) b = Mul(kt, root) s = MatMul(a, b)",
    ],
)
def test_the_scale_may_be_anywhere(device, scores):
    check_fused(attention(scores), device)
    assert {"mul softmax", "div softmax"} & set(check(attention(scores), device, "fp32"))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 37, 64), (197, 197, 64), (70, 5, 40), (33, 130, 128), (16, 48, 8), (9, 40, 256)],
)
def test_lengths_and_head_sizes(device, queries, keys, width, precision):
    check_fused(
        attention(PLAIN, queries=queries, keys=keys, width=width, heads=2), device, precision
    )


@pytest.mark.parametrize("precision", [WITH_TF32, "fp16"])
@pytest.mark.parametrize("width", [1, 12, 100])
def test_a_head_of_any_width_is_padded_and_fused(device, width, precision):
    assert "attention" in check(attention(PLAIN, width=width), device, precision)


@pytest.mark.parametrize(("width", "precision"), [(264, "fp16"), (136, "tf32"), (64, "fp32")])
def test_what_no_kernel_takes_runs_unfused(device, width, precision):
    steps = check(attention(SCALED + " s = Identity(t)", width=width), device, precision)
    assert any("softmax" in step for step in steps)


@needs_ampere
def test_attention_that_gives_an_index_keeps_clear_of_tf32(device):
    model = parse(
        "float[1,2,40,16] q, float[1,2,50,16] k, float[1,2,50,16] v",
        "a = Attention(q, k, v) y = Cast<to=7>(a)",
        opset=23,
    )
    inputs = random_inputs(model)
    inputs["v"] *= 20_000
    with onnx2cudnn.Session(model, device=device, precision="tf32") as session:
        (got,) = session.run(inputs).values()
        (step,) = (x for x in inspection.steps(session) if x.partition.kind == "attention")
    assert step.partition.exact
    assert np.abs(got - onnxruntime_session(model).run(None, inputs)[0]).max() <= 1


def padding(keys, *kept):
    return np.stack([np.isin(np.arange(keys), part) for part in kept])[:, None, None]


MASKS = {
    "additive": "f = Cast<to=1>(keep) g = Sub(one, f) h = Mul(g, fill) s = Add(t, h)",
    "chosen": "h = Where(keep, zero, fill) s = Add(h, t)",
    "replacing": "s = Where(keep, t, fill)",
}


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("second", [range(150, 157), []], ids=["left padded", "fully masked"])
def test_masks_give_what_the_graph_gives(device, mask, fill, second):
    if mask == "additive" and fill == -np.inf:
        mask = "chosen"  # zero times infinity would be NaN everywhere
    model = attention(
        f"{SCALED} {MASKS[mask]}", keys=157, inputs=", bool[2,1,1,157] keep", fill=fill
    )
    check_fused(model, device, keep=padding(157, range(90), second))


def test_the_guard_that_zeroes_empty_rows(device):
    guard = "bad = IsNaN(p) safe = Where(bad, zero, p)"
    model = attention(
        f"{SCALED} {MASKS['chosen']}",
        inputs=", bool[2,1,20,20] keep",
        after=guard,
        weights_from="safe",
        fill=-np.inf,
    )
    check_fused(model, device, keep=padding(20, range(3, 20), []) & np.tri(20, dtype=bool))


@pytest.mark.parametrize("length", [20, 150])
def test_a_constant_causal_mask_needs_no_memory(device, length):
    model = attention(
        f"{SCALED} {MASKS['replacing']}",
        queries=length,
        keys=length,
        keep=np.tri(length, dtype=bool),
        fill=LOWEST,
    )
    check_fused(model, device)
    assert "where" not in primitives(model, precision="fp16")


def test_a_softmax_that_the_version_converter_has_flattened(device):
    scores = f"{SCALED} whole = Shape(t) s = Flatten<axis=3>(t)"
    check_fused(attention(scores, after="w = Reshape(p, whole)", weights_from="w"), device)


def test_a_bias_for_each_head(device):
    check_fused(attention(f"{SCALED} s = Add(t, bias)", inputs=", float[4,20,20] bias"), device)


@pytest.mark.parametrize(
    "scores",
    [
        f"{SCALED} s = Sigmoid(t)",
        f"{SCALED} u = Add(t, gain) s = Tanh(u)",
        f"{SCALED} s = Mul(t, gain)",
        f"{SCALED} s = Where(keep, t, zero)",
    ],
)
def test_near_misses_stay_unfused_and_right(device, scores):
    model = attention(scores, inputs=", float[20] gain, bool[20] keep")
    assert "attention" not in check(model, device, "fp16")


TEMPERATURES = np.float32([0.1, 0.3, 0.02, 0.5]).reshape(4, 1, 1)


@pytest.mark.parametrize(
    "scores",
    [
        "r = MatMul(q, kt) s = Mul(each, r)",
        "r = MatMul(q, kt) t = Mul(r, scale) u = Div(t, each) s = Mul(u, each)",
        "r = MatMul(q, kt) t = Add(r, bias) s = Mul(t, each)",
    ],
)
def test_a_temperature_for_each_head(device, scores):
    model = attention(scores, inputs=", float[20,20] bias", each=TEMPERATURES)
    check_fused(model, device)


@pytest.mark.parametrize("last", [-0.5, 0, 1e-20])
def test_an_odd_temperature_stays_unfused_and_right(device, last):
    each = np.float32([0.1, 0.3, 0.02, last]).reshape(4, 1, 1)
    model = attention("r = MatMul(q, kt) s = Mul(r, each)", each=each)
    assert "attention" not in check(model, device, "fp16")


def test_temperatures_far_apart_do_not_wipe_out_a_heads_queries(device):
    each = np.float32([2.0**-12, 1, 1, 2.0**14]).reshape(4, 1, 1)
    model = fed_attention("r = MatMul(q, kt) s = Mul(r, each)", each=each)
    inputs = random_inputs(model)
    inputs["k"][:, 0] *= 1000
    inputs["q"][:, 1:] = 0
    check(model, device, "fp16", **inputs)


@pytest.mark.parametrize("bias", ["10,10", "4,10,10", "3,1,10,10", "2,1,1,1,10"])
def test_windows_as_a_further_batch_axis(device, bias):
    body = """kt = Transpose<perm=[0,1,2,4,3]>(k) r = MatMul(q, kt) t = Mul(r, scale)
        s = Add(t, bias) p = Softmax(s) y = MatMul(p, v)"""
    inputs = ", ".join(f"float[2,3,4,10,16] {name}" for name in "qkv") + f", float[{bias}] bias"
    assert "attention" in " ".join(check(parse(inputs, body, scale=0.25), device, "fp16"))


def test_keys_that_are_transposed_with_their_heads_in_the_batch(device):
    """PyTorch's dynamo exporter does so. Heads that share keys must still share their memory."""
    scores = f"""flat = Reshape(k4, merged) turned = Transpose<perm=[0,2,1]>(flat)
        keys = Reshape(turned, parted) {PLAIN.replace("kt", "keys")}"""
    model = fed_attention(
        scores, key_heads=2, scale=0.25, merged=[8, 12, 16], parted=[2, 4, 16, 12]
    )
    assert "attention" in check(model, device, "fp16")
    assert not any("expand" in line for line in inspection.ir(model, "fold", precision="fp16"))


def test_heads_merged_into_the_batch(device):
    body = """a = Reshape(q, flat) b = Reshape(k, flat) c = Reshape(v, flat) bt = Transpose<perm=[0,2,1]>(b)
              r = MatMul(a, bt) r4 = Reshape(r, square) t = Add(r4, mask) t3 = Reshape(t, flat)
              p = Softmax(t3) y = MatMul(p, c)"""
    inputs = ", ".join(f"float[2,3,16,16] {name}" for name in "qkv") + ", float[2,1,16,16] mask"
    assert "attention" in check(
        parse(inputs, body, flat=[6, 16, 16], square=[2, 3, 16, 16]), device, "fp16"
    )


def test_a_constant_mask_of_one_element(device):
    model = attention(f"{SCALED} s = Add(t, bias)", queries=1, keys=1, heads=1, bias=[[0.5]])
    assert "attention" in check(model, device, "fp16")


@pytest.mark.parametrize(
    ("scores", "inputs"),
    [
        ("s = Add(t, bias)", "float[1] bias"),
        ("s = Where(keep, t, fill)", "bool[2,1,20,1] keep"),
        ("u = Transpose<perm=[2,0,1]>(bias) s = Add(t, u)", "float[20,20,4] bias"),
        ("g = Tanh(bias) u = Transpose<perm=[0,2,1]>(g) s = Add(t, u)", "float[4,20,20] bias"),
    ],
)
def test_the_keys_of_a_mask_are_adjacent_for_cudnn(device, scores, inputs):
    model = attention(f"{SCALED} {scores}", inputs=f", {inputs}", fill=LOWEST)
    with onnx2cudnn.Session(model, device="cpu", precision="fp16", prefer="cudnn") as session:
        session.run(random_inputs(model))
        (step,) = (s for s in inspection.steps(session) if s.partition.kind == "attention")
    assert step.partition.anchor.inputs[3].layout.strides[3] == 1
    check_fused(model, device)


def fed_attention(scores, after="", weights_from="p", key_heads=4, **constants):
    """Queries, keys and values are inputs. Groups of query heads share `key_heads`."""
    repeated = " ".join(
        f"{x}5 = Unsqueeze({x}, two) {x}e = Expand({x}5, groups) {x}4 = Reshape({x}e, heads)"
        for x in "kv"
    )
    body = f"""{repeated} kt = Transpose<perm=[0,1,3,2]>(k4) {scores} p = Softmax(s) {after}
        y = MatMul({weights_from}, v4)"""
    inputs = f"float[2,4,12,16] q, float[2,{key_heads},12,16] k, float[2,{key_heads},12,16] v"
    groups = [2, key_heads, 4 // key_heads, 12, 16]
    return parse(inputs, body, two=[2], groups=groups, heads=[2, 4, 12, 16], zero=0.0, **constants)


POSITIONS = np.arange(12)
VISIBLE = {
    "by key": padding(12, range(9), range(5)),
    "by query": (POSITIONS < 9)[:, None],
    "by head and key": np.reshape([9, 10, 11, 12], (4, 1, 1)) > POSITIONS,
    "causal": np.tri(12, dtype=bool),
    "banded": abs(POSITIONS - POSITIONS[:, None]) < 3,
    "by query and key": np.outer(POSITIONS < 9, POSITIONS < 9),
}


@pytest.mark.parametrize(("key_heads", "fault"), [(4, np.nan), (2, np.inf)])
@pytest.mark.parametrize("mask", VISIBLE)
def test_what_a_where_hides_stays_hidden(device, mask, key_heads, fault):
    scores = f"{SCALED} s = Where(keep, t, fill)"
    model = fed_attention(scores, key_heads=key_heads, keep=VISIBLE[mask], fill=LOWEST, scale=0.25)
    inputs = random_inputs(model)
    inputs["k"][:, :, 10:, :] = fault
    inputs["q"][:, :, 11] = fault
    assert "attention" in check(model, device, "fp16", **inputs)


def test_hidden_keys_may_be_too_large_for_float16(device):
    scores = f"{SCALED} s = Where(keep, t, fill)"
    model = fed_attention(scores, keep=VISIBLE["by key"], fill=-np.inf, scale=0.25)
    inputs = random_inputs(model)
    inputs["k"][:, :, 10:] = 1e20
    assert "attention" in check(model, device, "fp16", **inputs)


def test_the_guard_zeroes_the_rows_of_nan_queries(device):
    guard = "bad = IsNaN(p) safe = Where(bad, zero, p)"
    model = fed_attention(PLAIN, guard, "safe", scale=0.25)
    inputs = random_inputs(model)
    inputs["q"][:, :, 3] = inputs["v"][0, 0, 5, 2] = np.nan
    assert "attention" in check(model, device, "fp16", **inputs)


@pytest.mark.parametrize(
    ("scores", "scale", "queries", "keys"),
    [
        ("a = Mul(q, scale) s = MatMul(a, kt)", 1 / 8, 5e4, 1e-4),
        ("a = Mul(q, scale) s = MatMul(a, kt)", 1e-7, 3e6, 1),
        ("a = Mul(kt, scale) s = MatMul(q, a)", 1e7, 1, 3e-8),
        (PLAIN, 1e-12, 5e5, 5e5),
    ],
)
def test_operands_may_fit_float16_only_once_scaled(device, scores, scale, queries, keys):
    model = fed_attention(scores, scale=scale)
    inputs = random_inputs(model)
    inputs["q"] *= queries
    inputs["k"] *= keys
    check(model, device, "fp16", **inputs)


def test_float32_scores_are_not_narrowed_to_suit_float16_values(device):
    body = """kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt) p = Softmax(s) h = Cast<to=10>(p)
        y = MatMul(h, v)"""
    model = parse("float[1,2,8,8] q, float[1,2,8,8] k, float16[1,2,8,8] v", body)
    inputs = random_inputs(model)
    check(model, device, tolerance=4e-3, q=inputs["q"] * 1e6, k=inputs["k"] / 1e6)


def left_padded(length, fill, padded):
    """A causal mask and one for padding. The first rows have only masked keys, some masked twice."""
    later = np.triu(np.full((length, length), fill, np.float32), 1)
    return later, np.float32(padding(length, range(padded), []) * fill)


@pytest.mark.parametrize("precision", [WITH_TF32, "fp16"])
@pytest.mark.parametrize("fill", [-1e9, -1e30, -1.1e38, LOWEST])
@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (1, 20), (300, 300)])
def test_a_key_that_is_masked_twice_has_no_weight(device, queries, keys, fill, precision):
    later, pad = left_padded(keys, fill, keys // 2)
    model = attention(
        f"{SCALED} u = Add(t, later) s = Add(u, pad)",
        queries=queries,
        keys=keys,
        inputs=f", float[2,1,1,{keys}] pad",
        later=later[:queries],
    )
    assert "attention" in check(model, device, precision, pad=pad)


@pytest.mark.parametrize("peak", [-1e12, LOWEST / 2, 1e30])
@pytest.mark.parametrize("is_constant", [False, True])
def test_huge_entries_that_are_one_step_apart_stay_apart(device, peak, is_constant):
    bias = np.full((2, 1, 1, 90), np.nextafter(np.float32(peak), np.float32(-np.inf)))
    bias[0, ..., 70:80] = bias[1, ..., 3] = peak
    given = {"bias": bias}
    declared = given if is_constant else {"inputs": ", float[2,1,1,90] bias"}
    model = attention(f"{SCALED} s = Add(t, bias)", keys=90, **declared)
    check_fused(model, device, **({} if is_constant else given))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("weights", ["p", "safe"], ids=["unguarded", "guarded"])
@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
def test_a_mask_that_overflows_hides_its_whole_row(device, queries, weights):
    model = attention(
        "r = MatMul(q, kt) h = Where(keep, zero, fill) t = Add(r, h) s = Mul(t, two)",
        queries=queries,
        width=8,
        inputs=", bool[2,1,1,20] keep",
        after="bad = IsNaN(p) safe = Where(bad, zero, p)",
        weights_from=weights,
        fill=LOWEST,
        two=2.0,
    )
    check_fused(model, device, keep=padding(20, range(9), []))


@pytest.mark.parametrize(("prefer", "is_prepared"), [("fastest", False), ("cudnn", True)])
def test_one_kernel_makes_a_mask_and_prepares_it_for_cudnn(prefer, is_prepared):
    model = attention(f"{SCALED} {MASKS['additive']}", inputs=", bool[2,1,1,20] keep", fill=LOWEST)
    steps = partitions(model, precision="fp16", prefer=prefer)
    (ops,) = (step["ops"] for step in steps if {"cast", "row_max"} & {*step["ops"]})
    assert {"cast", "mul"} <= {*ops} and ("row_max" in ops) == is_prepared
