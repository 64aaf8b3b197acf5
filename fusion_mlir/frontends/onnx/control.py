"""Branches and loops. The dialect has no control flow, so they are folded and unrolled here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy import joining
from fusion_mlir.frontends.numpy.shapes import moveaxis
from fusion_mlir.frontends.onnx import known, sequences
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import reverse_axis

Subgraph: TypeAlias = Callable[..., list[Any]]


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if known.number(condition, "the condition") else else_branch())


def _scan_outputs(iterations: Sequence[Sequence[Value]], count: int) -> list[Value]:
    if count and not iterations:
        raise ArgumentError("a loop that never runs cannot give the shapes of its outputs")
    return [joining.stack(list(parts)) for parts in zip(*iterations, strict=True)]


@operator("Loop")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
    body: Subgraph,
    outputs: int,
) -> tuple[Any, ...]:
    trip_count = None if limit is None else known.number(limit, "the trip count")
    keep_going = constant(True, dtypes.BOOL) if condition is None else condition
    state, iterations = list(initial), list[list[Value]]()
    while trip_count is None or len(iterations) < trip_count:
        if condition is not None and not known.number(keep_going, "the condition"):
            break
        keep_going, *results = body(
            constant(sequences.unroll_count(len(iterations)), dtypes.INT64), keep_going, *state
        )
        state = results[: len(state)]
        iterations.append(results[len(state) :])
    return *state, *_scan_outputs(iterations, outputs - len(state))


@operator("Scan")
def scan(
    *inputs: Value,
    body: Subgraph,
    outputs: int,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def oriented(x: Value, axis: int, direction: int) -> Value:
        return (
            reverse_axis(x, checks.axis(x, axis)) if one_of("a direction", direction, 0, 1) else x
        )

    def with_options(tensors: Sequence[Value], *options: Sequence[int]) -> Iterator[Any]:
        return zip(tensors, *(given or [0] * len(tensors) for given in options), strict=True)

    carried = len(inputs) - one_of("num_scan_inputs", num_scan_inputs, *range(1, len(inputs) + 1))
    slices = [
        sequences.split(oriented(x, axis, direction), axis=axis, keepdims=False)
        for x, axis, direction in with_options(
            inputs[carried:], scan_input_axes, scan_input_directions
        )
    ]
    state, iterations = list(inputs[:carried]), []
    for items in zip(*slices, strict=True):
        results = body(*state, *items)
        state = results[:carried]
        iterations.append(results[carried:])
    stacks = with_options(
        _scan_outputs(iterations, outputs - carried), scan_output_axes, scan_output_directions
    )
    return *state, *(moveaxis(oriented(x, 0, direction), 0, axis) for x, axis, direction in stacks)
