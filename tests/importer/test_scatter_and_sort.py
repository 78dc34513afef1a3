"""Scatters, running totals, sorts, selections and the other ops with kernels of their own."""

import ml_dtypes
import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests.support import assert_close, check, dims, onnxruntime_session, parse

RANDOM = np.random.default_rng(3)
TYPE_NAMES = {"float32": "float", "float64": "double"}


def declared(name, array):
    return f"{TYPE_NAMES.get(array.dtype.name, array.dtype.name)}[{dims(array.shape)}] {name}"


def check_on(device, body, outputs="y", *, expected=None, constants=None, opset=21, **inputs):
    signature = ", ".join(declared(*entry) for entry in inputs.items())
    model = parse(signature, body, outputs, opset=opset, **constants or {})
    return check(model, device, expected=expected, **inputs)


@pytest.mark.parametrize(
    ("dtype", "reduction", "combine"),
    [
        (np.float32, "add", np.add),
        (np.float64, "min", np.minimum),
        (np.float16, "add", np.add),
        (ml_dtypes.bfloat16, "max", np.maximum),
        (np.int8, "add", np.add),
        (np.int16, "mul", np.multiply),
        (np.int64, "add", np.add),
        (np.bool_, "max", np.maximum),
    ],
)
def test_scatter_combines_updates_that_collide(device, dtype, reduction, combine):
    x, updates = (RANDOM.integers(-2, 3, shape).astype(dtype) for shape in ((5, 7), (5, 300)))
    indices, expected = RANDOM.integers(-7, 6, updates.shape), x.copy()
    combine.at(expected, (np.arange(5)[:, None], indices), updates)
    body = f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)'
    check_on(device, body, expected=[expected], x=x, i=indices, u=updates)


def test_scatter_writes_slices_into_a_channels_last_tensor(device):
    model = parse(
        "float[2,8,5,5] x, float[2,3,3] u",
        "c = Conv(x, w) y = ScatterND(c, i, u)",
        weights="float[8,8,3,3] w",
        i=[[1, -1], [0, 2]],
    )
    check(model, device)


@pytest.mark.parametrize("index", [4, -5, 1 << 40])
@pytest.mark.parametrize(
    "body", ["y = ScatterND(x, i, u)", 'y = ScatterElements<reduction="add">(x, i, u)']
)
def test_scatter_refuses_an_index_out_of_range(device, body, index):
    inputs = {"x": np.ones((4, 1), np.float32), "u": np.zeros((1, 1), np.float32)}
    with Session(parse("float[4,1] x, int64[1,1] i, float[1,1] u", body), device=device) as session:
        with pytest.raises(InputError, match=f"index {index} is out of range"):
            session.run(inputs | {"i": [[index]]})
        assert session.run(inputs | {"i": [[3]]})["y"].sum() == (4 if "add" in body else 3)


@pytest.mark.parametrize(
    ("shape", "axis", "attributes"),
    [
        ("3,1,5", 1, "exclusive=1"),
        ("2,2500,3", 1, "reverse=1, exclusive=1"),
        ("200000", 0, "reverse=0"),
    ],
)
def test_running_sums_of_any_length(device, shape, axis, attributes):
    check(parse(f"int64[{shape}] x", f"y = CumSum<{attributes}>(x, axis)", axis=axis), device)


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest"),
    [
        ("3,16", 1, 16, 1),
        ("2,17,3", 1, 5, 0),
        ("2,5000", -1, 4000, 1),
        ("1", 0, 1, 1),
        ("3,257", 1, 257, 0),
        ("2,3000,3", 1, 1, 1),
        ("2,16390", 1, 300, 0),
        ("1,300000", 1, 1024, 1),
    ],
)
def test_top_k_keeps_ties_in_order(device, shape, axis, k, largest):
    body = f"y, i = TopK<axis={axis}, largest={largest}>(x, k)"
    check(parse(f"int32[{shape}] x", body, "y i", k=[k]), device)


def test_top_k_counts_nan_as_the_largest(device):
    x = np.float16([1, np.nan, np.inf, -1, np.nan] * 4)
    expected = [np.int64([1, 4, 6, 9, 11, 14, 16, 19, 2])]
    check_on(device, "y, i = TopK(x, k)", "i", expected=expected, constants={"k": [9]}, x=x)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint32, np.int8])
def test_a_few_of_a_long_row_come_as_a_sort_would_give_them(device, dtype, largest):
    x = (RANDOM.standard_normal((2, 40000)) * 40).astype(np.int64).astype(dtype)
    if x.dtype.kind == "f":
        x[0] /= 7
        x[0, [5, 20000, 39999, 7, 8]] = np.nan, -np.nan, np.inf, -np.inf, np.nan
        x[1] = np.where(x[1] > 0, 0.0, -0.0)
    keys = np.nan_to_num(x.astype(np.float64), nan=np.inf, posinf=1e300, neginf=-1e300)
    expected = [np.argsort(-keys if largest else keys, 1, "stable")[:, :100]]
    body = f"y, i = TopK<largest={largest}>(x, k)"
    check_on(device, body, "i", expected=expected, constants={"k": [100]}, x=x)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_selections_of_none_some_and_all(device, share):
    body = "y = NonZero(m) f = Reshape(m, flat) z = Compress(x, f)"
    mask, x = RANDOM.random((3, 700)) < share, RANDOM.random((3, 700), np.float32)
    check_on(device, body, "y z", constants={"flat": [-1]}, m=mask, x=x)


