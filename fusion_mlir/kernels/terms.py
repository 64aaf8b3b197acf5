"""Terms: the scalar expression that a kernel computes at one point of its loop nest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Literal as OneOf

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType, Literal, Number
from fusion_mlir.ir.primitives import MATHS
from fusion_mlir.ir.sizes import Size, Symbol

EXP_NONPOSITIVE = "exp_nonpositive"
# The primitive that each kind of reduction, scan or scatter applies.
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@attrs.frozen(eq=False)
class MemRef:
    """A flat buffer. A `stack` one belongs to one workgroup; a `scalar` is a launch constant.

    With `words_of`, it is a view: each int32 holds so many integers of that buffer, extended alike.
    """

    name: str
    dtype: DType
    size: Size
    space: OneOf["device", "stack", "scalar"] = "device"
    words_of: tuple[MemRef, int] | None = None

    @property
    def base(self) -> MemRef:
        return self if self.words_of is None else self.words_of[0]


@attrs.frozen(eq=False, repr=False)
class Term:
    """A node of the expression DAG, compared by identity. `indices` are index expressions."""

    dtype: DType
    operands: tuple[Term, ...] = ()
    indices: tuple[Size, ...] = ()

    @functools.cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        """The data-dependent indices that occur in `indices`."""
        found = (s for s in sizes.symbols_of(*self.indices) if isinstance(s, Lookup))
        return tuple(sorted(found, key=lambda lookup: lookup.name))

    @property
    def children(self) -> tuple[Term, ...]:
        if not self.indices or not self.lookups:
            return self.operands
        return (*self.operands, *(lookup.term for lookup in self.lookups))

    @functools.cached_property
    def variables(self) -> frozenset[Symbol]:
        """The induction variables that the term depends on, other than through a reduction."""
        if isinstance(self, Reduce):
            return frozenset()
        own = (s for s in sizes.symbols_of(*self.indices) if s.extent is not None)
        found = frozenset(symbol for symbol in own if not isinstance(symbol, Lookup))
        for child in self.children:
            found |= child.variables
        return found


@attrs.frozen(cache_hash=True, repr=False)
class Lookup(Symbol):
    """An index that comes from data, as in a gather. `term` is an int64, already in range."""

    term: Term = attrs.field(kw_only=True)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Constant(Term):
    literal: Literal


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Position(Term):
    """The value of the index expression `indices[0]`, like `linalg.index`."""


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Inside(Term):
    """A bounds check: true if none of `indices` is negative.

    Each of those is a *margin*, the distance to one bound: `i` and `n - 1 - i` for `0 <= i < n`.
    """


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Load(Term):
    """The element at `indices[0]`. It may be out of bounds only where a select discards it."""

    buffer: MemRef
    maybe_out_of_bounds: bool = False

    @property
    def address(self) -> Size:
        return self.indices[0]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Apply(Term):
    """An element-wise primitive."""

    name: str


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Reduce(Term):
    """Combines `operands[0]` over the kernel's reduction axes.

    For argmax and argmin the result is `operands[1]` at the point of the extremum.
    """

    kind: str


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Scan(Term):
    """The inclusive scan of `operands[0]` along the reduction axes, starting from `operands[1]`."""

    kind: str

    @property
    def is_reassociable(self) -> bool:
        """False for float products: a partial one could overflow where the running one does not."""
        return self.kind != "prod" or self.dtype not in dtypes.FLOATS


@attrs.frozen
class Ranks:
    """The ranks that a `partition` puts in order. With `whole` it stores the others too."""

    start: Size
    count: Size
    whole: bool


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Sorted(Term):
    """`operands[0]` sorted along the reduction axes, or the source index of each element.

    With `ranks`, a full sort is still right, but more than is needed.
    """

    descending: bool
    gives_indices: bool
    ranks: Ranks | None = None


def constant(number: Number, dtype: DType) -> Term:
    return Constant(dtype, literal=Literal.of(number, dtype))


def load(buffer: MemRef, address: Size, *, maybe_out_of_bounds: bool = False) -> Load:
    if (
        maybe_out_of_bounds
        and sizes.is_nonnegative(address)
        and sizes.is_less(address, buffer.size)
    ):
        maybe_out_of_bounds = False
    return Load(
        buffer.dtype, indices=(address,), buffer=buffer, maybe_out_of_bounds=maybe_out_of_bounds
    )


def apply(name: str, *operands: Term, dtype: DType | None = None) -> Term:
    dtype = operands[-1].dtype if dtype is None else dtype
    if name == "select" and isinstance(operands[0], Constant):
        return operands[1] if operands[0].literal.number else operands[2]
    return Apply(dtype, operands, name=name)


def cast(term: Term, dtype: DType) -> Term:
    return term if term.dtype == dtype else apply("cast", term, dtype=dtype)


def inside(margins: Iterable[Size]) -> Term:
    """A bounds check on `margins`, folded as far as their signs are known."""
    undecided = tuple(dict.fromkeys(m for m in margins if not sizes.is_nonnegative(m)))
    if not undecided or any(sizes.is_less(margin, 0) for margin in undecided):
        return constant(not undecided, dtypes.BOOL)
    return Inside(dtypes.BOOL, indices=undecided)


def walk(roots: Iterable[Term], stop: Container[Term] = ()) -> list[Term]:
    """The terms under `roots` in post-order. It neither lists nor enters those in `stop`."""
    order: dict[Term, None] = {}
    path: list[Term] = []
    pending = [iter(roots)]  # For the roots and for each term on the path, the children to come.
    while pending:
        for term in pending[-1]:
            if term not in order and term not in stop:
                path.append(term)
                pending.append(iter(term.children))
                break
        else:
            pending.pop()
            if path:
                order[path.pop()] = None
    return list(order)


def loads(roots: Iterable[Term], stop: Container[Term] = ()) -> list[Load]:
    """The loads among what `walk` gives."""
    return [term for term in walk(roots, stop) if isinstance(term, Load)]


def arithmetic_cost(name: str) -> int:
    """Roughly the vector instructions that a primitive takes."""
    if name in (*MATHS, "rem", "gcd", EXP_NONPOSITIVE):
        return 20
    return 6 if name in ("div", "sqrt") else 1


def cost(terms: Iterable[Term]) -> int:
    return sum(arithmetic_cost(term.name) for term in terms if isinstance(term, Apply))


class TermRewriter:
    """Copies terms with variables and terms substituted, and folds the copies.

    With `maybe_out_of_bounds`, every load that changes is marked so, unless it is provably in
    bounds.
    """

    def __init__(
        self,
        variables: Mapping[Symbol, Size] | None = None,
        terms: Mapping[Term, Term] | None = None,
        *,
        maybe_out_of_bounds: bool = False,
    ) -> None:
        self._variables = dict(variables or {})
        self._copies = dict(terms or {})
        self._maybe_out_of_bounds = maybe_out_of_bounds

    def index(self, size: Size) -> Size:
        for symbol in sizes.symbols_of(size):
            if isinstance(symbol, Lookup) and symbol not in self._variables:
                self._variables[symbol] = attrs.evolve(symbol, term=self(symbol.term)).expr
        return sizes.substitute(size, self._variables)

    def __call__(self, root: Term) -> Term:
        for term in walk([root], self._copies):
            self._copies[term] = self._copy(term, self._copies.__getitem__)
        return self._copies[root]

    def _copy(self, term: Term, copied: Callable[[Term], Term]) -> Term:
        operands = tuple(map(copied, term.operands))
        indices = tuple(map(self.index, term.indices))
        if operands == term.operands and indices == term.indices:
            return term
        match term:
            case Load():
                return load(
                    term.buffer,
                    indices[0],
                    maybe_out_of_bounds=term.maybe_out_of_bounds or self._maybe_out_of_bounds,
                )
            case Inside():
                return inside(indices)
            case Apply():
                return apply(term.name, *operands, dtype=term.dtype)
        return attrs.evolve(term, operands=operands, indices=indices)
