import collections
import warnings

import pytest

from onnx2cudnn import Batcher, Session
from onnx2cudnn._compile.analysis.independence import analyse
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._ir.types import FLOAT32, TensorType
from onnx2cudnn._serving.admission import likely_signature
from tests.fuzzing import batched
from tests.support import parse, real_model

CONSTANTS = {
    **{"zero": 0, "one": 1, "four": 4, "half": 0.5, "two": 2.0},
    **{
        "first": [0],
        "second": [1],
        "third": [2],
        "last": [-1],
        "never": [-(2**62)],
        "end": [2**62],
    },
    **{"by_four": [-1, 4], "origin": [[0]], "filler": [[9.0]]},
}
WEIGHTS = "float[1,8,4] w, float[1,8,2] r, float[64,4] table"
# What every graph below may use, beside x[n,t,4].
PRELUDE = """
    shape = Shape(x) n = Gather(shape, zero) t = Gather(shape, one) rows = Range(zero, n, one)
    time_major = Transpose<perm=[1,0,2]>(x) flat = Reshape(x, by_four)
    keys = ReduceSum<keepdims=0>(x, third) best = ArgMax<axis=1, keepdims=0>(keys)
"""
PAIRS = "a = Unsqueeze({}, second) b = Unsqueeze(best, second) at = Concat<axis=1>(a, b)"
LOOP = (
    """y = Loop<body=g (int64 i, bool c, s) => (bool d, z) {{ d = Identity(c) {} }}>({}, "", x)"""
)
SCAN = """start = ReduceMax<keepdims=0>(x, {0}) final, y = Scan<num_scan_inputs=1,
    scan_input_axes=[{1}], scan_output_axes=[{1}],
    body=g (s, e) => (z, o) {{ z = Add(s, e) o = Tanh(z) }}>(start, x)"""
BRANCH = (
    "y = If<then_branch=a () => (p) { p = Relu(x) }, else_branch=b () => (q) { q = Neg(x) }>(c)"
)

INDEPENDENT = {
    "batch x tokens": "s = Softmax(flat) y = Reshape(s, shape)",
    "tokens x batch": """f = Reshape(time_major, by_four) s = Softmax(f) back = Shape(time_major)
        u = Reshape(s, back) y = Transpose<perm=[1,0,2]>(u)""",
    "two passes as one": """both = Concat<axis=0>(x, x) s = Softmax(both)
        a, b = Split<axis=0, num_outputs=2>(s) y = Sub(a, b)""",
    "flat index": "s = Mul(rows, t) at = Add(s, best) y = Gather(flat, at)",
    "flat index, time first": """f = Reshape(time_major, by_four) s = Mul(best, n) at = Add(s, rows)
        y = Gather(f, at)""",
    "index that may count from the end": """below = Less(rows, zero) up = Add(rows, n)
        at = Where(below, up, rows) y = Gather(x, at)""",
    "pairs": PAIRS.format("rows") + " y = GatherND(x, at)",
    "scatter": PAIRS.format("rows")
    + " u = ReduceMax<keepdims=0>(x, second) y = ScatterND(x, at, u)",
    "batch_dims": "at = Unsqueeze(best, second) y = GatherND<batch_dims=1>(x, at)",
    "one of equal rows": "e = Expand(half, shape) f = Gather(e, zero) y = Add(x, f)",
    "shape by way of floats": """f = Cast<to=1>(shape) h = Mul(f, half) d = Mul(h, two)
        s = Cast<to=7>(d) y = Reshape(flat, s)""",
    "mixing that nothing reads": "m = ReduceMax(x) y = Relu(x)",
    "lstm": "h = LSTM<hidden_size=2>(time_major, w, r) y = Transpose<perm=[2,0,1,3]>(h)",
    "lstm, batch first": "y = LSTM<hidden_size=2, layout=1>(x, w, r)",
    "spectra": 'y = STFT(keys, one, "", four)',
    "warped": """image = Unsqueeze(x, second) corner = Slice(x, first, third, third)
        grid = Unsqueeze(corner, second) y = GridSample<mode="nearest">(image, grid)""",
    "empty cache": """none = Slice(x, first, first, second) past = Concat<axis=1>(none, none)
        y = Concat<axis=1>(past, x)""",
    "loop": LOOP.format("z = Softmax(s)", "t"),
    "scan": SCAN.format("second", 1),
    "branch on a length": "c = Greater(t, four) " + BRANCH,
}
# Each with its finding, and the op that is named.
DEPENDENT = {
    "softmax": ("mixed", "Softmax", "y = Softmax<axis=0>(x)"),
    "merged": ("mixed", "Softmax", "s = Softmax<axis=0>(flat) y = Reshape(s, shape)"),
    "running sum": ("mixed", "CumSum", "y = CumSum(x, zero)"),
    "sort": ("mixed", "TopK", "y, i = TopK<axis=0>(x, second)"),
    "statistics": (
        "mixed",
        "MeanVarianceNormalization",
        "y = MeanVarianceNormalization<axes=[0]>(x)",
    ),
    "similarities": ("mixed", "MatMul", "k = Transpose(keys) y = MatMul(keys, k)"),
    "reversed": ("mixed", "Slice", "y = Slice(x, last, never, first, last)"),
    "first row": ("mixed", "Gather", "f = Gather(x, zero) y = Sub(x, f)"),
    "one row overwritten": ("mixed", "Scatter", "y = ScatterElements(keys, origin, filler)"),
    "count": ("mixed", "Cast", "f = Cast<to=1>(n) y = Div(x, f)"),
    "counted": ("mixed", "ReduceSum", "e = Expand(half, shape) s = ReduceSum(e) y = Div(x, s)"),
    "row number": ("mixed", "Range", "y = Add(rows, best)"),
    "row number picks a weight": ("mixed", "Gather", "y = Gather(table, rows)"),
    "lstm over the batch": ("mixed", "LSTM", "y = LSTM<hidden_size=2>(x, w, r)"),
    "in a loop": ("mixed", "Softmax", LOOP.format("z = Softmax<axis=0>(s)", "t")),
    "branch on data": ("mixed", "ReduceMax", "m = ReduceMax(x) c = Greater(m, two) " + BRANCH),
    "branch on the count": ("unknown", "Greater", "c = Greater(n, four) " + BRANCH),
    "loop for each row": ("unknown", "Loop", LOOP.format("z = Tanh(s)", "n")),
    "scan over the batch": ("unknown", "Scan", SCAN.format("first", 0)),
    "reversed twice": (
        "unknown",
        "Slice",
        """a = Slice(x, last, never, first, last) b = Relu(a)
        y = Slice(b, last, never, first, last)""",
    ),
    "rolled": (
        "unknown",
        "Slice",
        "a = Slice(x, last, end) b = Slice(x, first, last) y = Concat<axis=0>(a, b)",
    ),
    "in sorted order": (
        "unknown",
        "TopK",
        """k = Unsqueeze(one, first) v, order = TopK<axis=0>(best, k)
        y = Gather(x, order)""",
    ),
    "wrong order": ("unknown", "Reshape", "y = Reshape(time_major, shape)"),
    "index one short": (
        "unknown",
        "Gather",
        "s = Mul(rows, t) a = Add(s, best) at = Sub(a, one) y = Gather(flat, at)",
    ),
    "wrong stride": ("unknown", "Gather", "at = Add(rows, best) y = Gather(flat, at)"),
    "random": ("unknown", "RandomNormalLike", "y = RandomNormalLike(x)"),
    "shape from data": ("unknown", "NonZero", "y = NonZero(x)"),
    "one row loses its axis": ("unknown", "Squeeze", "y = Squeeze(x)"),
}


