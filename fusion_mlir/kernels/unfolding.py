"""Turns a fused function of primitives into kernels, by folding its views into addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES, Family
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import Index
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import MemRef, Term


def unfold(graph: Graph, operands: Sequence[MemRef], results: Sequence[MemRef]) -> list[Kernel]:
    """The kernels of a fused function, in order: none if its results are empty.

    The function's attributes give the sizes of its `domain`, the axes of those that are
    `reduced`, and for result `n` the axes along which it is laid out, as `layout<n>`.
    A scatter, a store, or a slice update that is `in_place`, gives two kernels: a copy of its base,
    and the update, which runs over `domain`.
    """
    if all(buffer.size == 0 for buffer in results):
        return []
    nest = graph.attributes
    variables = indices.variables_for(nest["domain"])
    reduction_axes = _without_unit_axes([variables[axis] for axis in nest["reduced"]])
    parallel_axes = _without_unit_axes(
        [variable for variable in variables if variable not in reduction_axes]
    )
    builder = TermBuilder(graph, operands, reduction_axes)
    root = graph.returned[0].defining_op
    if root is not None and is_update(root, nest):
        update = builder.update(root, results[0], indices.index_of(variables))
        return [
            builder.copy(root.inputs[0], results[0], len(variables)),
            Kernel(parallel_axes, reduction_axes, (update,)),
        ]
    if root is not None and root.name == "partition" and not root.attributes["whole"]:
        index, pairs = indices.index_of(variables), zip(graph.returned, results, strict=True)
        selected = tuple(builder.selected(root, *pair, index) for pair in pairs)
        return [Kernel(parallel_axes, reduction_axes, selected)]
    if root is not None and root.name == "nonzero":
        store = builder.nonzero(root, results[0], indices.index_of(variables))
        return [Kernel(parallel_axes, reduction_axes, (store,))]
    stores = []
    for number, ((_, value), buffer) in enumerate(zip(graph.results, results, strict=True)):
        address = indices.position([variables[axis] for axis in nest[f"layout{number}"]])
        element = builder.read(value, indices.unflatten(address, value.shape))
        stores.append(Store(terms.load(buffer, address), element))
    return [Kernel(parallel_axes, reduction_axes, tuple(stores))]


def is_update(op: Operation, nest: Mapping[str, Any]) -> bool:
    """Whether a kernel that ends in `op` changes a part of the operation's first operand."""
    return op.name in ("scatter", "store") or (op.name == "update_slice" and "in_place" in nest)


def _ranks(op: Operation) -> terms.Ranks:
    return terms.Ranks(*(op.attributes[name] for name in ("start", "count", "whole")))


def _without_unit_axes(variables: Sequence[Symbol]) -> tuple[Symbol, ...]:
    return tuple(variable for variable in variables if variable.extent != 1)


def _position_dtype(count: Size) -> DType:
    return dtypes.INT32 if sizes.is_less(count, 1 << 31) else dtypes.INT64


def neutral(kind: str, dtype: DType) -> Term:
    """The initial value of a scan: unlike 0.0, -0.0 leaves every float as it is."""
    is_float_sum = kind == "sum" and dtype in dtypes.FLOATS
    return terms.constant(-0.0 if is_float_sum else dtypes.identity(kind, dtype), dtype)


def _specialised(name: str, operands: Sequence[Term]) -> str:
    """The exponential of `x - max(x)` cannot overflow, so it has a cheaper expansion."""
    match name, operands:
        case "exp", [
            terms.Apply(name="sub", operands=(x, terms.Reduce(kind="max", operands=(y,))))
        ]:
            return terms.EXP_NONPOSITIVE if x is y else name
    return name


