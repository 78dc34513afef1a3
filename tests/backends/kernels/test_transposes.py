"""Pointwise kernels whose operand lies across their result."""

import pytest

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
