import pytest

from tests import inspection
from tests.support import check, parse

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "half": [8],
    "end": [16],
    "last": [-1],
    "same": [0, 0, 0, -1],
    "paired": [0, 0, 0, -1, 2],
}
HALVES = "a = Slice(x, zero, half, last) b = Slice(x, half, end, last)"
ALTERNATE = "a = Slice(x, zero, end, last, two) b = Slice(x, one, end, last, two)"
UNBOUND = """pairs = Reshape(x, paired) a1, b1 = Split<axis=-1, num_outputs=2>(pairs)
    a = Squeeze(a1, last) b = Squeeze(b1, last)"""
JOINED = "{y} = Concat<axis=-1>({0}, {1})"
STACKED = "u = Unsqueeze({0}, last) v = Unsqueeze({1}, last) w = Concat<axis=-1>(u, v) {y} = Reshape(w, same)"


def swapped(split, join, first="n", second="a"):
    body = f"{split} n = Neg(b) {join.format(first, second, y='r')} p = Mul(x, cos) q = Mul(sin, r) y = Add(p, q)"
    return parse("float[2,3,5,16] x, float[2,1,5,16] cos, float[5,16] sin", body, **CONSTANTS)


def each_half(split, join, crossed="Mul(a, sin)"):
    body = f"""{split} ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(cos, b) cross = {crossed}
    real = Sub(ac, bs) imaginary = Add(cross, bc) {join.format("real", "imaginary", y="y")}"""
    return parse("float[2,3,5,16] x, float[2,1,5,8] cos, float[5,8] sin", body, **CONSTANTS)


@pytest.mark.parametrize("spelling", [swapped, each_half])
@pytest.mark.parametrize(
    ("split", "join"), [(HALVES, JOINED), (ALTERNATE, STACKED), (UNBOUND, STACKED)]
)
def test_a_rotation_is_one_kernel(device, spelling, split, join):
    assert check(spelling(split, join), device) == ["mul mul mul add"]


@pytest.mark.parametrize(
    "model",
    [
        swapped(HALVES, JOINED, "a", "n"),
        swapped(ALTERNATE, JOINED),
        swapped(HALVES, STACKED),
        swapped(UNBOUND, JOINED),
        each_half(HALVES, STACKED),
        each_half(HALVES, JOINED, "Mul(b, sin)"),
    ],
)
def test_what_only_resembles_one_stays(device, model):
    check(model, device)
    assert any("= concat(" in line for line in inspection.ir(model, "recognise"))
