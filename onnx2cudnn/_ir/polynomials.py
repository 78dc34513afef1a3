"""Polynomials with integer coefficients, over variables that are numbered from 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

# Variables in ascending order, each as often as its power.
Monomial: TypeAlias = tuple[int, ...]
# Monomials and their factors, none of them 0, from the highest degree down. Equal ones are ==.
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]


def _collected(factors: Mapping[Monomial, int]) -> Polynomial:
    terms = [term for term in factors.items() if term[1]]
    return tuple(sorted(terms, key=lambda term: (-len(term[0]), term[0])))


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def variable(number: int) -> Polynomial:
    return (((number,), 1),)


def as_constant(p: Polynomial) -> int | None:
    return None if p and p[0][0] else constant_term(p)


def constant_term(p: Polynomial) -> int:
    return p[-1][1] if p and not p[-1][0] else 0


def add(p: Polynomial, q: Polynomial) -> Polynomial:
    total = dict(p)
    for monomial, factor in q:
        total[monomial] = total.get(monomial, 0) + factor
    return _collected(total)


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    if number := as_constant(q):
        return tuple([(monomial, factor * number) for monomial, factor in p])
    total: dict[Monomial, int] = {}
    for left, a in p:
        for right, b in q:
            monomial = tuple(sorted(left + right))
            total[monomial] = total.get(monomial, 0) + a * b
    return _collected(total)


def divide(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """By long division. None where something is left over."""
    quotient: Polynomial = ()
    leading, divisor = q[0]
    while p:
        rest, factor = list(p[0][0]), p[0][1]
        if factor % divisor or any(leading.count(v) > rest.count(v) for v in leading):
            return None
        for number in leading:
            rest.remove(number)
        step = ((tuple(rest), factor // divisor),)
        quotient, p = add(quotient, step), add(p, multiply(multiply(q, step), constant(-1)))
    return quotient


def split_quotient(p: Polynomial, divisor: int) -> tuple[Polynomial, Polynomial, int]:
    """`whole`, `rest` and `d`, in lowest terms, such that `p // divisor` is `whole + rest // d`."""
    whole = {monomial: factor // divisor for monomial, factor in p if factor % divisor == 0}
    rest = {monomial: factor for monomial, factor in p if monomial and monomial not in whole}
    common = math.gcd(divisor, *rest.values())
    whole[()], rest[()] = divmod(constant_term(p), divisor)
    reduced = {monomial: factor // common for monomial, factor in rest.items()}
    return _collected(whole), _collected(reduced), divisor // common


def solve(p: Polynomial) -> tuple[int, Polynomial] | None:
    """A variable, and what it is in terms of the others where `p` is 0."""
    for monomial, factor in p:
        rest = tuple(term for term in p if term[0] != monomial)
        if len(monomial) == 1 and abs(factor) == 1 and all(monomial[0] not in m for m, _ in rest):
            return monomial[0], multiply(rest, constant(-factor))
    return None


def evaluate(p: Polynomial, value_of: Callable[[int], int]) -> int:
    total = 0
    for monomial, product in p:
        for number in monomial:
            product *= value_of(number)
        total += product
    return total


def interval(p: Polynomial, interval_of: Callable[[int], tuple[int, int]]) -> tuple[int, int]:
    """Bounds on `p`. They are exact for a product of rising factors, such as `h * (w - 2)`."""
    if not p or len(p[0][0]) < 2 or all(factor > 0 for monomial, factor in p if monomial):
        return _term_by_term(p, interval_of)
    # With each variable counted from its least value, such a product has no negative term.
    shifted: Polynomial = ()
    for monomial, factor in p:
        sums = (add(variable(number), constant(interval_of(number)[0])) for number in monomial)
        shifted = add(shifted, functools.reduce(multiply, sums, constant(factor)))
    return _term_by_term(shifted, lambda n: (0, interval_of(n)[1] - interval_of(n)[0]))


def _term_by_term(p: Polynomial, interval_of: Callable[[int], tuple[int, int]]) -> tuple[int, int]:
    lowest = highest = 0
    for monomial, factor in p:
        low = high = factor
        for number in monomial:
            ends = [a * b for a in (low, high) for b in interval_of(number)]
            low, high = min(ends), max(ends)
        lowest, highest = lowest + low, highest + high
    return lowest, highest


def text(p: Polynomial, name_of: Callable[[int], str]) -> str:
    parts = []
    for monomial, factor in p:
        names = [*map(name_of, monomial)]
        product = names if names and abs(factor) == 1 else [str(abs(factor)), *names]
        parts.append(("-" if factor < 0 else "+") + "*".join(product))
    return "".join(parts).removeprefix("+")
