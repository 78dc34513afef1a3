"""Branches, loops, scans and sequences."""

import numpy as np
import pytest

from onnx2cudnn import InputError, ModelError, Session
from tests import inspection
from tests.support import assert_close, check, onnxruntime_session, parse, random_inputs

HALVING = """y, z = Loop(trips, go, x) <body = g (int64 i, bool c, float[2,3] v)
    => (bool more, float[2,3] next, float[3] row) {
        next = Mul(v, half)
        f = Cast<to=1>(i)
        more = Less(f, limit)
        total = ReduceSum<keepdims=0>(next, first)
        row = Add(total, f) }>"""


def halving():
    return parse(
        "float[2,3] x, int64 trips, bool go, float limit", HALVING, "y z", half=0.5, first=[0]
    )


@pytest.mark.parametrize(
    ("trips", "go", "limit"), [(5, True, 99), (9, True, 2), (0, True, 9), (4, False, 9)]
)
def test_loop_ends_by_count_or_by_condition(device, trips, go, limit):
    check(halving(), device, trips=np.array(trips), go=np.array(go), limit=np.array(limit, "f"))


def test_loop_compiles_its_body_once_though_it_starts_from_a_constant(device):
    def steps_built(trips):
        model = parse(
            "int64 trips",
            HALVING,
            "y z",
            x=np.ones((2, 3), "f"),
            go=True,
            limit=99.0,
            half=0.5,
            first=[0],
        )
        with Session(model, device=device, tune="off") as session:
            assert len(session.run({"trips": trips})["z"]) == trips
            return len(inspection.steps(session))

    assert steps_built(20) == steps_built(1)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_loop_gives_its_body_the_counter_and_condition_in_the_declared_rank(device, shape):
    size = "[1]" if shape else ""
    body = f"""y, z = Loop(trips, go) <body = g (int64{size} i, bool{size} c) => (more, row, flag) {{
        more = Identity(c)  row = Gather(x, i)  flag = Not(c) }}>"""
    model = parse("float[4,3] x", body, "y z", trips=np.full(shape, 3), go=np.full(shape, True))
    check(model, device)


@pytest.mark.parametrize("declared", ["row", "float[] row", "float[?,?] row", "float[2,n] row"])
@pytest.mark.parametrize(
    ("sizes", "row"),
    [
        ("k,5,2", "crop = Gather(x, i)  row = Transpose(crop)"),
        ("k,h,2", "crop = Gather(x, i)  row = Transpose(crop)"),
        ("k,2,5", "crop = Gather(x, i)  row = com.microsoft.Gelu(crop)"),
    ],
)
def test_loop_that_never_runs_gives_the_shape_that_inference_finds(device, declared, sizes, row):
    if "microsoft" in row and "," in declared:
        declared = "float[2,5] row"
    body = f"""y = Loop(trips, "") <body = g (int64 i, bool c) => (bool more, {declared}) {{
        more = Identity(c)  {row} }}>"""
    model = parse(f"float[{sizes}] x, int64 trips", body)
    shape = (0, 2, 5) if "microsoft" in row else (0, 5, 2)
    inputs = {"x": np.empty(shape, "f"), "trips": np.array(0)}
    with Session(model, device=device) as session:
        assert_close(session.run(inputs)["y"], onnxruntime_session(model).run(None, inputs)[0], 0)


def test_loop_grows_a_tensor_and_a_sequence(device):
    body = """empty = SequenceEmpty()
        y, s = Loop(trips, "", x, empty) <body = g (int64 i, bool c, float[?] v, seq(float[?]) l)
        => (bool more, float[?] longer, seq(float[?]) added) {
            more = Identity(c)
            square = Mul(v, v)
            longer = Concat<axis=0>(v, square)
            added = SequenceInsert(l, square) }>
        z = ConcatFromSequence<axis=0>(s)"""
    check(parse("float[2] x", body, "y z s", trips=3), device)


