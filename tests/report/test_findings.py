"""What the report leads with: time, attention, copies and the host's steps."""

import pytest

from onnx2cudnn import Session
from tests.report.support import attention, blocks, report_on, timed_report
from tests.support import parse, partitions

WIDE = parse("float[4096,512] x", "m = MatMul(x, w) y = Softmax(m)", weights="float[512,2048] w")


def finding(report, topic):
    return next((x for x in report.to_dict()["findings"] if x["topic"] == topic), None)


def test_the_slowest_come_first_against_their_floors():
    report = timed_report(blocks(2), [1, 2, 1, 6, 1, 2, 1, 6])
    slowest = finding(report, "time")["items"][0]
    assert slowest == {
        "partitions": [3, 7],
        "node": "MatMul_3",
        "cost": "12 us, 60%, 6.0x floor",
        "text": "matmul: 4x24, 24x8 > 4x8",
    }
    text = str(report)
    assert text.index("Where the time goes: 20 us, for a floor of 8 us") < text.index(
        "8 partitions in tf32"
    )
    assert "total us" in text and " 4.0 " in text


def test_with_no_times_the_work_is_ranked_and_called_an_estimate():
    found = finding(report_on(WIDE), "time")
    assert found["title"].startswith("Where the work is: 8.59 GFLOP")
    assert [item["node"] for item in found["items"]] == ["Softmax_1", "MatMul_0"]
    assert "estimate" in found["advice"][-1]


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (lambda: report_on(blocks(1)), ["larger batch", "estimate"]),
        (lambda: timed_report(WIDE, [50, 50]), ["precision 'fp16'", "tune 'full'"]),
        (lambda: timed_report(WIDE, [50, 50], floor=45), ["'fp16'", "near its floor"]),
        (lambda: timed_report(WIDE, [50, 50], prefer="cudnn"), ["'fp16'", "prefer 'fastest'"]),
    ],
)
def test_advice_suits_the_case(report, expected):
    advice = finding(report(), "time")["advice"]
    assert all(words in line for words, line in zip(expected, advice, strict=True))


def test_attention_is_listed_only_where_it_did_not_fuse():
    found = finding(report_on(attention(), precision="fp32"), "attention")
    (item,) = found["items"]
    assert found["title"].endswith("1 of 1") and item["node"] == "Softmax_3"
    assert item["text"].startswith("fused attention exists only in TF32 and 16 bits")
    assert not finding(report_on(attention(), precision="fp16"), "attention")


@pytest.mark.parametrize(
    ("body", "node", "cause"),
    [
        ("y = Conv(x, w)", "Conv_0", "Conv reads float16, not float32"),
        ("t = Transpose(x) r = Reshape(t, flat) y = Softmax(r)", "Reshape_1", "Reshape cannot be a view of its input as Transpose leaves it"),
        ("y = Transpose(x)", "Transpose_0", "an output must be dense and row-major"),
        ("y = Concat<axis=1>(x, x)", "Concat_0", "Concat writes its inputs out again"),
        ("s = Slice(x, zero, three, one) y = Conv(s, rgb)", "Conv_1", "Conv needs 4 channels for tensor cores, not 3"),
    ],
)  # fmt: skip
def test_a_copy_names_the_node_that_caused_it(body, node, cause):
    weights = "float[8,8,1,1] w, float[8,3,3,3] rgb"
    model = parse(
        "float[2,8,4,6] x", body, weights=weights, flat=[-1], zero=[0], one=[1], three=[3]
    )
    items = finding(report_on(model, precision="fp16"), "copies")["items"]
    assert (node, cause) in [(item["node"], item["text"]) for item in items]


def test_a_copy_that_joins_a_kernel_is_not_listed():
    report = report_on(parse("float[4,8] x", "t = Transpose(x) y = Exp(t)"))
    assert [found["topic"] for found in report.to_dict()["findings"]] == ["time"]


BRANCHES = """y = If(flag) <then_branch = a () => (float[4] t) { %s },
    else_branch = b () => (float[4] e) { e = Neg(x) }>"""
