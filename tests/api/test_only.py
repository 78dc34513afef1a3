import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests import inspection
from tests.support import assert_close, onnxruntime_session, parse

BODY = """h = MatMul(x, w) y = Relu(h) z = Softmax(y) picked = Gather(x, index)
    chosen = If(flag) <then_branch = a () => (float[n,8] t) { t = Neg(h) },
                       else_branch = b () => (float[n,8] e) { e = Abs(h) }>"""
MODEL = parse(
    "float[n,8] x, int64 index, bool flag", BODY, "y z picked chosen", weights="float[8,8] w"
)


def request(rows, index=0):
    x = np.random.default_rng(rows).standard_normal((rows, 8), "f")
    return {"x": x, "index": np.array(index), "flag": np.array(rows % 2 == 0)}


def test_each_choice_gives_its_own_outputs_in_the_models_order(placement):
    oracle = onnxruntime_session(MODEL)
    with Session(MODEL, precision="fp32", tune="off", **placement) as session:
        for rows in (3, 3, 4, 3, 3):
            for only in (["y"], ["z"], ["chosen", "y", "y"], None):
                got = session.run(request(rows), only=only)
                names = [y.name for y in session.outputs if y.name in (only or [y.name])]
                assert list(got) == names
                assert_close(list(got.values()), oracle.run(names, request(rows)), 1e-5)


def test_what_no_chosen_output_needs_does_not_run():
    with Session(MODEL, device="cpu") as session:
        session.run(request(2, index=5), only=["y"])
        assert [step.partition.kind for step in inspection.steps(session)] == ["matmul"]
        with pytest.raises(InputError, match="index"):
            session.run(request(2, index=5), only=["picked"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"only": "y"}, r"give a list of output names, as in \['y'\]"),
        ({"only": []}, "give a list of output names"),
        ({"only": ["h"]}, "there is no output 'h'"),
        ({"only": ["y"], "outputs": {"z": np.zeros((2, 8), "f")}}, "'z' has a buffer, and is not"),
    ],
)
def test_a_bad_choice(arguments, message):
    with Session(MODEL, device="cpu") as session, pytest.raises(InputError, match=message):
        session.run(request(2), **arguments)
