"""Verifies kernels that were read from text: their loop nests, their limits and their schedules."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.primitives import Family
from fusion_mlir.ir.sizes import Expr, Symbol
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import indices, schedules, unfolding
from fusion_mlir.kernels.attention import ATTENTION
from fusion_mlir.kernels.indices import Index
from fusion_mlir.kernels.terms import MemRef, Term
from fusion_mlir.passes.fusion.grouping import loop_nest_of
from fusion_mlir.passes.fusion.groups import reduced_count
from fusion_mlir.passes.fusion.outlining import kernels_of
from fusion_mlir.targets import Target

_MAX_CHAIN = 200  # Unfolding recurses along it.
_SCRATCH_BUFFERS = 3  # What a schedule may bind beside the kernel's own.
_REMEDY = "delete its domain, reduced and layout attributes to have them inferred"


def verified_kernels(graph: Graph, target: Target) -> Graph:
    """The graph, with each call either inlined or to a complete kernel that `target` can run.

    A function that has neither a schedule nor a loop nest is only a helper, and is inlined. A
    kernel that lacks one of the two gets it here. Raises FormatError, with the kernel's line.
    """
    graph = inline_calls(graph, _is_kernel)
    completed: dict[int, Graph] = {}

    def with_kernel(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op.is_control:
            regions = tuple(region.clone(with_kernel) for region in op.regions)
            return attrs.evolve(op, inputs=inputs, regions=regions).outputs
        for function in op.regions:
            if id(function) not in completed:
                try:
                    completed[id(function)] = _verified(function, target)
                except FormatError as error:
                    place = function.location or f"@{op.attributes['callee']}"
                    raise FormatError(f"{error}\n  in {place}") from None
        regions = tuple(completed[id(function)] for function in op.regions)
        return attrs.evolve(op, inputs=inputs, regions=regions).outputs

    return graph.clone(with_kernel) if any(op.regions for op in graph.operations) else graph


def fitted_kernels(graph: Graph, target: Target) -> Graph:
    """Inlines the verified kernels that do not suit this other target, or these new sizes."""

    @functools.cache
    def fits(function: Graph) -> bool:
        try:
            _verified(function, target)
        except FormatError:
            return False
        return True

    return inline_calls(graph, lambda call: _is_kernel(call) and fits(call.regions[0]))


def _is_kernel(call: Operation) -> bool:
    return not {"schedule", "domain"}.isdisjoint(call.regions[0].attributes)


def _verified(function: Graph, target: Target) -> Graph:
    schedule = function.attributes.get("schedule")
    if schedule is not None and schedule not in schedules.NAMES:
        known = ", ".join(schedules.NAMES)
        raise FormatError(f"there is no schedule {schedule!r:.60}; use one of {known}")
    if schedule == ATTENTION:
        function = verified_kernels(function, target)
        calls = function.operations
        are_kernels = all(op.name == CALL and "domain" in op.regions[0].attributes for op in calls)
        if not (are_kernels and len(calls) == 3 and function.returned == [*calls[2].outputs]):
            raise FormatError(
                f"the schedule {schedule!r} needs a function that calls three kernels"
            )
    else:
        function = _with_loop_nest(inline_calls(function))
    _check_limits(function, target)
    fitting = schedules.fitting(kernels_of(function).kernels, target)
    if schedule is None:
        return attrs.evolve(
            function, attributes=Attributes({**function.attributes, "schedule": fitting[0]})
        )
    if schedule not in fitting:
        others = f"; use {' or '.join(fitting)}" if fitting else ""
        raise FormatError(
            f"the schedule {schedule!r} does not fit this kernel on {target.name}{others}"
        )
    return function


def _check_limits(function: Graph, target: Target) -> None:
    buffers = len(function.arguments) + len(function.results)
    # A value of rank 0 may come as a launch constant, in place of a binding.
    bindings = buffers - sum(not value.shape for value in function.arguments)
    words = len(function.arguments) + 2 * len(function.symbols)
    if bindings + _SCRATCH_BUFFERS > target.max_bindings or words > target.max_constant_words:
        raise FormatError(f"the kernel has more operands than {target.name} allows; split it")


def _with_loop_nest(function: Graph) -> Graph:
    function = function.pruned()
    if not function.results or len(set(function.returned)) < len(function.results):
        raise FormatError("a kernel returns at least one value, and each value once")
    depths: dict[Value, int] = {}
    is_empty = all(value.size == 0 for value in function.returned)
    for op in function.operations:
        if op.name in ("conv", "scalar", "check"):
            raise FormatError(f"a kernel cannot hold a {op.name}; move that into the caller")
        if not is_empty and any(value.size == 0 for value in (*op.inputs, *op.outputs)):
            raise FormatError(f"the kernel has an empty tensor at {op.location}")
        depth = 1 + max((depths.get(value, 0) for value in op.inputs), default=0)
        depths.update(dict.fromkeys(op.outputs, depth))
        if depth > _MAX_CHAIN:
            raise FormatError(f"a kernel can chain at most {_MAX_CHAIN} operations; split it")
    if "domain" not in function.attributes:
        nest = loop_nest_of(function)
        function = attrs.evolve(function, attributes=Attributes({**nest, **function.attributes}))
    if not is_empty and (fault := next(_faults(function), None)) is not None:
        raise FormatError(f"{fault}; {_REMEDY}")
    return function


def _faults(function: Graph) -> Iterator[str]:
    """Each way in which the function's loop nest does not compute its results."""
    nest = function.attributes
    domain = nest["domain"]
    if not isinstance(domain, tuple) or not all(_is_size(size) for size in domain):
        yield "domain must list the sizes of the loops"
    layouts = [f"layout{number}" for number in range(len(function.results))]
    for name in ("reduced", *layouts):
        axes = nest.get(name)
        valid = isinstance(axes, tuple) and all(
            type(a) is int and 0 <= a < len(domain) for a in axes
        )
        if not valid or len(set(nest[name])) < len(nest[name]):
            yield f"{name} must list distinct axes of the domain"
    looping = [axis for axis, size in enumerate(domain) if size != 1]
    reduced = [axis for axis in nest["reduced"] if axis in looping]
    parallel = [axis for axis in looping if axis not in reduced]
    collectives = [op for op in function.operations if op.family is Family.COLLECTIVE]
    root = function.returned[0].defining_op
    is_update = root is not None and unfolding.is_update(root, nest)
    if "in_place" in nest and not is_update:
        yield "only a kernel that ends in an update_slice is in_place"
    anchors = [op for op in collectives if op.name not in ("reduce", "matmul")]
    if anchors or is_update:
        if root is None or {*collectives, *(v.defining_op for v in function.returned)} != {root}:
            name = anchors[0].name if anchors else "slice update"
            yield f"a {name} ends its kernel, and shares it with no other collective or result"
        assert root is not None
        axes = [root.attributes["axis"]] if "axis" in root.attributes else []
        if (domain, [*nest["reduced"]]) != (root.inputs[-1].shape, axes):
            yield f"this {root.name} needs the domain {[*root.inputs[-1].shape]}, reduced on {axes}"
    elif len(collectives) > 1 and any(op.name == "matmul" for op in collectives):
        yield "a matmul shares its kernel with no other matmul or reduction"
    if is_update:
        return
    for name, value in zip(layouts, function.returned, strict=True):
        order = [axis for axis in nest[name] if axis in looping]
        is_whole = order == looping if anchors or not reduced else sorted(order) == looping
        if not (is_whole or (order == parallel and not anchors)):
            yield f"{name} must list all the axes of the domain, or those that are not reduced"
        covered = anchors[0].inputs[0] if anchors else value
        if sizes.product(domain[axis] for axis in order) != covered.size:
            yield f"the axes of {name} do not cover its result, which is {value.spec}"
    if not anchors:
        yield from _ReductionChecker(function).faults


