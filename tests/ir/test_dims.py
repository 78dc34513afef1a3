"""Symbolic sizes must compute as integers do, and assume nothing that they do not guard."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx2cudnn._ir.dims import Scope, Sizes, Undecided, capacity, equal, rung_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)
points = st.tuples(st.integers(1, 70), st.integers(1, 70))
expressions = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-9, 9).map("({})".format),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds(
            "({} {} {})".format,
            inner,
            st.sampled_from(["//", "%"]),
            st.sampled_from(["2", "3", "8", "-4", "a", "(a * b)"]),
        )
    ),
    max_leaves=6,
)


def computed(expression, a, b):
    return eval(expression, {"a": a, "b": b})


@seeded
@given(expressions, points, points)
def test_arithmetic_is_that_of_integers_and_stays_in_its_bucket(expression, hints, point):
    scope = Scope("ab", hints)
    size, sizes = computed(expression, *scope.symbols), Sizes(scope, point)
    assert not scope.guards
    assert sizes.of(size) == computed(expression, *point)
    least, most = sizes.bucket.interval(size)
    assert least <= sizes.of(size) <= most


@seeded
@given(expressions, expressions, st.sampled_from([operator.lt, operator.ge, equal]), points, points)
def test_an_answer_holds_wherever_its_guards_do(left, right, relation, hints, point):
    scope = Scope("ab", hints)
    answer = relation(*(computed(each, *scope.symbols) for each in (left, right)))
    assert Sizes(scope, hints).meet_guards()
    if Sizes(scope, point).meet_guards():
        assert answer == relation(computed(left, *point), computed(right, *point))


@pytest.mark.parametrize(
    "expression", ["a * (b - 1)", "(2 * a - 1) * (3 * b - 2)", "(a - 2) * (a - 2)"]
)
def test_a_product_of_rising_factors_has_exact_bounds(expression):
    scope = Scope("ab", [10, 20])
    bounds = scope.hints.bucket.interval(computed(expression, *scope.symbols))
    assert bounds == (computed(expression, 9, 17), computed(expression, 12, 24))


def test_equal_sizes_share_one_form():
    a, b = Scope("ab", [5, 7]).symbols
    assert a * b * 12 // b == 12 * a
    assert (a + 3) - a == 3
    assert ((a - 1) // 2 + 1 - 1) // 2 == (a - 1) // 4


@pytest.mark.parametrize("use", [int, float, range, np.zeros, lambda n: n / 2, lambda n: [0] * n])
def test_use_as_a_number_pins(use):
    scope = Scope("ab", [5, 7])
    use(scope.symbols[0] + 1)
    assert list(scope.pins) == [0]
    assert Sizes(scope, [5, 9]).meet_guards() and not Sizes(scope, [6, 7]).meet_guards()


def test_a_sealed_scope_takes_no_new_guard():
    scope = Scope("a", [5])
    (a,) = scope.symbols
    assert a < 9
    scope.sealed = True
    assert a < 9 and a > 0
    with pytest.raises(Undecided):
        assert a < 8


def test_the_ladder_has_no_gap_and_wastes_under_half():
    scope = Scope("a", [1])
    for size in range(1, 3000):
        least, most = rung_of(size)
        assert least <= size <= most < 2 * size
        assert rung_of(least) == rung_of(most) == (least, most)
        assert Sizes(scope, [size]).of(capacity(scope.symbols[0])) == most


@pytest.mark.parametrize("size", [1, 2, 3, 641, 8400, 2**29, 2**30 - 1])
def test_a_reciprocal_divides_exactly(size):
    scope = Scope(["n"], [size])
    reciprocal = scope.hints.of(scope.symbols[0].reciprocal(62))
    last = 2**32 // size * size
    for index in (0, size - 1, size, last - 1, min(last, 2**32 - 1), 2**32 - 1):
        assert index * reciprocal >> 62 == index // size


def test_sizes_that_a_guard_keeps_equal_get_one_form():
    scope = Scope(["h"], [12])
    (h,) = scope.symbols
    assert equal(h // 4 * 2, h // 2) and equal(h // 2 * 2, h) and h // 2 * 2 != h
    assert scope.adopt_equalities() and not scope.adopt_equalities()
    h = scope.canonical(h)
    assert h // 4 * 4 == h // 2 * 2 == h
    assert [Sizes(scope, [n]).meet_guards() for n in (8, 10, 11)] == [True, False, False]
