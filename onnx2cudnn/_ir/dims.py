"""Symbolic sizes, and the guards that compiling with them assumes.

A `Dim` stands wherever a size may. Code asks of one in four ways:

- `==`, `!=` and truth look at its form alone. `n == 1` is false even if `n` can be 1, and `n` is
  true even if it can be 0. So the other branch must be the general one.
- `<` and its kin, and `equal`, answer for the sizes at hand, and record a guard unless that answer
  holds for all sizes.
- `guess` gives a typical value. It is for speed, never for correctness.
- Any use as a plain number pins its symbols: they are compiled again as the integers at hand.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

from onnx2cudnn._ir import polynomials
from onnx2cudnn._ir.polynomials import Polynomial

# A symbol is at least 1 and at most this.
LARGEST_SYMBOL = 2**31 - 2
_TYPICAL_SYMBOL = 4096
_MOST_CACHED = 4096  # results of one function
_MOST_ADOPTED = 32
_NEEDS_A_NUMBER = "it needs the size as a number"

Interval: TypeAlias = tuple[int, int]
R = TypeVar("R")


class Undecided(Exception):
    """A question about sizes that no guard settles, asked after the guards were sealed."""


class Atom(NamedTuple):
    """A variable of the polynomials. A capacity is the most that `operand` is in a bucket."""

    kind: Literal["symbol", "quotient", "capacity"]
    operand: int  # for a symbol, its number
    divisor: int = 1


class Guard(NamedTuple):
    size: Dim
    relation: Callable[[int, int], bool]  # between `size` and 0


class Pin(NamedTuple):
    """Why a symbol is compiled as an integer."""

    cause: str  # a node, or a stage of compiling
    reason: str
    # Where the rest of the block could do without the pin: the position of the node that needs it.
    position: int | None = None


def _pinning(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *others: operation(size.pinned(), *others)


def _swapped(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda first, second: operation(second, first)


# To a type checker it is an int. A real subclass would let NumPy and `range` read it with no guard.
if TYPE_CHECKING:
    _Size = int
else:
    _Size = object


class Dim(_Size):
    """A polynomial over the atoms of a `Scope`. Arithmetic gives an int where it is constant."""

    __array_ufunc__ = None

    def __init__(self, scope: Scope, terms: Polynomial) -> None:
        self.scope, self.terms, self._hash = scope, terms, hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Dim and self.terms == other.terms and self.scope is other.scope

    def __add__(self, other: Any) -> Any:
        if (terms := _terms(other)) is None:
            return self.pinned() + other
        return self.scope.size(polynomials.add(self.terms, terms))

    def __mul__(self, other: Any) -> Any:
        if (terms := _terms(other)) is None:
            return self.pinned() * other
        return self.scope.size(polynomials.multiply(self.terms, terms))

    def __floordiv__(self, other: Any) -> Any:
        if _terms(other) is None:
            return self.pinned() // other
        return self.scope.quotient(self, other if type(other) is Dim else int(other))

    def __rfloordiv__(self, other: Any) -> Any:
        if _terms(other) is None:
            return other // self.pinned()
        return self.scope.quotient(int(other), self)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __ge__(self, other: Any) -> bool:
        if isinstance(other, float) and math.isfinite(other):
            other = math.ceil(other)
        if _terms(other) is None:
            return bool(self.pinned() >= other)
        return self.scope.is_at_least_zero(self - other)

    def __le__(self, other: Any) -> bool:
        return bool(-self >= -other)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    __radd__, __rmul__ = __add__, __mul__
    __index__ = __int__ = _pinning(int)
    __float__ = _pinning(float)
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(_swapped(operator.truediv))
    __pow__, __rpow__ = _pinning(operator.pow), _pinning(_swapped(operator.pow))

    def pinned(self, reason: str = _NEEDS_A_NUMBER) -> int:
        self.scope.pin(self.symbols, reason)
        return self.scope.hints.of(self)

    def reciprocal(self, bits: int) -> Dim:
        """In fixed point, rounded up. It records no guard, and takes a size of 0 for 1."""
        return cast(Dim, self.scope.atom(Atom("quotient", 1 << bits, self)) + 1)

    def slot(self) -> int:
        """Its place in the table that kernels read their sizes from."""
        with self.scope.numbering:
            return self.scope.slots.setdefault(self, len(self.scope.slots))

    @cached_property
    def symbols(self) -> frozenset[int]:
        found: set[int] = set()
        for kind, operand, divisor in map(self.scope.atoms.__getitem__, self._variables()):
            found |= {operand} if kind == "symbol" else symbols_in((operand, divisor))
        return frozenset(found)

    def _variables(self) -> Iterator[int]:
        return (variable for monomial, _ in self.terms for variable in monomial)

    def __repr__(self) -> str:
        return polynomials.text(self.terms, self.scope.name_of)

    def __format__(self, _: str) -> str:
        return repr(self)


def _terms(number: Any) -> Polynomial | None:
    if type(number) is Dim:
        return number.terms
    is_whole = type(number) is int or isinstance(number, Integral)
    return polynomials.constant(int(number)) if is_whole else None


class Scope:
    """The symbols of one compilation, and all that it has assumed of them.

    A symbol that is `solved` has proved to be an integer, or an expression in the others. Whoever
    compiles must then start again with `resolved` sizes. Other equalities, such as that of a size
    with twice its half, hold by guards alone until they are adopted.
    """

    def __init__(self, names: Sequence[str], hints: Sequence[int]) -> None:
        self.names = names
        self.numbering = threading.Lock()  # of atoms and slots, as kernels are written on threads
        self._equalities: list[Dim] = []  # sizes that guards keep at 0
        self._adopted: dict[int, int] = {}  # by an atom's number, the size that stands for it
        self.atoms = [Atom("symbol", number) for number in range(len(names))]
        self._numbers = {atom: number for number, atom in enumerate(self.atoms)}
        self.symbols = [*map(self.atom, self.atoms)]
        self.hints = Sizes(self, hints)
        self.typical = Sizes(self, [_TYPICAL_SYMBOL] * len(names))
        self.everywhere = Box(self, [(1, LARGEST_SYMBOL)] * len(names))
        self.guards: dict[Guard, None] = {}
        self.solved: dict[int, int] = {}
        self.pins: dict[int, Pin] = {}
        self.cause = ""  # what is being compiled, for a pin to name
        self.position: int | None = None
        self.sealed = False
        self.coarse: set[int] = set()  # the symbols that take `coarse_rung_of`
        # The table that kernels read their sizes from, which starts with the symbols.
        self.slots = {symbol: slot for slot, symbol in enumerate(self.symbols)}
        self.caches: dict[Hashable, Callable[..., Any]] = {}  # see `SizeCache`

    def size(self, terms: Polynomial) -> int:
        number = polynomials.as_constant(terms)
        return Dim(self, terms) if number is None else number

    def atom(self, atom: Atom) -> int:
        with self.numbering:
            if atom not in self._numbers:
                self._numbers[atom] = len(self.atoms)
                self.atoms.append(atom)
        return self._variable(self._numbers[atom])

    def _variable(self, number: int) -> int:
        return self._adopted.get(number) or Dim(self, polynomials.variable(number))

    def canonical(self, size: int) -> int:
        """`size`, in the one form that the adopted equalities leave it."""
        return polynomials.evaluate(size.terms, self._variable) if type(size) is Dim else size

    def adopt_equalities(self) -> bool:
        """Gives one form to sizes that guards keep equal. If there are any, compiling restarts.

        Passes compare forms, so only then can a skip connection be joined to an upsampled image.
        """
        known = len(self._adopted)
        while self._equalities and known < _MOST_ADOPTED:
            zero = self.canonical(self._equalities.pop(0))
            if isinstance(zero, Dim) and (found := polynomials.solve(zero.terms)):
                number, solution = found
                if isinstance(size := self.size(solution), Dim):
                    self._adopted[number] = size
                    self._adopted = {n: self.canonical(x) for n, x in self._adopted.items()}
        if changed := len(self._adopted) > known:
            self.caches.clear()
        return changed

    def name_of(self, number: int) -> str:
        kind, operand, divisor = self.atoms[number]
        if kind == "symbol":
            return self.names[operand]
        if kind == "capacity":
            return f"capacity({operand})"
        return f"({_bracketed(operand)}//{_bracketed(divisor)})"

    def quotient(self, dividend: int, divisor: int) -> int:
        """Rounded down, in a form that equal quotients are likely to share."""
        if divisor < 0:
            dividend, divisor = -dividend, -divisor
        if divisor < 1:
            raise ZeroDivisionError("division of a size by zero")
        above, below = _terms(dividend), _terms(divisor)
        assert above is not None and below is not None
        if (exact := polynomials.divide(above, below)) is not None:
            return self.size(exact)
        if type(divisor) is Dim:
            return self.atom(Atom("quotient", dividend, divisor))
        whole, rest, divisor = polynomials.split_quotient(above, divisor)
        if not isinstance(remainder := self.size(rest), Dim):
            return self.size(whole)
        if all(factor < 0 for monomial, factor in rest if monomial):
            return self.size(whole) - self.quotient(divisor - 1 - remainder, divisor)
        match [term for term in rest if term[0]]:
            case [((number,), 1)] if self.atoms[number].kind == "quotient":
                _, inner, first = self.atoms[number]
                inner += polynomials.constant_term(rest) * first
                return self.size(whole) + self.quotient(inner, first * divisor)
        return self.size(whole) + self.atom(Atom("quotient", remainder, divisor))

    def capacity(self, size: Dim) -> int:
        return self.atom(Atom("capacity", size))

    def is_at_least_zero(self, size: int) -> bool:
        if not isinstance(size, Dim):
            return size >= 0
        low, high = self.everywhere.interval(size)
        if low >= 0 or high < 0:
            return low >= 0
        return self._decide(Guard(size, operator.ge), Guard(size, operator.lt))

    def is_zero(self, size: Dim) -> bool:
        low, high = self.everywhere.interval(size)
        if low > 0 or high < 0:
            return False
        if not self._decide(Guard(size, operator.eq), Guard(size, operator.ne)):
            return False
        if not self.sealed:
            self._solve(size)
        return True

    def _decide(self, guard: Guard, opposite: Guard) -> bool:
        holds = guard.relation(self.hints.of(guard.size), 0)
        if (assumed := guard if holds else opposite) not in self.guards:
            if self.sealed:
                raise Undecided(f"no guard settles {guard.size}")
            self.guards[assumed] = None
        return holds

    def _solve(self, zero: Dim) -> None:
        """Expresses one symbol by the others. Failing that, a guard alone keeps two sizes equal."""
        if not isinstance(zero := self.resolved(zero), Dim):  # type: ignore[assignment]
            return
        if len(zero.symbols) > 1:
            for number in sorted(zero.symbols, reverse=True):
                for sign in (1, -1):
                    solution = self.symbols[number] - sign * zero
                    if number not in symbols_in([solution]):
                        self.solved[number] = solution
                        return
        signs = {factor > 0 for monomial, factor in zero.terms if monomial}
        if len(signs) == 1:  # it equals a constant
            self.pin(zero.symbols, "it takes only this size", avoidable=False)
        else:
            self._equalities.append(zero)

    def pin(self, symbols: Iterable[int], reason: str, avoidable: bool = True) -> None:
        if self.sealed:
            raise Undecided(reason)
        for number in sorted(set(symbols) - self.solved.keys()):
            self.solved[number] = hint = self.hints.values[number]
            self.pins[number] = Pin(self.cause, reason, self.position if avoidable else None)
            self.guards[Guard(self.symbols[number] - hint, operator.eq)] = None  # type: ignore[arg-type]

    def resolved(self, size: int) -> int:
        """`size`, in terms of the symbols that are not solved."""
        if not isinstance(size, Dim) or size.symbols.isdisjoint(self.solved):
            return size
        return polynomials.evaluate(size.terms, self._resolved_atom)

    def _resolved_atom(self, number: int) -> int:
        kind, operand, divisor = self.atoms[number]
        if kind == "symbol":
            return (
                self.resolved(self.solved[operand])
                if operand in self.solved
                else self.symbols[operand]
            )
        if kind == "capacity":
            return capacity(self.resolved(operand))
        return self.resolved(operand) // self.resolved(divisor)


def _bracketed(size: int) -> str:
    text = str(size)
    return f"({text})" if isinstance(size, Dim) and (len(size.terms) > 1 or "*" in text) else text


class Sizes:
    """A value for each symbol of a scope."""

    def __init__(self, scope: Scope, values: Sequence[int]) -> None:
        self.scope, self.values = scope, values
        self._atoms = dict(enumerate(values))

    def of(self, size: int) -> int:
        return polynomials.evaluate(size.terms, self._atom) if type(size) is Dim else size

    def shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self.of, shape))

    def _atom(self, number: int) -> int:
        if (value := self._atoms.get(number)) is None:
            kind, operand, divisor = self.scope.atoms[number]
            if kind == "capacity":
                value = self.bucket.most(operand)
            else:
                value = self.of(operand) // max(self.of(divisor), 1)
            self._atoms[number] = value
        return value

    def meet_guards(self) -> bool:
        return all(relation(self.of(size), 0) for size, relation in self.scope.guards)

    @cached_property
    def bucket(self) -> Box:
        rungs = [
            coarse_rung_of(size) if number in self.scope.coarse else rung_of(size)
            for number, size in enumerate(self.values)
        ]
        return Box(self.scope, rungs, example=self.values)


def rung_of(size: int) -> Interval:
    """The sizes that share a program with `size`: 1, 2, 3..4, 5..8, 9..12, 13..16, 17..24, ..."""
    power = 1 << (size - 1).bit_length()
    if power <= 8:
        return power // 2 + 1, power
    middle = power // 4 * 3
    return (power // 2 + 1, middle) if size <= middle else (middle + 1, power)


def coarse_rung_of(size: int) -> Interval:
    """For a cache's length, which climbs the whole ladder in each generation: 1..256, ..512, ..."""
    power = 1 << (size - 1).bit_length()
    return (1, 256) if power <= 256 else (power // 2 + 1, power)


class Box:
    """An interval for each symbol of a scope.

    A bucket has an `example`: the values that it was asked for. They meet the guards, which its
    corners may not, so kernels are tuned on them.
    """

    def __init__(
        self, scope: Scope, ranges: Sequence[Interval], example: Sequence[int] | None = None
    ) -> None:
        self.scope, self.ranges, self._example = scope, ranges, example
        self._atoms = dict(enumerate(ranges))
        self._known: dict[int, Interval] = {}

    @cached_property
    def example(self) -> Sizes:
        assert self._example is not None
        return Sizes(self.scope, self._example)

    def interval(self, size: int) -> Interval:
        """It holds every value of `size`, and may hold more."""
        if type(size) is not Dim:
            return size, size
        if size not in self._known:
            self._known[size] = polynomials.interval(size.terms, self._atom)
        return self._known[size]

    def most(self, size: int) -> int:
        return self.interval(size)[1]

    def settled(self, size: int) -> int:
        """`size`, with an integer for each part of it that does not vary here."""
        return polynomials.evaluate(size.terms, self._settled_atom) if type(size) is Dim else size

    def _settled_atom(self, number: int) -> int:
        low, high = self._atom(number)
        return low if low == high else Dim(self.scope, polynomials.variable(number))

    def _atom(self, number: int) -> Interval:
        if number not in self._atoms:
            kind, operand, divisor = self.scope.atoms[number]
            low, high = self.interval(operand)
            if kind == "capacity":
                self._atoms[number] = (1, 2 * high) if self._example is None else (high, high)
            else:
                ends = [n // max(d, 1) for n in (low, high) for d in self.interval(divisor)]
                self._atoms[number] = min(ends), max(ends)
        return self._atoms[number]


class SizeCache(Generic[R]):
    """Memoises a function of sizes: for integers in the process, and for `Dim`s in their scope.

    One cache for both would keep dead scopes alive, and fill with their equal hashes.
    """

    def __init__(self, function: Callable[..., R]) -> None:
        self._function, self._shared = function, lru_cache(_MOST_CACHED)(function)

    def of(self, *shapes: Iterable[int]) -> Callable[..., R]:
        """The function, for a call whose sizes are all in `shapes`."""
        for shape in shapes:
            for size in shape:
                if type(size) is Dim:
                    if self not in (caches := size.scope.caches):
                        caches[self] = lru_cache(_MOST_CACHED)(self._function)
                    return caches[self]
        return self._shared


def is_symbolic(sizes: Iterable[Any]) -> bool:
    return Dim in map(type, sizes)


def symbols_in(sizes: Iterable[Any]) -> set[int]:
    return {number for size in sizes if type(size) is Dim for number in size.symbols}


def equal(a: int, b: int) -> bool:
    difference = a - b
    return difference.scope.is_zero(difference) if type(difference) is Dim else difference == 0


def all_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    return a == b or (len(a) == len(b) and all(map(equal, a, b)))


def exact_quotient(a: int, b: int) -> int | None:
    """`a // b`, if their forms alone show that nothing is left over. It records no guard."""
    scope = next((size.scope for size in (a, b) if type(size) is Dim), None)
    if scope is None:
        return None if a % b else a // b
    above, below = _terms(a), _terms(b)
    assert above is not None and below is not None
    terms = polynomials.divide(above, below)
    return None if terms is None else scope.size(terms)


def guess(size: int) -> int:
    """The same for all sizes, so that what is compiled does not depend on which came first."""
    return size.scope.typical.of(size) if type(size) is Dim else size


def pinned(size: int) -> int:
    return size.pinned() if type(size) is Dim else size


def capacity(size: int) -> int:
    """The most that `size` is in the bucket that serves it."""
    return size.scope.capacity(size) if type(size) is Dim else size


def known_factor(size: int) -> int:
    """A number that always divides `size`. An integer is its own."""
    return math.gcd(*(factor for _, factor in size.terms)) if type(size) is Dim else size
