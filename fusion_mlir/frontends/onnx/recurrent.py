"""Recurrent layers: a loop over the sequence for each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypedDict, Unpack

import attrs

from fusion_mlir.frontends.numpy import joining
from fusion_mlir.frontends.onnx import indexing, named_activations, shapes
from fusion_mlir.frontends.onnx.loops import row, with_row
from fusion_mlir.frontends.onnx.named_activations import Activation
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.ir import build, control
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks, common
from fusion_mlir.ops.movement import swap_dims

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class RecurrentAttributes(TypedDict, total=False):
    direction: str
    activations: Sequence[str]
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    clip: float
    layout: bool
    hidden_size: int


@attrs.frozen
class _DirectionParams:
    """The weights and activations of one direction."""

    number: int
    recurrence: Value
    bias: Value
    activations: Sequence[Activation]
    limit: float | None

    def clipped(self, x: Value) -> Value:
        """The input of a gate."""
        return x if self.limit is None else common.clip(x, -self.limit, self.limit)


# From the projected input and the state, whose first part is the output, to the next state.
Cell: TypeAlias = Callable[[_DirectionParams, Value, Sequence[Value]], Sequence[Value]]


def _gates(x: Value, count: int) -> list[Value]:
    return shapes.split_into(x, x.ndim - 1, [x.shape[-1] // count] * count)


def _recur(
    cell: Cell,
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    usual_activations: Sequence[str],
    options: RecurrentAttributes,
    rounded: Callable[[Value], Value] = lambda x: x,
) -> tuple[Value, ...]:
    direction, layout = options.get("direction", "forward"), options.get("layout", False)
    x, weights, recurrences, biases, lengths = inputs
    checks.rank(x, 3, "X")
    x, backwards = swap_dims(x, 0, int(layout)), choose("direction", direction, _IS_REVERSED)
    count, width, hidden = len(backwards), weights.shape[1], recurrences.shape[2]
    one_of("hidden_size", options.get("hidden_size", hidden), hidden)
    biases = build.full((count, 2 * width), 0, x.dtype) if biases is None else biases
    zeros = build.full((count, x.shape[1], hidden), 0, x.dtype)
    starts = [zeros if y is None else swap_dims(y, 0, int(layout)) for y in initial]
    per_direction = len(usual_activations)
    functions = _activations(options.get("activations") or [*usual_activations] * count, options)
    length, outputs, finals = x.shape[0], [], []
    if lengths is not None:
        lengths = indexing.sequence_lengths(lengths, x.shape[1], length)

    def run(n: int, backward: bool) -> tuple[Value, ...]:
        input_bias, bias = _gates(row(biases, n), 2)
        recurrence = row(recurrences, n).permute((1, 0))
        params = _DirectionParams(
            n, recurrence, bias, functions[n * per_direction :][:per_direction], options.get("clip")
        )
        # One product serves all steps.
        rows = x.reshape((length * x.shape[1], x.shape[2]))
        projected = build.matmul(rounded(rows), row(weights, n).permute((1, 0))) + input_bias
        projected = projected.reshape((*x.shape[:2], width))

        def step(index: Size, y: Value, *state: Value) -> list[Value]:
            time = length - 1 - index if backward else index
            following = cell(params, row(projected, time), state)
            if lengths is None:
                return [with_row(y, time, following[0]), *following]
            is_inside = common.along(lengths, 0, 2) > time
            pairs = zip(following, state, strict=True)
            output = with_row(y, time, build.select(is_inside, following[0], 0))
            return [output, *(build.select(is_inside, *pair) for pair in pairs)]

        empty = build.full((length, *zeros.shape[1:]), 0, x.dtype)
        first = [row(build.conform(y, zeros.shape), n) for y in starts]
        return control.for_loop(length, [empty, *first], step)

    for n, backward in enumerate(backwards):
        output, *state = run(n, backward)
        outputs.append(output)
        finals.append(state)
    y = joining.stack(outputs, 1)
    states = (joining.stack(list(parts), int(layout)) for parts in zip(*finals, strict=True))
    return y.permute((2, 0, 1, 3)) if layout else y, *states


def _activations(names: Sequence[str], options: RecurrentAttributes) -> list[Activation]:
    """Each takes the next of the alphas and of the betas, if it has such a parameter."""
    given = {
        "alpha": iter(options.get("activation_alpha", ())),
        "beta": iter(options.get("activation_beta", ())),
    }
    return [
        named_activations.activation(name, lambda key: next(given.get(key, iter(())), None))
        for name in names
    ]


@operator("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **options: Unpack[RecurrentAttributes],
) -> tuple[Value, ...]:
    def cell(params: _DirectionParams, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        total = projected + build.matmul(state[0], params.recurrence) + params.bias
        return [params.activations[0](params.clipped(total))]

    return _recur(cell, (x, w, r, b, lengths), [h], ["Tanh"], options)


@operator("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: bool = False,
    **options: Unpack[RecurrentAttributes],
) -> tuple[Value, ...]:
    def cell(params: _DirectionParams, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        [hidden], (gate, activation) = state, params.activations
        from_input, recurrent = (
            _gates(projected, 3),
            _gates(build.matmul(hidden, params.recurrence) + params.bias, 3),
        )
        update, reset = (gate(params.clipped(from_input[n] + recurrent[n])) for n in (0, 1))
        if linear_before_reset:
            memory = reset * recurrent[2]
        else:
            memory = build.matmul(reset * hidden, _gates(params.recurrence, 3)[2])
            memory = memory + _gates(params.bias, 3)[2]
        candidate = activation(params.clipped(from_input[2] + memory))
        return [(1 - update) * candidate + update * hidden]

    return _recur(cell, (x, w, r, b, lengths), [h], ["Sigmoid", "Tanh"], options)


@operator("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: bool = False,
    **options: Unpack[RecurrentAttributes],
) -> tuple[Value, ...]:
    return run_lstm((x, w, r, b, lengths), [h, c], peepholes, input_forget, options)


def run_lstm(
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    peepholes: Value | None,
    input_forget: bool,
    options: RecurrentAttributes,
    rounded: Callable[[Value], Value] = lambda x: x,
) -> tuple[Value, ...]:
    """The input and the hidden state are `rounded` before they are multiplied."""

    def cell(params: _DirectionParams, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        (hidden, memory), (gate, activation, output_activation) = state, params.activations
        recurrent = build.matmul(rounded(hidden), params.recurrence)
        totals = _gates(projected + recurrent + params.bias, 4)

        def gate_value(number: int, cell_state: Value) -> Value:
            total = totals[number]
            if peepholes is not None:
                total = total + _gates(row(peepholes, params.number), 3)[number] * cell_state
            return gate(params.clipped(total))

        admitted = gate_value(0, memory)
        kept = 1 - admitted if input_forget else gate_value(2, memory)
        memory = kept * memory + admitted * activation(params.clipped(totals[3]))
        return gate_value(1, memory) * output_activation(memory), memory

    return _recur(cell, inputs, initial, ["Sigmoid", "Tanh", "Tanh"], options, rounded)
