"""Reshapes, transposes and rolls between layers take as few kernels as they can."""

import pytest

from tests import inspection
from tests.support import check, parse

SWAP = "Transpose<perm=[1,0,2]>"


def views(model):
    names = (line.partition(" = ")[2].partition("(")[0] for line in inspection.ir(model, "fold"))
    return [name for name in names if name in ("reshape", "transpose")]


def test_axes_that_are_merged_and_parted_again_are_not_copied(device):
    body = f"""t = Tanh(x) a = {SWAP}(t) b = Reshape(a, merged) c = Transpose<perm=[1,0]>(b)
        d = Reshape(c, parted) e = Transpose<perm=[2,1,0]>(d) y = Neg(e)"""
    model = parse("float[2,5,8] x", body, merged=[10, 8], parted=[8, 5, 2])
    assert check(model, device) == ["tanh neg"]
    assert views(model) == []


def test_a_reshape_that_cuts_across_axes_is_kept(device):
    body = f"a = {SWAP}(x) b = Reshape(a, recut) c = {SWAP}(b) y = Neg(c)"
    model = parse("float[2,3,8] x", body, recut=[2, 3, 8])
    assert check(model, device) == ["copy reshape transpose neg"]
    assert views(model) == ["transpose", "reshape", "transpose"]


def multi_head_attention(before, after, inputs="float[3,10,32] x"):
    """As PyTorch's layer spells it: tokens before the batch, and the batch merged with the heads."""
    heads = " ".join(
        f"{n}0 = MatMul(tokens, w{n}) {n}1 = Reshape({n}0, split) {n} = {SWAP}({n}1)" for n in "qkv"
    )
    body = f"""{before} {heads} kt = Transpose<perm=[0,2,1]>(k) r = MatMul(q, kt) s = Mul(r, scale)
        p = Softmax(s) o = MatMul(p, v) o1 = {SWAP}(o) o2 = Reshape(o1, rows) o3 = Gemm(o2, wo, bias)
        attended = Reshape(o3, whole) {after} sum = Add(x, back) y = LayerNormalization(sum, gain, bias)"""
    weights = ", ".join(f"float[32,32] w{n}" for n in "qkvo") + ", float[32] gain, float[32] bias"
    sizes = {"split": [10, 6, 16], "rows": [30, 32], "whole": [10, 3, 32]}
    return parse(inputs, body, weights=weights, scale=0.25, **sizes)


@pytest.mark.parametrize(
    "model",
    [
        multi_head_attention(f"tokens = {SWAP}(x)", f"back = {SWAP}(attended)"),
        multi_head_attention(
            "tokens = Identity(x)", "back = Identity(attended)", "float[10,3,32] x"
        ),
    ],
    ids=["batch first", "tokens first"],
)
def test_attention_with_tokens_before_the_batch_copies_nothing(device, model):
    steps = check(model, device, "fp16")
    assert "attention" in steps and "copy" not in steps[1:]


def windows(rolled="n", residual="x"):
    """A norm, and then a layer within shifted windows of 2x2 pixels."""

    def roll(x, axis, at, y):
        return f"""{y}0 = Slice({x}, {at}, four, {axis}) {y}1 = Slice({x}, zero, {at}, {axis})
            {y} = Concat<axis={1 + (axis == "two")}>({y}0, {y}1)"""

    swap = "Transpose<perm=[0,1,3,2,4,5]>"
    body = f"""n = LayerNormalization(x, gain, bias) {roll("n", "one", "one", "down")}
        {roll("down", "two", "one", "shifted")}
        a = Reshape({rolled}, split) b = {swap}(a) c = Reshape(b, rows) p = MatMul(c, w)
        d = Reshape(p, split) e = {swap}(d) f = Reshape(e, image) y = Add(f, {residual})"""
    sizes = {"split": [3, 2, 2, 2, 2, 16], "rows": [12, 4, 16], "image": [3, 4, 4, 16]}
    numbers = {"zero": [0], "one": [1], "two": [2], "four": [4]}
    weights = "float[16] gain, float[16] bias, float[16,16] w"
    return parse("float[3,4,4,16] x", body, weights=weights, **sizes, **numbers)


def test_a_norm_writes_its_rows_in_windows(device):
    assert check(windows(), device, "fp16")[:2] == ["layernorm mul add", "matmul add"]


def test_a_norm_that_is_read_twice_keeps_its_order(device):
    steps = check(windows(residual="n"), device, "fp16")
    assert steps[:2] == ["layernorm mul add", "copy"]


def test_rolls_and_a_window_partition_are_one_gather(device):
    steps = check(windows("shifted"), device, "fp16")
    assert steps == ["layernorm mul add", "gather", "matmul", "add"]


def test_a_roll_that_is_read_twice_is_kept(device):
    steps = check(windows("shifted", residual="down"), device, "fp16")
    assert steps[1:3] == ["concat", "gather"]


@pytest.mark.parametrize(
    ("pieces", "parted", "passes"),
    [("a, b", [2, 2, 12, 5, 6], 1), ("a, b, a", [2, 3, 12, 5, 6], 1), ("a, b", [2, 4, 6, 5, 6], 2)],
)
def test_a_concatenation_shuffles_its_channels_itself(device, pieces, parted, passes):
    channels = parted[1] * parted[2]
    body = f"""a = Conv(x, u) b = Conv(x, v) j = Concat<axis=1>({pieces}) p = Reshape(j, parted)
        t = Transpose<perm=[0,2,1,3,4]>(p) s = Reshape(t, whole) y = GlobalMaxPool(s)"""
    weights = "float[12,8,1,1] u, float[12,8,1,1] v"
    shapes = {"parted": parted, "whole": [2, channels, 5, 6]}
    steps = check(parse("float[2,8,5,6] x", body, weights=weights, **shapes), device, "fp16")
    assert len(steps[steps.index("concat") : -1]) == passes


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize(("channels", "gathers"), [(16, 1), (3, 2)])
def test_many_planes_are_padded_in_one_pass(device, mode, channels, gathers):
    body = f'y = Pad<mode="{mode}">(x, pads)'
    model = parse(f"float[1,{channels},7,9] x", body, pads=[0, 0, 2, 1, 0, 0, 3, 4])
    assert check(model, device) == ["gather"] * gathers


def test_a_pixel_shuffle_stays_channels_last_for_a_gather(device):
    body = """c = Conv(x, w) d = DepthToSpace<blocksize=2, mode="CRD">(c) r = Tanh(d)
        p = Pad<mode="reflect">(r, pads) y = Conv(p, v)"""
    weights = "float[64,8,1,1] w, float[8,16,3,3] v"
    model = parse("float[1,8,6,7] x", body, weights=weights, pads=[0, 0, 1, 1] * 2)
    lines = inspection.ir(model, "layout", precision="fp16")
    assert "order 0,2,1" in lines[["gather(" in line for line in lines].index(True) - 1]
    check(model, device, "fp16")