def _is_size(size: object) -> bool:
    return isinstance(size, Expr) or (type(size) is int and size >= 0)


class _ReductionChecker(unfolding.TermBuilder):
    """Unfolds a kernel, and notes each reduce or matmul that is not read once for each row."""

    def __init__(self, function: Graph) -> None:
        nest = function.attributes
        variables = indices.variables_for(nest["domain"])
        self._row = [variables[axis] for axis in nest["reduced"] if variables[axis].extent != 1]
        self._rows = {v for v in variables if v.extent != 1 and v not in self._row}
        self.faults: list[str] = []
        operands = [MemRef("", value.dtype, value.size) for value in function.arguments]
        super().__init__(function, operands, self._row)
        for number, value in enumerate(function.returned):
            address = indices.position([variables[axis] for axis in nest[f"layout{number}"]])
            self.read(value, indices.unflatten(address, value.shape))

    def collective(self, op: Operation, tensor: Value, index: Index) -> Term:
        used: set[Symbol] = {s for s in sizes.symbols_of(*index) if s.extent is not None}
        if reduced_count(op) != indices.count(self._row):
            self.faults.append(
                f"the reduced axes do not match the {op.name} at {op.location.place}"
            )
        elif used != self._rows or indices.count(list(used)) != tensor.size:
            self.faults.append(
                f"the {op.name} at {op.location.place} is not read once for each row"
            )
        return super().collective(op, tensor, index)
