"""Reverse-mode differentiation: one backward sweep, which records more primitives."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from fusion_mlir.autodiff import accumulators, activity, composites, cotangents
from fusion_mlir.autodiff.accumulators import Accumulator, Patch
from fusion_mlir.autodiff.activity import Activity
from fusion_mlir.autodiff.cotangents import Cotangent
from fusion_mlir.autodiff.regions import Linearised, Seed
from fusion_mlir.ir import build, control, dtypes
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.values import Operation, Value, record


def variable(x: Value) -> Value:
    """A copy of `x` to differentiate by. Other uses of `x` then count as constants."""
    return record("reshape", x, shape=x.shape)


def detached(x: Value) -> Value:
    """The same floats, with no derivative."""
    return x.bitcast(dtypes.signed_like(x.dtype)).bitcast(x.dtype)


def gradients(total: Value, variables: Sequence[Value]) -> list[Value]:
    """The gradient of `total`, of rank 0, with respect to each result of `variable`.

    That of `x + iy` is `dL/dx + i dL/dy`, the direction of steepest ascent.
    """
    return value_and_gradients(total, variables)[1]


def value_and_gradients(total: Value, variables: Sequence[Value]) -> tuple[Value, list[Value]]:
    """`gradients`, after a value equal to `total` that shares their run of each loop."""
    given = [(x, Activity.ACTIVE) for x in variables]
    sweep = _Sweep(toposort([total], variables)[0], given, [total], [total], is_region=False)
    [total] = sweep.results
    sweep.add(total, Cotangent(build.full((), 1, total.dtype)))
    sweep.run()
    found = (sweep.take(x) or accumulators.zero(x, with_mask=False) for x in variables)
    return total, [cotangent.value.conj() for cotangent in found]


def _ancestry(results: Sequence[Value], x: Value) -> tuple[list[Operation], list[Value]]:
    """`toposort`, which stops at the operation that defines `x`."""
    return toposort(results, x.defining_op.outputs if x.defining_op else [x])


def operations_between(x: Value, results: Sequence[Value]) -> list[Operation] | None:
    """Those by which the results depend on `x`. None if they may also do so outside this region."""
    operations, leaves = _ancestry(results, x)
    if any(isinstance(leaf, Seed) for leaf in leaves):
        return None
    active = activity.activities(operations, [(x, Activity.ACTIVE)])
    return [op for op in operations if not active.keys().isdisjoint(op.inputs)]


def tangents(results: Sequence[Value], x: Value, direction: Value) -> list[Value]:
    """The slopes of real results as `x` moves in a direction: the backward sweep, transposed."""
    seeds = [variable(accumulators.zero(y, with_mask=False).value) for y in results]
    sweep = _Sweep(
        _ancestry(results, x)[0], [(x, Activity.ACTIVE)], results, results, is_region=False
    )
    for result, seed in zip(sweep.results, seeds, strict=True):
        sweep.add(result, Cotangent(seed))
    sweep.run()
    pulled = (sweep.take(x) or accumulators.zero(x, with_mask=False)).value
    return gradients(build.reduce(pulled * direction, range(x.ndim), "sum", keepdims=False), seeds)


def _region_sweep(region: Graph, parameters: Sequence[Activity], finals: Collection[int]) -> _Sweep:
    given, wanted = zip(region.arguments, parameters, strict=True), region.returned
    return _Sweep(region.operations, given, wanted, [wanted[n] for n in finals], is_region=True)


class _Sweep:
    """A block's operations, in which loops and branches have tapes, and the cotangents so far."""

    def __init__(
        self,
        operations: Sequence[Operation],
        given: Iterable[tuple[Value, Activity]],
        results: Sequence[Value],
        wanted: Sequence[Value],
        *,
        is_region: bool,
    ) -> None:
        self._activities, self._is_region = activity.activities(operations, given), is_region
        self._sums: dict[Value, Accumulator] = {}
        self._linearised: dict[Operation, Linearised] = {}
        self.operations, self.results = list(operations), list(results)
        if any(op.is_control for op in operations):
            self._add_tapes(activity.useful(operations, wanted))

    def _activity(self, value: Value) -> Activity:
        return self._activities.get(value, Activity.CONSTANT)

    def _add_tapes(self, useful: Collection[Value]) -> None:
        """Replaces each loop or branch that has a derivative, and so records what follows again."""
        copies: dict[Value, Value] = {}
        originals, self.operations = self.operations, []
        shared, made = composites.shared_calls(originals, useful), dict[Operation, Operation]()
        for op in originals:
            inputs = tuple([copies.get(value, value) for value in op.inputs])
            wanted = [x.index for x in op.outputs if x in useful and self._activity(x)]
            if (whole := shared.get(op, op)) in made:
                copies.update(zip(op.outputs, made[whole].outputs, strict=True))
                continue
            if whole is not op:
                unset = [control.unset(spec) for spec in whole.result_types]
                self.operations += toposort(unset)[0]
                copy = whole.with_inputs((*unset, *inputs[len(unset) :]))
            elif op.is_control and wanted and op not in shared:
                operands = list(map(self._activity, inputs))
                linearised = Linearised(op, inputs, operands, wanted, _region_sweep)
                *empty_tapes, copy = toposort(linearised.outputs, inputs)[0]
                self.operations += empty_tapes
                self._linearised[copy] = linearised
            elif inputs != op.inputs or (copies and (wanted or self._is_region)):
                copy = op.with_inputs(inputs)
            else:
                copy = op
            self.operations.append(copy)
            if op in shared:
                made[whole] = copy
            if copy is op:
                continue
            for old, new in zip(op.outputs, copy.outputs, strict=False):
                copies[old], self._activities[new] = new, self._activity(old)
        self.results = [copies.get(value, value) for value in self.results]

    def add(self, value: Value, part: Cotangent | Patch) -> None:
        if self._activity(value) is Activity.ACTIVE and isinstance(part, Cotangent):
            part = Cotangent(part.value)
        if self._activity(value):
            self._sums.setdefault(value, Accumulator()).add(part)

    def take(self, value: Value) -> Cotangent | None:
        """Removes what has been added for a value, and gives the sum."""
        if (found := self._sums.pop(value, None)) is None:
            return None
        return found.total(value, with_mask=self._activity(value) is Activity.MASKED)

    def run(self) -> None:
        for op in reversed(self.operations):
            if self._sums.keys().isdisjoint(op.outputs):
                continue
            if op.is_control:
                self._pull_back_control(op)
                continue
            with AtLocation(op.location.of_gradient()):
                if self._is_region:
                    self._pass_patches(op)
                if (cotangent := self.take(result := op.outputs[0])) is not None:
                    with_masks = self._activity(result) is Activity.MASKED
                    for operand, part in _backward(op, cotangent, with_masks=with_masks):
                        self.add(operand, part)

    def _pull_back_control(self, op: Operation) -> None:
        if (rule := composites.loop_rule(op)) is None:
            return self._linearised[op].pull_back(self)
        with AtLocation(op.location.of_gradient()):
            stacks, given = op.inputs[len(op.outputs) :], map(self.take, op.outputs)
            parts = rule(stacks, op.outputs, [each and each.value for each in given])
            for stack, part in zip(stacks, parts, strict=True):
                if part is not None:
                    self.add(stack, Cotangent(build.conform(part, stack.shape)))

    def _pass_patches(self, op: Operation) -> None:
        """Passes on to the operand what can be added to its cotangent in place."""
        found = self._sums[result := op.outputs[0]]
        if op.name == "gather" and (cotangent := self.take(result)) is not None:
            self.add(op.inputs[0], accumulators.through_gather(op, cotangent))
        elif accumulators.is_small_slice(op):
            self.add(op.inputs[0], accumulators.through_view(op, self._sums.pop(result).added_to))
        elif op.name in ("slice", "reshape", "permute") and found.patches:
            patches = Accumulator(None, self._sums.pop(result).patches)
            self.add(op.inputs[0], accumulators.through_view(op, patches.patched))
            if found.dense is not None:
                self.add(result, found.dense)


def _backward(
    op: Operation, cotangent: Cotangent, *, with_masks: bool
) -> Iterator[tuple[Value, Cotangent]]:
    """The operands of `op`, or of the composite function that ends in it, with their cotangents."""
    result = op.outputs[0]
    if (composite := composites.match(result)) is None:
        parts = cotangents.pull_back(op, cotangent, with_masks=with_masks)
        yield from ((x, p) for x, p in zip(op.inputs, parts, strict=False) if p is not None)
        return
    partials, operands = composite
    derivatives = partials(result, *(operand.applied() for operand in operands))
    for operand, derivative in zip(operands, derivatives, strict=True):
        if derivative is not None:
            part = cotangent.masked(cotangent.value * derivative)
            for view in operand.views:
                [pulled] = cotangents.pull_back(view, part, with_masks=with_masks)
                assert pulled is not None
                part = pulled
            yield operand.source, part
