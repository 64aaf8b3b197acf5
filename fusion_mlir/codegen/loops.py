"""Builds `scf` loops and branches, with loop-invariant code motion and CSE as it emits."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, scf

from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Atom, Monomial, Size, Symbol

State: TypeAlias = Sequence[VectorValue]
_Result = TypeVar("_Result", ir.Value, VectorValue)


@attrs.define
class _OpenBlock:
    point: ir.InsertionPoint  # The end of the block, or just before a nested op that is open.
    is_branch: bool = False
    cache: dict[object, Any] = attrs.Factory(dict)
    sizes: dict[Size, ir.Value] = attrs.Factory(dict)  # The expressions that are computed here.


class Loops:
    """Tracks the open blocks, and the nesting depth at which each value is defined."""

    def __init__(self) -> None:
        self._scopes = [_OpenBlock(ir.InsertionPoint.current)]
        self._depths: dict[ir.Value, int] = {}
        self._symbols: dict[Symbol, ir.Value] = {}
        self._symbol_ids = itertools.count()

    def bind(self, symbol: Symbol, value: ir.Value) -> None:
        self._depths.setdefault(value, len(self._scopes) - 1)
        for scope in self._scopes if symbol in self._symbols else ():
            scope.sizes.clear()
        self._symbols[symbol] = value

    def fresh(self, extent: Size | None) -> Symbol:
        return Symbol(f"%{next(self._symbol_ids):04}", extent)

    def name(self, value: ir.Value, extent: Size | None = None) -> Size:
        """Wraps a non-negative `index` value as a symbol, for use in size expressions."""
        symbol = self.fresh(extent)
        self.bind(symbol, value)
        return symbol.expr

    def named(self, size: Size) -> Size:
        """Evaluates a non-negative `size` to one symbol, so expressions that use it stay small."""
        return size if isinstance(size, int) else self.name(self.index(size))

    def _depth(self, values: Iterable[ir.Value]) -> int:
        innermost, deepest, known = len(self._scopes) - 1, 0, self._depths.get
        for value in values:  # Every emitted operation comes this way, so it is a plain loop.
            if (depth := known(value, innermost)) > deepest:
                deepest = depth
        return deepest if deepest < innermost else innermost

    def hoisted(
        self,
        operands: Iterable[ir.Value],
        emit: Callable[[], _Result],
        key: object = None,
        *,
        is_load: bool = False,
    ) -> _Result:
        """Emits pure code in the outermost block that has all `operands`; once for each `key`.

        A load is never hoisted out of a branch, which may be what keeps it in bounds.
        """
        depth = self._depth(operands)
        if is_load:
            depth = max([depth, *(n for n, scope in enumerate(self._scopes) if scope.is_branch)])
        scope = self._scopes[depth]
        if key is not None and key in scope.cache:
            found: _Result = scope.cache[key]
            return found
        with scope.point:
            result = emit()
        self._depths.setdefault(result.value if isinstance(result, VectorValue) else result, depth)
        if key is not None:
            scope.cache[key] = result
        return result

    def _op(self, emit: Callable[..., ir.Value], *operands: ir.Value) -> ir.Value:
        return self.hoisted(operands, lambda: emit(*operands), (emit, *operands))

    def index(self, size: Size) -> ir.Value:
        """`size` as a value of type index."""
        if isinstance(size, int):
            if (known := self._scopes[0].cache.get(size)) is not None:
                return known
            return self.hoisted((), lambda: arith.constant(ir.IndexType.get(), size), size)
        for scope in self._scopes:
            if (known := scope.sizes.get(size)) is not None:
                return known
        # Adding the outermost terms first leaves the least work to the innermost loop.
        products = [self._product(*term) for term in size.terms]
        total, *others = sorted(products, key=lambda value: self._depth([value]))
        for other in others:
            total = self._op(arith.addi, total, other)
        self._scopes[self._depth([total])].sizes[size] = total
        return total

    def _product(self, monomial: Monomial, coefficient: int) -> ir.Value:
        factors = [self._atom(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(self.index(coefficient))
        product, *others = sorted(factors, key=lambda value: self._depth([value]))
        for other in others:
            product = self._op(arith.muli, product, other)
        return product

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.function != "floordiv":
            return self._op(arith.minsi if atom.function == "min" else arith.maxsi, left, right)
        divisor = self.index(sizes.maximum(atom.right, 1))
        divide = arith.divui if sizes.is_nonnegative(atom.left) else arith.floordivsi
        if isinstance(atom.right, int):
            return self._op(divide, left, right)
        nonzero = self._op(arith.minsi, right, self.index(1))
        return self._op(arith.muli, self._op(divide, left, divisor), nonzero)

    def compare(self, predicate: str, left: Size, right: Size) -> ir.Value:
        operands = self.index(left), self.index(right)
        test = arith.CmpIPredicate[predicate]
        return self.hoisted(operands, lambda: arith.cmpi(test, *operands), (predicate, *operands))

    @contextlib.contextmanager
    def _inside(self, op: ir.OpView, block: ir.Block) -> Iterator[None]:
        end, before = self._scopes[-1].point, ir.InsertionPoint(op)
        parents = [scope for scope in self._scopes if scope.point is end]
        for parent in parents:
            parent.point = before
        self._scopes.append(_OpenBlock(ir.InsertionPoint(block), isinstance(op, scf.IfOp)))
        try:
            with self._scopes[-1].point:
                yield
        finally:
            self._scopes.pop()
            for parent in parents:
                parent.point = end

    @contextlib.contextmanager
    def keeping_loads(self) -> Iterator[None]:
        """No load is hoisted out of what is emitted inside: code before it may write the memory."""
        self._scopes.append(_OpenBlock(self._scopes[-1].point, is_branch=True))
        try:
            yield
        finally:
            self._scopes.pop()

    def _like(self, state: State, values: Iterable[ir.Value]) -> list[VectorValue]:
        pairs = zip(state, values, strict=True)
        return self.mark_defined_here([VectorValue(value, x.dtype, x.width) for x, value in pairs])

    def mark_defined_here(self, values: list[VectorValue]) -> list[VectorValue]:
        """Records the values as defined in this block, so their users can be hoisted to it."""
        for x in values:
            self._depths.setdefault(x.value, len(self._scopes) - 1)
        return values

    def for_loop(
        self,
        start: Size,
        stop: Size,
        state: State,
        step: Callable[[Size, State], State],
        *,
        unrolled: bool = False,
    ) -> State:
        """An `scf.for` from `start`, which is not negative, that carries `state`.

        LLVM unrolls none of these loops. With `unrolled`, a static one is unrolled here.
        """
        if sizes.is_nonnegative(start - stop):
            return state
        if isinstance(count := stop - start, int) and (unrolled or count == 1):
            for number in range(count):
                state = step(start + number, state)
            return state
        bounds = self.index(start), self.index(stop), self.index(1)
        loop = scf.ForOp(*bounds, [x.value for x in state])
        with self._inside(loop, loop.body):
            counter = self.name(loop.induction_variable, stop)
            scf.yield_([x.value for x in step(counter, self._like(state, loop.inner_iter_args))])
        return self._like(state, loop.results)

    def for_each(self, start: Size, stop: Size, visit: Callable[[Size], object]) -> None:
        """A `for_loop` that carries nothing."""

        def step(counter: Size, state: State) -> State:
            visit(counter)
            return state

        self.for_loop(start, stop, (), step)

    def while_loop(
        self, start: Size, holds: Callable[[Size], ir.Value], visit: Callable[[Size], object]
    ) -> None:
        """Calls `visit` with a counter from `start`, for as long as `holds` of that."""
        index = ir.IndexType.get()
        loop = scf.WhileOp([index], [self.index(start)])
        before, after = loop.before.blocks.append(index), loop.after.blocks.append(index)
        with self._inside(loop, before):
            scf.condition(holds(self.name(before.arguments[0])), [before.arguments[0]])
        with self._inside(loop, after):
            visit(counter := self.name(after.arguments[0]))
            scf.yield_([self.index(counter + 1)])

    def repeat_while(
        self, state: State, holds: Callable[[State], VectorValue], step: Callable[[State], State]
    ) -> State:
        """Repeats `state = step(state)` for as long as `holds` of it."""
        types = [x.value.type for x in state]
        loop = scf.WhileOp(types, [x.value for x in state])
        before, after = loop.before.blocks.append(*types), loop.after.blocks.append(*types)
        with self._inside(loop, before):
            scf.condition(holds(self._like(state, before.arguments)).value, list(before.arguments))
        with self._inside(loop, after):
            scf.yield_([x.value for x in step(self._like(state, after.arguments))])
        return self._like(state, loop.results)

    def choose(self, condition: ir.Value, *arms: Callable[[], State], like: State) -> State:
        """What the first of two `arms` gives if `condition` holds, else the second."""
        op = scf.IfOp(condition, [x.value.type for x in like], has_else=True)
        for block, arm in zip((op.then_block, op.else_block), arms, strict=True):
            with self._inside(op, block):
                scf.yield_([x.value for x in arm()])
        return self._like(like, op.results)

    def if_then(self, condition: ir.Value, state: State, step: Callable[[State], State]) -> State:
        """`step(state)` if `condition` holds, else `state`."""
        return self.choose(condition, lambda: step(state), lambda: state, like=state)

    def when(self, condition: ir.Value, visit: Callable[[], object]) -> None:
        """An `if_then` that carries nothing."""
        self.if_else(condition, visit, lambda: None)

    def if_else(self, condition: ir.Value, *visits: Callable[[], object]) -> None:
        """The first of the two `visits` if `condition` holds, else the second."""
        op = scf.IfOp(condition, [], has_else=True)
        for block, visit in zip((op.then_block, op.else_block), visits, strict=True):
            with self._inside(op, block):
                visit()
                scf.yield_([])

    def if_positive(self, amount: Size, state: State, step: Callable[[State], State]) -> State:
        """`if_then` on `amount > 0`, with no branch if that is known statically."""
        if sizes.is_less(0, amount):
            return step(state)
        if sizes.is_nonnegative(-amount):
            return state
        return self.if_then(self.compare("sgt", amount, 0), state, step)

    def when_positive(self, amount: Size, visit: Callable[[], object]) -> None:
        """An `if_positive` that carries nothing."""

        def step(state: State) -> State:
            visit()
            return state

        self.if_positive(amount, (), step)