class TermBuilder:
    """Builds the term for one element of any value of the function."""

    def __init__(
        self, graph: Graph, operands: Sequence[MemRef], reduction_axes: Sequence[Symbol]
    ) -> None:
        self._buffers = dict(zip(graph.arguments, operands, strict=True))
        self._reduced = tuple(reduction_axes)
        self._terms: dict[tuple[Value, Index, bool], Term] = {}
        self._shared: dict[tuple[Any, ...], Term] = {}

    def read(self, value: Value, index: Index, maybe_out_of_bounds: bool = False) -> Term:
        """The index can be `maybe_out_of_bounds` only at points where the value is unused."""
        key = (value, index, maybe_out_of_bounds)
        if key not in self._terms:
            if value in self._buffers:
                address = indices.flatten(index, value.shape)
                term: Term = terms.load(
                    self._buffers[value], address, maybe_out_of_bounds=maybe_out_of_bounds
                )
                identity = (
                    value,
                    address,
                    isinstance(term, terms.Load) and term.maybe_out_of_bounds,
                )
                self._terms[key] = self._shared.setdefault(identity, term)
            else:
                self._terms[key] = self._compute(value, index, maybe_out_of_bounds)
        return self._terms[key]

    def _compute(self, value: Value, index: Index, maybe_out_of_bounds: bool) -> Term:
        op = value.defining_op
        assert op is not None
        match op.name, PRIMITIVES[op.name].family:
            case "constant", _:
                return terms.Constant(value.dtype, literal=op.attributes["value"])
            case "size", _:
                return terms.Position(value.dtype, indices=(op.attributes["value"],))
            case "iota", _:
                return terms.Position(value.dtype, indices=index)
            case "gather", _:
                at, valid = self._look_up(op, index, maybe_out_of_bounds)
                could_be_empty = not sizes.is_less(0, op.inputs[0].shape[op.attributes["axis"]])
                element = self.read(op.inputs[0], at, maybe_out_of_bounds or could_be_empty)
                return terms.apply("select", valid, element, terms.constant(0, value.dtype))
            case _, Family.ELEMENTWISE:
                operands = []
                for operand in op.inputs:  # A comprehension would deepen the recursion.
                    operands.append(self.read(operand, index, maybe_out_of_bounds))
                term = terms.apply(_specialised(op.name, operands), *operands, dtype=value.dtype)
                return self._shared.setdefault((op.name, value.dtype, *operands), term)
            case _, Family.MOVEMENT:
                *first, last = indices.sources(op, index)
                maybe_out_of_bounds = maybe_out_of_bounds or bool(first)
                element = self.read(op.inputs[last.operand], last.index, maybe_out_of_bounds)
                for source in first:
                    chosen = self.read(op.inputs[source.operand], source.index, maybe_out_of_bounds)
                    element = terms.apply("select", terms.inside(source.margins), chosen, element)
                return element
        # Fusion reads a collective only at the kernel's own index, which is always in range.
        if maybe_out_of_bounds:
            return self.read(value, index)
        return terms.cast(self.collective(op, value, index), value.dtype)

    def collective(self, op: Operation, value: Value, index: Index) -> Term:
        x, attributes = op.inputs[0], op.attributes
        wide = dtypes.accumulator(x.dtype)
        along = indices.position(self._reduced)
        if op.name == "matmul":
            factor_reads = zip(op.inputs, indices.factor_indices(index, along), strict=True)
            factors = [terms.cast(self.read(operand, at), wide) for operand, at in factor_reads]
            return self._reduce("sum", terms.apply("mul", *factors))
        if op.name == "reduce":
            at = indices.spread(index, x.shape, attributes["axes"], self._reduced)
            return self._reduce(attributes["kind"], terms.cast(self.read(x, at), wide))
        element = self.read(x, index)
        if op.name == "scan":
            operands = terms.cast(element, wide), neutral(attributes["kind"], wide)
            return terms.Scan(wide, operands, kind=attributes["kind"]) if self._reduced else element
        gives_indices = value.index == 1
        if not self._reduced:
            return terms.constant(0, value.dtype) if gives_indices else element
        return terms.Sorted(
            value.dtype,
            (element,),
            descending=attributes["descending"],
            gives_indices=gives_indices,
            ranks=_ranks(op) if op.name == "partition" else None,
        )

    def _reduce(self, kind: str, element: Term) -> Term:
        if not kind.startswith("arg"):
            return terms.Reduce(element.dtype, (element,), kind=kind) if self._reduced else element
        dtype = _position_dtype(indices.count(self._reduced))
        where = terms.Position(dtype, indices=(indices.position(self._reduced),))
        return terms.Reduce(dtype, (element, where), kind=kind) if self._reduced else where

    def _look_up(
        self, op: Operation, index: Index, maybe_out_of_bounds: bool
    ) -> tuple[Index, Term]:
        """The index that a gather or scatter accesses, forced into range, and its validity."""
        axis = op.attributes["axis"]
        size = op.inputs[0].shape[axis]
        wanted = terms.cast(self.read(op.inputs[1], index, maybe_out_of_bounds), dtypes.INT64)
        limit = terms.Position(dtypes.UINT64, indices=(size,))
        valid = terms.apply("lt", terms.cast(wanted, dtypes.UINT64), limit, dtype=dtypes.BOOL)
        forced = terms.apply("select", valid, wanted, terms.constant(0, dtypes.INT64))
        lookup = terms.Lookup(f"?{len(self._terms)}", sizes.maximum(size, 1), term=forced)
        return replace(index, axis, 0 if size == 1 else lookup.expr), valid

    def copy(self, base: Value, result: MemRef, first_variable: int) -> Kernel:
        variables = indices.variables_for(base.shape, first_variable)
        element = self.read(base, indices.index_of(variables))
        store = Store(terms.load(result, indices.position(variables)), element)
        return Kernel(_without_unit_axes(variables), (), (store,))

    def selected(self, op: Operation, value: Value, result: MemRef, index: Index) -> Store:
        """The store of a partition that keeps only some ranks, for the rank at `index`."""
        axis, ranks = op.attributes["axis"], _ranks(op)
        place = index[axis] - ranks.start
        target = terms.load(result, indices.flatten(replace(index, axis, place), value.shape))
        is_kept = terms.inside([place, ranks.count - 1 - place])
        return Store(target, self.collective(op, value, index), condition=is_kept)

    def nonzero(self, op: Operation, result: MemRef, index: Index) -> Store:
        """Stores a position where the mask holds, after as many as came before it."""
        [mask], axis = op.inputs, op.attributes["axis"]
        position = terms.Position(dtypes.INT64, indices=(index[axis],))
        if not self._reduced:
            return Store(terms.load(result, indices.flatten(index, mask.shape)), position)
        holds = self.read(mask, index)
        one = terms.cast(holds, dtypes.INT64)
        so_far = terms.Scan(dtypes.INT64, (one, neutral("sum", dtypes.INT64)), kind="sum")
        before = terms.Lookup("?rank", mask.shape[axis], term=terms.apply("sub", so_far, one))
        address = indices.flatten(replace(index, axis, before.expr), mask.shape)
        return Store(terms.load(result, address), position, condition=holds)

    def update(self, op: Operation, result: MemRef, index: Index) -> Store:
        """The store of a scatter or a slice update, for the element of its updates at `index`."""
        element = self.read(op.inputs[2 if op.name == "scatter" else 1], index)
        shape = op.inputs[0].shape
        if op.name != "scatter":
            at = indices.sliced(index, op.attributes["starts"], op.attributes["steps"])
            mask = self.read(op.inputs[2], index) if op.name == "store" else None
            if isinstance(mask, terms.Constant) and mask.literal.number:
                mask = None
            return Store(terms.load(result, indices.flatten(at, shape)), element, condition=mask)
        at, valid = self._look_up(op, index, False)
        return Store(
            terms.load(result, indices.flatten(at, shape)), element, op.attributes["kind"], valid
        )
