import warnings

import numpy as np
import pytest

from onnx2cudnn import Session
from tests.support import parse

pytestmark = pytest.mark.filterwarnings("error")

# The first product passes 65,504, and the second then subtracts infinities.
OVERFLOWS = parse(
    "float[n,64] x",
    "fine = Neg(x) h = MatMul(x, w) y = MatMul(h, v)",
    "fine y",
    w=np.full((64, 64), 100, np.float32),
    v=np.resize(np.float32([1, -1]), (64, 64)).T.copy(),
)
LARGE = np.full((2, 64), 100, np.float32)


def test_it_comes_once_and_says_what_to_do(placement):
    with Session(OVERFLOWS, precision="fp16", **placement) as session:
        session.run({"x": LARGE / 1000})
        with pytest.warns(RuntimeWarning, match="(?s)output 'y' holds NaN.*bf16.*verify") as caught:
            session.run({"x": LARGE})
        assert [warning.filename for warning in caught] == [__file__]
        assert np.isnan(session.run({"x": LARGE})["y"]).all()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_advice_holds(device, precision):
    with Session(OVERFLOWS, device=device, precision=precision) as session:
        assert not session.run({"x": LARGE})["y"].any()


def test_nan_that_was_fed_is_no_news(device):
    with Session(OVERFLOWS, device=device, precision="fp16") as session:
        assert np.isnan(session.run({"x": LARGE * np.nan})["y"]).all()
        with pytest.warns(RuntimeWarning, match="holds NaN"):
            session.run({"x": LARGE}, outputs={"y": np.empty_like(LARGE)})


@pytest.mark.parametrize("kind", ["float", "float16", "bfloat16", "double"])
@pytest.mark.parametrize("size", [1, 3_000_001])
@pytest.mark.parametrize("last", ["Neg", "Abs"])
def test_one_nan_is_found_among_infinities_in_any_type(device, kind, size, last):
    model = parse(f"{kind}[{size}] x", f"l = Log(x) y = {last}(l)")
    with Session(model, device=device, precision="bf16", tune="off") as session:
        x = np.zeros(size, session.inputs[0].dtype)
        with warnings.catch_warnings(action="error"):
            session.run({"x": x})
        x[-1] = -1
        with pytest.warns(RuntimeWarning, match="holds NaN in bf16"):
            session.run({"x": x})


def overflowing(rest, outputs="y", kind="float"):
    """`o` passes 65,504 where `x` is large."""
    body = f"h = MatMul(x, w) r = Relu(h) o = MatMul(r, w) {rest}"
    w = np.ones((32, 32), np.float16 if kind == "float16" else np.float32)
    return parse(f"{kind}[n,32] x", body, outputs, w=w, zero=0.0, two=2.0, masked=-np.inf)


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("last", ["Identity", "Neg"])
def test_an_overflow_to_infinity_is_reported(placement, rows, kind, last):
    with Session(
        overflowing(f"y = {last}(o)", kind=kind), precision="fp16", **placement
    ) as session:
        x = np.ones((rows, 32), session.inputs[0].dtype)
        session.run({"x": x})
        session.run({"x": x * np.inf})
        x[-1] = 3000
        with pytest.warns(RuntimeWarning, match="(?s)'y' holds an infinity in fp16.*bf16"):
            session.run({"x": x})


MASKING = "keep = Less(x, zero) {} = Where(keep, o, masked)"
MEANT = {
    "mask": MASKING.format("m") + " y = Div(m, two)",
    "logarithm": "z = Sub(o, o) l = Log(z) y = Add(l, o)",
    "division": "z = Sub(o, o) y = Div(o, z)",
    "branch": f"""s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) y = If(c) <
        then_branch = a () => (m) {{ {MASKING.format("m")} }},
        else_branch = b () => (e) {{ e = Neg(o) }}>""",
}


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("source", MEANT)
def test_an_infinity_that_the_model_means_is_no_news(device, source, rows):
    with Session(overflowing(MEANT[source]), device=device, precision="fp16") as session:
        assert np.isinf(session.run({"x": np.ones((rows, 32), np.float32)})["y"]).all()


def test_a_mask_on_one_output_hides_no_overflow_in_another(device):
    model = overflowing(MASKING.format("y") + " z = Div(o, two)", "y z")
    with (
        Session(model, device=device, precision="fp16") as session,
        pytest.warns(RuntimeWarning, match="'z' holds an infinity"),
    ):
        session.run({"x": np.full((4096, 32), 3000, np.float32)})