@pytest.mark.parametrize("condition", [True, False])
def test_branches_read_outer_values_and_may_hold_loops(device, condition):
    body = """c = Conv(x, w)
        a = If(flag) <then_branch = t () => (float[1,4,4,4] o) { o = Conv(c, w) },
                      else_branch = e () => (float[1,4,6,6] p) { p = Relu(c) }>
        y = If(flag) <else_branch = e () => (float[?,?,?,?] q) { q = Neg(a) },
            then_branch = t () => (float[?,?,?,?] r) {
                r = Loop(trips, flag, a) <body = g (int64 i, bool go, float[?,?,?,?] v)
                    => (bool more, float[?,?,?,?] sum) {
                        more = Identity(go) sum = Add(v, a) }> }>"""
    model = parse("float[1,4,8,8] x, bool flag", body, weights="float[4,4,3,3] w", trips=2)
    check(model, device, flag=np.array(condition))


SCAN_BODY = """body = g (float[3] h, float[3] a, float[3] b) => (float[3] next, float[3] out) {
    product = Mul(h, a)  next = Add(product, b)  out = Tanh(next) }"""


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_input_axes=[0,1]",
        "scan_input_axes=[0,-1], scan_input_directions=[1,0], scan_output_axes=[1]",
        "scan_input_axes=[0,1], scan_output_directions=[1]",
    ],
)
def test_scan_axes_and_directions(device, attributes):
    body = f"r = Relu(p) y, z = Scan(h0, r, q) <num_scan_inputs=2, {attributes}, {SCAN_BODY}>"
    check(parse("float[3] h0, float[5,3] p, float[3,5] q", body, "y z"), device)


def test_scan_of_opset_8_takes_a_batch_with_lengths(device):
    body = f"y, z = Scan(lengths, h0, p, q) <num_scan_inputs=2, {SCAN_BODY}>"
    inputs = "int64[2] lengths, float[2,3] h0, float[2,4,3] p, float[2,4,3] q"
    check(parse(inputs, body, "y z", opset=8), device, lengths=np.array([2, 4]))


@pytest.mark.parametrize("scanned", ["p, q", "q, p"])
def test_scan_of_opset_8_refuses_one_scalar_for_each_sample(scanned):
    body = f'y, z = Scan("", h0, {scanned}) <num_scan_inputs=2, {SCAN_BODY}>'
    model = parse("float[2,3] h0, float[2] p, float[2,4,3] q", body, "y z", opset=8)
    with pytest.raises(ModelError, match="a scalar cannot be scanned"):
        Session(model, device="cpu").run(random_inputs(model))


def test_scan_of_nothing_keeps_its_state(device):
    model = parse(
        "float[3] h0, float[0,3] p",
        f"y, z = Scan(h0, p, p) <num_scan_inputs=2, {SCAN_BODY}>",
        "y z",
    )
    state = np.float32([1, 2, 3])
    check(model, device, expected=[state, np.empty((0, 3), np.float32)], h0=state)


def test_state_that_is_passed_through_belongs_to_the_caller(device):
    body = """y, z = Scan(w, w, x) <num_scan_inputs=1, body = g (float[200] a, float[200] b,
        float[200] row) => (float[200] c, float[200] d) { c = Identity(a) d = Identity(row) }>"""
    model, x = parse("float[2,200] x", body, "y z", w=np.ones(200, "f")), np.ones((2, 200), "f")
    with Session(model, device=device) as session:
        for _ in range(2):
            for output in session.run({"x": x}).values():
                assert (output == 1).all()
                output[:] = 7


def test_scan_refuses_inputs_of_different_lengths(device):
    model = parse(
        "float[3] h0, float[2,3] p, float[4,3] q",
        f"y, z = Scan(h0, p, q) <num_scan_inputs=2, {SCAN_BODY}>",
    )
    with Session(model, device=device) as session, pytest.raises(ModelError, match="in length"):
        session.run({"h0": np.ones(3), "p": np.ones((2, 3)), "q": np.ones((4, 3))})


def test_sequence_positions_come_from_data_and_are_checked(device):
    body = """s = SplitToSequence<axis=1>(x, size)  y = SequenceAt(s, at)
        fewer = SequenceErase(s, at)  z = SequenceInsert(fewer, x, at)  n = SequenceLength(z)"""
    model = parse("float[2,7] x, int64 at", body, "y z n", size=3)
    check(model, device, at=np.array(-2))
    with Session(model, device=device) as session, pytest.raises(InputError, match="position 3"):
        session.run({"x": np.ones((2, 7)), "at": 3})


def test_report_names_the_host_step_of_a_loop():
    with Session(halving(), device="cpu") as session:
        steps = session.report().to_dict()["partitions"]
    assert [step["nodes"] for step in steps if step["backend"] == "host"] == [["Loop_0"]]