def types(*shape):
    return {"x": TensorType(FLOAT32, shape)}


def verdict_of(body, axis=0):
    model = parse("float[n,t,4] x", PRELUDE + body, weights=WEIGHTS, **CONSTANTS)
    return analyse(load_model(model), types(3, 5, 4), {"x": axis}, 16)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_that_keep_to_themselves(name):
    verdict = verdict_of(INDEPENDENT[name])
    assert (verdict.finding.value, verdict.reason) == ("independent", "")
    assert verdict.output_axes == {"y": 0} and not verdict.preconditions


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_may_not(name):
    finding, op_type, body = DEPENDENT[name]
    verdict = verdict_of(body)
    assert verdict.finding.value == finding and op_type in verdict.reason, verdict.reason


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("s = Softmax(flat) y = Reshape(s, shape)", "independent"),
        ("y = Softmax<axis=1>(x)", "mixed"),
    ],
)
def test_any_axis_may_hold_the_rows(body, finding):
    verdict = verdict_of(body, axis=1)
    assert verdict.finding.value == finding
    assert verdict.output_axes == ({"y": 1} if finding == "independent" else {})


def test_a_verdict_holds_for_the_sizes_that_take_its_branch():
    verdict = verdict_of(INDEPENDENT["branch on a length"])
    assert [verdict.holds_for(types(1, t, 4)) for t in (0, 4, 5, 900)] == [False, False, True, True]


@pytest.mark.parametrize("name", ["minilm.onnx", "ppocr-detector.onnx"])
def test_published_models_are_independent(name):
    model = load_model(real_model(name))
    given = {name: TensorType(*type) for name, *type in likely_signature(model, {})}
    assert analyse(model, given, dict.fromkeys(given, 0), 64).finding.value == "independent"


def test_generated_graphs_that_are_called_independent_are():
    tally = collections.Counter(batched.judge(batched.from_seed(seed)) for seed in range(100))
    assert (
        min(tally["independent"], tally["mixed, seen to mix"], tally["unknown, seen to mix"]) >= 10
    )


def test_an_index_that_may_not_count_from_the_end():
    body = "y = com.microsoft.RotaryEmbedding(x, positions, cos, cos)"
    model = parse("float[n,2,3,8] x, int64[n,3] positions", body, weights="float[9,4] cos")
    with Session(model, device="cpu") as session, warnings.catch_warnings(action="error"):
        Batcher(session, max_batch=4).close()