@pytest.mark.parametrize("attributes", ["sorted=0", "axis=0", "axis=1, sorted=0"])
def test_unique(device, attributes):
    x = RANDOM.integers(0, 3, (40, 3))
    check_on(device, f"y, i, j, n = Unique<{attributes}>(x)", "y i j n", x=x)


@pytest.mark.parametrize(
    ("centred", "most", "least_score"), [(0, 1000, 0.2), (1, 7, 0.0), (0, 5, 2.0)]
)
def test_non_max_suppression(device, centred, most, least_score):
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least)"
    constants = {"most": [most], "overlap": [0.4], "least": [least_score]}
    boxes, scores = RANDOM.random((2, 600, 4), np.float32), RANDOM.random((2, 3, 600), np.float32)
    steps = check_on(device, body, constants=constants, boxes=boxes, scores=scores)
    assert len(steps) <= 3


def test_suppression_among_many_boxes_breaks_ties_by_position(device):
    boxes = RANDOM.random((1, 5000, 4), np.float32)
    scores = RANDOM.integers(0, 20, (1, 2, 5000)).astype(np.float32)
    body, constants = f"y = {SUPPRESSION}", {"most": [40], "overlap": [0.5]}
    check_on(device, body, constants=constants, boxes=boxes, scores=scores)


SUPPRESSION = "NonMaxSuppression(boxes, scores, most, overlap)"
SELECTIONS = {  # each with how many of its sorts and suppressions have different operands
    "suppression": (f"y = {SUPPRESSION}", 0, 1),
    "two in a row": (
        f"a = {SUPPRESSION} low = Neg(scores) "
        "b = NonMaxSuppression(boxes, low, most, overlap) y = Concat<axis=0>(a, b)",
        0,
        2,
    ),
    "two in a branch": (
        f"""y = If(yes) <then_branch = t () => (int64[?,3] c) {{
            a = {SUPPRESSION} low = Neg(scores)
            b = NonMaxSuppression(boxes, low, most, overlap) c = Concat<axis=0>(a, b) }},
        else_branch = e () => (int64[?,3] d) {{ d = {SUPPRESSION} }}>""",
        0,
        2,
    ),
    "unique": ("m = Mul(scores, many) r = Round(m) y, first, inverse = Unique(r)", 1, 0),
}


def selection(name, count):
    signature = f"float[2,{count},4] boxes, float[2,3,{count}] scores"
    return parse(signature, SELECTIONS[name][0], most=[50], overlap=[0.4], yes=True, many=40.0)


def detections(count):
    shapes = {"boxes": (2, count, 4), "scores": (2, 3, count)}
    return {name: RANDOM.random(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", SELECTIONS)
def test_nothing_is_sorted_again_once_the_host_has_the_count(device, name):
    steps = check(selection(name, 200), device, **detections(200))
    assert (steps.count("sort"), steps.count("suppress")) == SELECTIONS[name][1:]


@pytest.mark.parametrize("tune", ["off", "quick"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_take_changing_shapes(placement, name, tune):
    model = selection(name, "count")
    oracle = onnxruntime_session(model)
    with Session(model, tune=tune, **placement) as session:
        for count in (60, 60, 7, 1, 33, 0, 34, 60, 35, 2):
            inputs = detections(count)
            assert_close([*session.run(inputs).values()], oracle.run(None, inputs), 0)
        assert session.report({"boxes": (2, 35, 4), "scores": (2, 3, 35)}).to_dict()["partitions"]


def test_bit_cast_keeps_every_pattern(device):
    bits = np.arange(1 << 16).astype(np.uint16).reshape(256, 256)
    body = "h = BitCast<to=10>(x) t = Transpose(h) y = BitCast<to=5>(t)"
    check_on(device, body, expected=[bits.T.view(np.int16)], opset=26, x=bits)


def test_determinant_pivots_and_meets_singular_matrices(device):
    x = RANDOM.standard_normal((3, 6, 6), np.float32)
    x[0, 0, 0], x[1, :, 2] = 0, 0
    check_on(device, "y = Det(x)", x=x)


@pytest.mark.parametrize("mode", ["IDF", "TFIDF"])
def test_ngram_weights_are_in_the_order_of_the_pool(device, mode):
    body = f"""y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=1,
        max_skip_count=0, ngram_counts=[0], ngram_indexes=[3,0,1], pool_int64s=[1,2,3],
        weights=[1.0,10.0,100.0]>(x)"""
    check(parse("int64[6] x", body), device, x=np.int64([1, 1, 2, 3, 3, 3]))