LOOP = """y = Loop(trips, go, x) <body = b (int64 i, bool c, float[4] s) => (bool more, float[4] t) {
    t = Tanh(s) %s }>"""


@pytest.mark.parametrize(
    ("body", "node", "reason", "waits"),
    [
        ("y = NonZero(x)", "NonZero_0", "the size of what NonZero gives depends on data", True),
        ("k = Abs(n) y = Expand(x, k)", "Expand_1", "reads 'k' to set up Expand", True),
        ("y = Expand(x, n)", "Expand_0", "reads the input 'n'", False),
        (BRANCHES % "t = Exp(x)", "If_0", "it took then_branch", False),
        (BRANCHES % "t = RandomNormalLike(x)", "If_0", "the host chooses the branch", False),
        ("count = Abs(n) " + LOOP.replace("trips", "count") % "more = Identity(c)", "Loop_1", "for each iteration", True),
        (LOOP % "more = Identity(c)", "Loop_0", "for each iteration", False),
        (LOOP % "m = ReduceMax<keepdims=0>(t) more = Cast<to=9>(m)", "Loop_0", "for each iteration", True),
    ],
)  # fmt: skip
def test_a_host_step_says_what_it_reads_and_whether_it_waits(body, node, reason, waits):
    report = report_on(parse("float[4] x, int64[1] n, bool flag", body, trips=3, go=True))
    (step,) = (p for p in report.to_dict()["partitions"] if p["backend"] == "host")
    assert (step["node"], step["waits"]) == (node, waits) and reason in step["reason"]
    assert finding(report, "host")["title"].startswith(f"Host round trips: {int(waits)}")


def test_only_an_output_of_the_model_is_called_one():
    body = "kept = Softmax(x) k = Abs(n) e = Expand(kept, k) y = Softmax(e)"
    steps = partitions(parse("float[4] x, int64[1] n", body))
    endings = {step["node"]: step["reason"].rpartition("ends here: ")[2] for step in steps}
    assert endings["Softmax_0"] == "its result is read in a later segment"
    assert endings["Abs_1"] == "the host reads its result"
    assert endings["Softmax_3"] == "its result is an output"


def test_the_nodes_within_a_branch_are_shown_and_not_the_branch():
    inner = "s = Softmax(x) i = NonZero(s) f = Cast<to=1>(i) t = ReduceSum(f)"
    steps = partitions(parse("float[4] x, bool flag", BRANCHES % inner))
    hosts = [step["node"] for step in steps if step["backend"] == "host"]
    assert hosts == ["If_0", "If_0/NonZero_1"]
    assert all(step["node"].startswith("If_0/") for step in steps[1:])


@pytest.mark.parametrize("taken", [True, False])
def test_round_trips_do_not_depend_on_the_branch_that_an_earlier_run_took(taken):
    body = """y = If(flag) <
        then_branch = a () => (int64[?,?] t) { n = Neg(x) i = NonZero(n) t = Abs(i) },
        else_branch = b () => (int64[?,?] e) { j = NonZero(x) e = Neg(j) }>"""
    with Session(parse("float[3] x, bool flag", body), device="cpu") as session:
        session.run({"x": [1.0, 0.0, 1.0], "flag": taken})
        steps = session.report().to_dict()["partitions"]
    assert [step["node"] for step in steps if step.get("waits")] == ["If_0/NonZero_1"]


def test_a_branch_is_followed_with_symbolic_sizes_too():
    inner = """k = Shape(x) o = ConstantOfShape(k) i = NonZero(x) f = Cast<to=1>(i)
        s = ReduceSum<keepdims=0>(f) t = Add(o, s)"""
    model = parse("float[n] x, bool flag", BRANCHES.replace("[4]", "[n]") % inner)
    report = report_on(model, shapes={"x": ((2, 8),)}, tune="quick").to_dict()
    hosts = [step["node"] for step in report["partitions"] if step["backend"] == "host"]
    assert hosts == ["If_0", "If_0/NonZero_2"] and report["model"]["outputs"][0]["shape"] == [8]
    assert all(all(step["op_types"]) for step in report["partitions"])
