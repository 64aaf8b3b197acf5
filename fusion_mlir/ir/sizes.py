"""Symbolic sizes: canonical integer polynomials over symbols, floordiv, min and max.

A `Size` is a plain int whenever it has no symbol. `==` compares structure, so two sizes that are
equal are equal for every value of their symbols. Kernels use the same algebra for their indices:
a loop index is a symbol with an extent, and `x % d` is `x - d * (x // d)`, so that flattening an
unflattened index cancels by itself.
"""

from __future__ import annotations

import functools
import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, Union

import attrs

Size: TypeAlias = Union[int, "Expr"]
Shape: TypeAlias = tuple[Size, ...]
Atom: TypeAlias = Union["Symbol", "Call"]
Monomial: TypeAlias = tuple[Atom, ...]

_CACHE_SIZE = 1 << 16
# The search for a proof is exponential, so it is shallow for a size with more calls than this.
_MANY_CALLS = 16
# Each try at a squared call multiplies the terms, so the search ends at this many.
_MANY_TERMS = 24


@attrs.frozen(cache_hash=True, repr=False)
class Symbol:
    """An unknown integer in `[0, extent)`: a symbolic size, or an induction variable."""

    name: str
    extent: Size | None = None

    @property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))

    @property
    def text(self) -> str:
        return self.name if _is_plain(self.name) else repr(self.name)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))

    @property
    def limit(self) -> Size | None:
        return self.extent

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(cache_hash=True, repr=False)
class LoopIndex(Symbol):
    """The step of a loop in the graph. To a kernel it is one more size that the launch supplies."""

    count: Size = attrs.field(kw_only=True)

    @property
    def limit(self) -> Size:
        return self.count


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


@attrs.frozen(cache_hash=True, repr=False)
class Call:
    """`floordiv`, `min` or `max` of two sizes. Divisors are never negative."""

    function: str
    left: Size
    right: Size
    text: str = attrs.field(init=False, eq=False)
    symbols: frozenset[Symbol] = attrs.field(init=False, eq=False)

    @text.default
    def _text(self) -> str:
        return f"{self.function}({self.left}, {self.right})"

    @symbols.default
    def _symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left, self.right)

    @property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(cache_hash=True, repr=False)
class Expr:
    """A sum of products of atoms, with at least one atom in it."""

    terms: tuple[tuple[Monomial, int], ...]

    @functools.cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join(factors)
        return text


def symbol(name: str) -> Expr:
    return Symbol(name).expr


def as_symbol(size: Size) -> Symbol | None:
    """The symbol, if `size` is a single symbol."""
    if isinstance(size, Expr) and isinstance(atom := size.atoms[0], Symbol) and size == atom.expr:
        return atom
    return None


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    for size in sizes:
        if isinstance(size, Expr):
            found = found | size.symbols if found else size.symbols
    return found


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return Expr(tuple(kept))


@functools.lru_cache(_CACHE_SIZE)
def _add(left: Expr, right: Size) -> Size:
    return from_terms(left.terms + terms_of(right))


@functools.lru_cache(_CACHE_SIZE)
def _multiply(left: Expr, right: Size) -> Size:
    return from_terms(
        (tuple(sorted(first + second, key=lambda atom: atom.text)), a * b)
        for first, a in left.terms
        for second, b in terms_of(right)
    )


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms_of(size))


