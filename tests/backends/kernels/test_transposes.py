"""Pointwise kernels whose operand lies across their result."""

import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.effort import EFFORTS
from tests import inspection, offline
from tests.support import check, parse


@pytest.mark.parametrize("dtype", ["float16", "float", "uint8", "double"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [("3,64,24", [0, 2, 1]), ("2,5,32,9", [3, 1, 0, 2]), ("96,2,7,11", [1, 2, 3, 0])],
)
def test_a_transpose(device, dtype, shape, order):
    check(parse(f"{dtype}[{shape}] x", f"y = Transpose<perm={order}>(x)"), device)


def test_a_concatenation_of_transposes(device):
    body = (
        "s = Transpose<perm=[0,2,1]>(a) t = Transpose<perm=[0,2,1]>(b) "
        "c = Concat<axis=2>(s, t) y = Sigmoid(c)"
    )
    steps = check(parse("float[2,40,20] a, float[2,24,20] b", body), device)
    assert steps == ["concat sigmoid"]


@pytest.mark.parametrize("terms", ["a, t", "t, a"])
def test_a_sum_takes_tiles_whichever_term_lies_across_it(device, terms):
    body = f"t = Transpose<perm=[0,2,1]>(b) y = Add({terms})"
    model = parse("float16[3,49,72] a, float16[3,72,49] b", body)
    assert check(model, device) == ["add"]
    with Session(model, device="cpu") as session:
        session.report()
        ((kernel,),) = (
            offline.variants(x.partition, EFFORTS["off"]) for x in inspection.steps(session)
        )
    assert "% Count(Index(49))" in kernel.code and "% Count(Index(2))" in kernel.code
