"""Gathered and sampled values that are computed where they are read."""

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests.support import assert_close, check, onnxruntime_session, parse, partitions

random = np.random.default_rng(0)


def bags(tables, width, reduction="ReduceSum"):
    """A recommender's start: a bag of rows from each table, stacked beside a dense feature."""
    body = "".join(
        f"i{n} = Gather<axis=1>(ids, n{n}) g{n} = Gather(t{n}, i{n}) r{n} = {reduction}(g{n}, one) s{n} = Tanh(r{n}) "
        for n in range(tables)
    )
    pieces = ", ".join(f"s{n}" for n in range(tables))
    return parse(
        f"float[n,1,{width}] dense, int64[n,{tables},5] ids",
        f"{body} c = Concat<axis=1>(dense, {pieces}) y = Relu(c)",
        weights=", ".join(f"float[11,{width}] t{n}" for n in range(tables)),
        one=[1],
        **{f"n{n}": n for n in range(tables)},
    )


def bag_feeds(batch, tables, width):
    return {
        "dense": random.standard_normal((batch, 1, width), "f"),
        "ids": random.integers(-11, 11, (batch, tables, 5)),
    }


@pytest.mark.parametrize(
    "reduction", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"]
)
@pytest.mark.parametrize("width", [16, 7])
def test_many_tables_are_one_launch(device, reduction, width):
    (step,) = check(bags(4, width, reduction), device, **bag_feeds(9, 4, width))
    assert step.count("gather") == 4


def test_each_batch_of_a_range(placement):
    with Session(model := bags(3, 16), **placement) as session:
        session.prepare({"dense": ((3, 8), 1, 16), "ids": ((3, 8), 3, 5)})
        for feeds in (bag_feeds(batch, 3, 16) for batch in (3, 8, 5, 7)):
            assert_close(
                session.run(feeds)["y"], onnxruntime_session(model).run(None, feeds)[0], 1e-5
            )
        feeds["ids"][2, 1, 4] = 11
        with pytest.raises(InputError, match="out of range"):
            session.run(feeds)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_samples_of_several_scales_are_weighted_and_summed_as_they_are_taken(device, precision):
    model = parse(
        "float[2,16,9,7] large, float[2,16,4,3] small, float[2,21,4,2] p, float[2,21,4,2] q, float[2,1,21,8] weights",
        """a = GridSample(large, p) b = GridSample(small, q) c = Unsqueeze(a, three) d = Unsqueeze(b, three)
        e = Concat<axis=3>(c, d) f = Reshape(e, flat) m = Mul(f, weights) y = ReduceSum<keepdims=0>(m, three)""",
        three=[3],
        flat=[0, 0, 0, -1],
    )
    (step,) = (step for step in check(model, device, precision) if "sample" in step)
    assert step.count("sample") == 2 and "reduce_sum" in step


@pytest.mark.parametrize(
    ("shape", "stored"), [([6, 2, 8], "6,2,8"), ([3, 32], "3,32"), ([48, 2], "48,2")]
)
def test_a_gather_is_read_through_a_reshape(device, shape, stored):
    model = parse(
        f"float[6,20] x, int64[6,16] i, float[{stored}] z",
        "g = GatherElements<axis=1>(x, i) h = Neg(g) r = Reshape(h, shape) y = Max(r, z)",
        shape=shape,
    )
    (step,) = check(model, device, i=random.integers(20, size=(6, 16)))
    assert step.startswith("gather")


@pytest.mark.parametrize(
    "body",
    [
        "g = Gather(t, i) s = ReduceSum(g, one) y = Add(g, s)",
        "g = Gather(t, i) y = ReduceSum(g, last)",
        "g = Gather(t, i) u = Unsqueeze(g, one) e = Expand(u, wide) y = ReduceSum(e, one)",
    ],
    ids=["read twice", "summed along the table's rows", "repeated"],
)
def test_what_would_be_slower_is_stored(device, body):
    model = parse(
        "int64[6,5] i", body, weights="float[11,16] t", one=[1], last=[-1], wide=[1, 3, 1, 1]
    )
    assert check(model, device, i=random.integers(11, size=(6, 5)))[0] == "gather"


def test_an_image_is_padded_as_it_is_cut_into_windows(device):
    body = """p = Pad(x, pads) s = Reshape(p, split) t = Transpose<perm=[0,1,3,2,4,5]>(s)
        r = Reshape(t, windows) y = MatMul(r, w)"""
    model = parse(
        "float[2,7,5,16] x", body, weights="float[16,32] w",
        pads=[0, 0, 0, 0, 0, 2, 1, 0], split=[0, 3, 3, 2, 3, 16], windows=[-1, 9, 16],
    )  # fmt: skip
    assert check(model, device) == ["pad reshape transpose copy", "matmul"]


@pytest.mark.parametrize(("mode", "count"), [("linear", 1), ("cubic", 2)])
def test_both_axes_of_a_resize_are_one_launch_if_taps_are_few(device, mode, count):
    model = parse("float[2,8,5,7] x", f'y = Resize<mode="{mode}">(x, "", by)', by=[1, 1, 2.5, 2])
    assert len(check(model, device)) == count


def test_a_bad_index_is_reported_though_a_slice_drops_its_row(device):
    body = "g = Gather(t, i) s = Slice(g, first, two) y = Neg(s)"
    model = parse("int64[4] i", body, weights="float[5,8] t", first=[0], two=[2])
    with Session(model, device=device) as session, pytest.raises(InputError, match="out of range"):
        session.run({"i": np.array([0, 1, 2, 5])})


@pytest.mark.parametrize("last", [299, -300, 300], ids=["in range", "from the end", "out of range"])
def test_constant_indices_keep_their_meaning(device, last):
    indices = np.broadcast_to([[7, 256, last], [0, 255, 1]], (40, 2, 3))
    model = parse("float[40,2,300] x", "y = GatherElements<axis=2>(x, i)", i=indices)
    if last < 300:
        check(model, device)
        return
    with Session(model, device=device) as session, pytest.raises(InputError, match="out of range"):
        session.run({"x": np.zeros((40, 2, 300), "f")})


def test_long_rows_of_an_odd_length(device):
    body = "s = Slice(x, first, end, one) y = Add(s, b)"
    model = parse(
        "float[1051,1008] x", body, weights="float[1001] b", first=[0], end=[1001], one=[1]
    )
    check(model, device)


@pytest.mark.parametrize(("channels", "side"), [(3, 14), (300, 1)])
def test_deep_patches_are_padded_for_tensor_cores(device, channels, side):
    model = parse(
        f"float[2,{channels},28,14] x",
        f"y = Conv<strides=[{side},{side}]>(x, w)",
        weights=f"float[16,{channels},{side},{side}] w",
    )
    check(model, device, "fp16")
    (conv,) = (step for step in partitions(model, precision="fp16") if step["kind"] == "conv")
    assert conv["input_shapes"][1] == [16, channels * side**2 + 4, 1, 1]
