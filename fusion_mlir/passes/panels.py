"""Packs the weights behind a matmul's right operand into panels, each in its own dtype."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import VIEWS, Family
from fusion_mlir.ir.shape_rules import inverse_permutation
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.ir.values import Operation, Value, new_operation
from fusion_mlir.kernels import contractions, dot_products, indices
from fusion_mlir.kernels.gpu_choice import SKINNY_ROWS
from fusion_mlir.kernels.indices import Index, estimate
from fusion_mlir.passes.rules.rewriter import defined_by
from fusion_mlir.targets import Target


@attrs.frozen
class _Layout:
    """Panels of `width` columns. In one, each column holds `group` steps of the depth together."""

    batch: tuple[Symbol, ...]
    column: Symbol
    width: int
    group: int


@attrs.define
class Packer:
    """Adds operations that pack to `at_load`, and views that undo the packing to `per_call`."""

    target: Target
    at_load: list[Operation]
    per_call: list[Operation]
    # Whether a value is known at load, and no larger than the weights that it comes from.
    is_stored: Callable[[Value], bool]
    widened: Container[Value]
    # For each value that was packed, an equal view of its panels.
    views: dict[Value, Value] = attrs.Factory(dict)
    _packed: dict[tuple[Any, ...], Value] = attrs.Factory(dict)
    _location: Location = attrs.Factory(lambda: Location(""))

    def packed(self, left: Value, right: Value, location: Location) -> Value:
        """A matmul's right operand, as it follows from packed panels if it is made of weights."""
        *batch, _, column = indices.variables_for(right.shape)
        columns = indices.extent(column)
        if not isinstance(columns, int) or columns < contractions.MIN_COLUMNS:
            return right
        self._location, matrices = location, right
        if (view := defined_by(right, "broadcast")) is not None:
            [matrices] = view.inputs
        is_weight = self.is_stored(matrices) or matrices in self.widened
        if not is_weight or matrices.shape[-2:] != right.shape[-2:]:
            return right
        if self.target.kind == "cuda":
            matrices = self._by_columns(matrices, left.shape[-2])
            return self._view(self.per_call, "broadcast", matrices, right.shape)
        tile = contractions.register_tile(self.target, dtypes.accumulator(right.dtype), columns)
        layout = _Layout(tuple(batch), column, tile.columns, 1)
        index = indices.index_of(indices.variables_for(matrices.shape))
        form, cast = dot_products.form_for(self.target), defined_by(matrices, "cast")
        narrow = matrices if cast is None else cast.inputs[0]
        is_dot = form and (matrices.dtype, narrow.dtype) == (dtypes.INT32, form.right)
        if form and cast and is_dot and self.is_stored(narrow) and narrow not in self.widened:
            panels = self._pack(narrow, index, attrs.evolve(layout, group=form.group))
            matrices = self._add(self.per_call, "cast", [panels], dtype=matrices.dtype)
        else:
            matrices = self._pack_sources(matrices, index, layout, {})
        return self._view(self.per_call, "broadcast", matrices, right.shape)

    def _by_columns(self, x: Value, rows: sizes.Size) -> Value:
        """On CUDA a panel is one column. Integer tensor cores need that, and a few rows gain."""
        if (cast := defined_by(x, "cast")) is not None and x in self.widened:
            narrow = self._by_columns(cast.inputs[0], rows)
            return self._add(self.per_call, "cast", [narrow], dtype=x.dtype)
        if x in self.widened or (x.dtype.itemsize > 2 and sizes.is_less(SKINNY_ROWS, rows)):
            return x
        if (x,) not in self._packed:
            swap, view = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2), defined_by(x, "permute")
            if view is not None and view.attributes["axes"] == swap:
                [columns] = view.inputs
            else:
                columns = self._add(self.at_load, "permute", [x], axes=swap)
            self._packed[x,] = self._add(self.per_call, "permute", [columns], axes=swap)
        return self._packed[x,]

    def _pack_sources(
        self, x: Value, index: Index, layout: _Layout, done: dict[tuple[Value, Index], Value]
    ) -> Value:
        """`x`, which is read at `index`, computed from packed copies of the stored values in it."""
        op = x.defining_op
        if layout.column not in sizes.symbols_of(*index):
            return x
        if op is None or (self.is_stored(x) and x not in self.widened):
            return self._pack(x, index, layout) if layout.column.expr in index else x
        if x not in self.widened and op.name not in VIEWS:
            return x
        if (x, index) not in done:
            inputs, reads = list(op.inputs), [(n, index) for n in range(len(op.inputs))]
            if op.family is Family.MOVEMENT:
                reads = [(source.operand, source.index) for source in indices.sources(op, index)]
            for n, at in reads:
                inputs[n] = self._pack_sources(inputs[n], at, layout, done)
            self.per_call.append(op.with_inputs(tuple(inputs)))
            done[x, index] = self.per_call[-1].outputs[0]
        return done[x, index]

    def _pack(self, x: Value, index: Index, layout: _Layout) -> Value:
        """`x`, as a view of a copy in which each panel of columns is contiguous."""
        across = index.index(layout.column.expr)
        outer = [a for a, at in enumerate(index) if sizes.as_symbol(at) in layout.batch]
        key = x, across, *outer, layout.width, layout.group
        if key in self._packed:
            return self._packed[key]
        inner = [axis for axis in range(x.ndim) if axis != across and axis not in outer]
        padded, split, first = list(map(estimate, x.shape)), list[int](), {}
        for axis in range(x.ndim):
            is_depth = layout.group > 1 and axis == x.ndim - 2
            part = layout.width if axis == across else layout.group if is_depth else 1
            padded[axis] += -padded[axis] % part
            first[axis] = len(split)
            split += [padded[axis] // part, part] if part > 1 else [padded[axis]]
        order = [first[axis] for axis in (*outer, across, *inner)] + [first[across] + 1]
        order += [axis for axis in range(len(split)) if axis not in order]

        zeros, y = (0,) * x.ndim, x
        if (high := tuple(new - old for new, old in zip(padded, x.shape, strict=True))) != zeros:
            zero = self._add(self.at_load, "constant", [], value=Literal.of(0, x.dtype))
            y = self._add(self.at_load, "pad", [y, zero], low=zeros, high=high, interior=zeros)
        y = self._add(self.at_load, "reshape", [y], shape=tuple(split))
        y = self._add(self.at_load, "permute", [y], axes=tuple(order))
        y = self._add(self.per_call, "permute", [y], axes=inverse_permutation(order))
        y = self._add(self.per_call, "reshape", [y], shape=tuple(padded))
        if y.shape != x.shape:
            steps = (1,) * x.ndim
            y = self._add(self.per_call, "slice", [y], starts=zeros, shape=x.shape, steps=steps)
        self._packed[key] = y
        self._note_view(x, y)
        return y

    def _note_view(self, x: Value, view: Value) -> None:
        self.views.setdefault(x, view)
        if (op := x.defining_op) is not None and op.name == "permute":
            axes = inverse_permutation(op.attributes["axes"])
            self._note_view(op.inputs[0], self._add(self.per_call, "permute", [view], axes=axes))
        elif op is not None and op.name == "reshape":
            [source] = op.inputs
            self._note_view(source, self._view(self.per_call, "reshape", view, source.shape))

    def _view(self, operations: list[Operation], name: str, x: Value, shape: sizes.Shape) -> Value:
        return x if x.shape == shape else self._add(operations, name, [x], shape=shape)

    def _add(
        self, operations: list[Operation], name: str, inputs: Sequence[Value], **attributes: Any
    ) -> Value:
        operations.append(new_operation(name, tuple(inputs), attributes, self._location))
        return operations[-1].outputs[0]