@functools.lru_cache(_CACHE_SIZE)
def linear_in(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(a, b)` with `size == a * atom + b`, or None if `atom` is squared. Calls are opaque."""
    multiplier, rest = [], []
    for monomial, coefficient in terms_of(size):
        if monomial.count(atom) > 1:
            return None
        if atom in monomial:
            multiplier.append((tuple(other for other in monomial if other != atom), coefficient))
        else:
            rest.append((monomial, coefficient))
    return from_terms(multiplier), from_terms(rest)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder with `dividend == quotient * divisor + remainder`."""
    leading, scale = terms_of(divisor)[0]
    quotient: Size = 0
    while True:
        step = from_terms(
            (rest, coefficient // scale)
            for monomial, coefficient in terms_of(dividend)
            if (rest := _without(monomial, leading)) is not None
            and (coefficient % scale == 0 or not (monomial or leading))
        )
        if step == 0:
            return quotient, dividend
        quotient, dividend = quotient + step, dividend - step * divisor


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor`, if it leaves no remainder whatever the symbols are."""
    if divisor == 0:
        return None
    quotient, remainder = _long_division(dividend, divisor)
    return quotient if remainder == 0 else None


@functools.lru_cache(_CACHE_SIZE)
def floordiv(dividend: Size, divisor: Size) -> Size:
    """Division that rounds down. By zero it gives zero: that happens only in empty tensors."""
    if divisor == 0:
        return 0
    if isinstance(divisor, int):
        if isinstance(dividend, int):
            return dividend // divisor
        if divisor < 0:
            return floordiv(-dividend, -divisor)
    quotient, remainder = _long_division(dividend, divisor)
    if remainder == 0 or (is_nonnegative(remainder) and is_less(remainder, divisor)):
        return quotient
    if is_nonnegative(remainder + divisor) and is_less(remainder, 0):
        return quotient - 1
    return quotient + _irreducible_quotient(remainder, divisor)


def _irreducible_quotient(dividend: Size, divisor: Size) -> Size:
    terms = terms_of(dividend)
    # (f * a + b) // (f * d) is a // d when b is below f.
    for factor in _common_factors(terms, divisor):
        coarse, fine = _long_division(dividend, factor)
        smaller = exact_quotient(divisor, factor)
        if smaller is not None and is_nonnegative(fine) and is_less(fine, factor):
            return floordiv(coarse, smaller)
    # (a // d + b) // e is (a + b * d) // (d * e).
    for monomial, coefficient in terms:
        inner = monomial[0] if coefficient == 1 and len(monomial) == 1 else None
        if isinstance(inner, Call) and inner.function == "floordiv":
            rest = dividend - inner.expr
            return floordiv(inner.left + rest * inner.right, inner.right * divisor)
    return Call("floordiv", dividend, divisor).expr


def _common_factors(terms: tuple[tuple[Monomial, int], ...], divisor: Size) -> list[Size]:
    if len(terms_of(divisor)) != 1:
        return []
    [(atoms, scale)] = terms_of(divisor)
    factors = (
        from_terms([(tuple(a for a in atoms if a in monomial), math.gcd(coefficient, scale))])
        for monomial, coefficient in terms
        if monomial
    )
    return [factor for factor in dict.fromkeys(factors) if factor not in (1, divisor)]


def ceildiv(dividend: Size, divisor: Size) -> Size:
    return floordiv(dividend + divisor - 1, divisor)


def minimum(left: Size, right: Size) -> Size:
    if is_nonnegative(right - left):
        return left
    if is_nonnegative(left - right):
        return right
    return Call("min", *sorted((left, right), key=str)).expr


def maximum(left: Size, right: Size) -> Size:
    if is_nonnegative(left - right):
        return left
    if is_nonnegative(right - left):
        return right
    return Call("max", *sorted((left, right), key=str)).expr


def is_above(size: Size, bound: Size) -> Size:
    """1 if `size > bound`, else 0."""
    return minimum(maximum(size - bound, 0), 1)


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
}


def is_less(left: Size, right: Size) -> bool:
    """Whether `left < right` can be proved."""
    return is_nonnegative(right - left - 1)


def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved. False means only that no proof was found."""
    if isinstance(size, int):
        return size >= 0
    return _prove(size, 12 if len(_calls(size)) <= _MANY_CALLS else 4)


@functools.lru_cache(_CACHE_SIZE)
def _calls(size: Size) -> frozenset[Call]:
    """Those in it at any depth."""
    calls = [] if isinstance(size, int) else [x for x in size.atoms if isinstance(x, Call)]
    return frozenset(calls).union(*(_calls(side) for x in calls for side in (x.left, x.right)))


@functools.lru_cache(_CACHE_SIZE)
def _prove(size: Size, depth: int) -> bool:
    """Replaces one atom after another, outermost first, by its worst-case bound."""
    if isinstance(size, int):
        return size >= 0
    if all(coefficient > 0 for _, coefficient in size.terms) and all(
        map(_never_negative, size.atoms)
    ):
        return True
    bounded = [atom for atom in size.atoms if isinstance(atom, Call) or atom.limit is not None]
    if not bounded or depth == 0:
        return False
    atom = max(bounded, key=nesting_depth)
    if (parts := linear_in(size, atom)) is None:
        return isinstance(atom, Call) and _prove_nonlinear(size, atom, depth - 1)
    multiplier, rest = parts
    increasing = _prove(multiplier, depth - 1)
    if not increasing and not _prove(-multiplier, depth - 1):
        return False
    if isinstance(atom, Symbol):
        assert atom.limit is not None
        return _prove(rest if increasing else rest + multiplier * (atom.limit - 1), depth)
    if atom.function == "floordiv":
        if increasing and _never_negative(atom) and _prove(rest, depth - 1):
            return True
        scaled = atom.left - atom.right + 1 if increasing else atom.left
        return _prove(atom.right * (rest + 1) - 1 + multiplier * scaled, depth - 1)
    proofs = (_prove(rest + multiplier * side, depth - 1) for side in (atom.left, atom.right))
    return any(proofs) if increasing == (atom.function == "max") else all(proofs)


def _prove_nonlinear(size: Expr, call: Call, depth: int) -> bool:
    """Tries the call as each of its sides, then as a side and a slack: `min(n, 1)` as `n - s`."""

    def holds_for(value: Size) -> bool:
        terms = (
            scale * product(value if atom == call else atom.expr for atom in monomial)
            for monomial, scale in size.terms
        )
        return _prove(total(terms), depth)

    if len(size.terms) > _MANY_TERMS:
        return False
    slack, sides = symbol(f"slack {depth}"), (call.left, call.right)
    if call.function == "floordiv":
        return is_nonnegative(call.left) and holds_for(call.left - slack)
    sign = 1 if call.function == "max" else -1
    return all(map(holds_for, sides)) or any(holds_for(side + sign * slack) for side in sides)


@functools.lru_cache(_CACHE_SIZE)
def nesting_depth(atom: Atom) -> int:
    """One more than the depth of the deepest atom in its operands or its extent."""
    parts = [atom.limit] if isinstance(atom, Symbol) else [atom.left, atom.right]
    inner = (each for part in parts if isinstance(part, Expr) for each in part.atoms)
    return 1 + max(map(nesting_depth, inner), default=0)


def _never_negative(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    if atom.function == "floordiv":
        return is_nonnegative(atom.left)
    sides = is_nonnegative(atom.left), is_nonnegative(atom.right)
    return any(sides) if atom.function == "max" else all(sides)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """Replaces symbols, all at once, and simplifies."""
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size
    replaced: dict[Atom, Size] = {}
    for atom in size.atoms:
        if isinstance(atom, Symbol):
            replaced[atom] = values.get(atom, atom.expr)
        else:
            sides = substitute(atom.left, values), substitute(atom.right, values)
            replaced[atom] = FUNCTIONS[atom.function](*sides)
    return total(scale * product(replaced[a] for a in monomial) for monomial, scale in size.terms)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given that of each symbol by name."""
    if isinstance(size, int):
        return size
    result = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values[atom.name]
                continue
            left, right = evaluate(atom.left, values), evaluate(atom.right, values)
            if atom.function == "floordiv":
                term *= left // right if right else 0
            else:
                term *= min(left, right) if atom.function == "min" else max(left, right)
        result += term
    return result
