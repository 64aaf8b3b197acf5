"""Nothing that a function captures is ever stale."""

import collections
import copy
import dataclasses
import functools
import sys
import types
import typing

import numpy as np
import pytest

import fusion_mlir as fm
from tests.jit.helpers import Both, X, assert_same, compiling_at_most, tracing_exactly

GAIN = 2.0
MATRIX = np.arange(4.0).reshape(2, 2)
CALLS = 0
settings = types.ModuleType("settings")


def amplify(x):
    return x * GAIN


@pytest.fixture
def set_global(monkeypatch):
    return functools.partial(monkeypatch.setattr, sys.modules[__name__])


def test_globals_of_the_function_and_its_helpers(set_global):
    both = Both(lambda x: amplify(x))
    with compiling_at_most(1):
        for gain in (2.0, 5.0, -1.0):
            set_global("GAIN", gain)
            both(X)
    set_global("amplify", lambda x: x * (GAIN + 1))
    both(X)


def test_cells_containers_and_attributes():
    gain, box = 1.0, types.SimpleNamespace(gain=1.0)
    table = {"layers": [1.0, {"gain": 1.0}]}
    settings.gain = 1.0

    def total():
        return gain + box.gain + settings.gain + table["layers"][-1]["gain"] + table.get("more", 0)

    both = Both(lambda x: x * (total() + len(table["layers"]) + getattr(box, "extra", 0)))
    both(X)
    gain = 2.0
    both(X)
    for change in (
        lambda: setattr(box, "gain", 3.0),
        lambda: setattr(box, "extra", 3.0),
        lambda: setattr(settings, "gain", 4.0),
        lambda: table["layers"][1].update(gain=5.0),
        lambda: table["layers"].append({"gain": 6.0}),
        lambda: table.update(more=7.0),
    ):
        change()
        both(X)


def test_iteration_and_membership():
    gains, names = collections.OrderedDict(a=1.0), {"a"}
    both = Both(lambda x: x * sum(v for k, v in gains.items() if k in names))
    both(X)
    gains["b"] = 2.0
    both(X)
    names.add("b")
    both(X)


def test_an_array_edited_in_place_and_rebound(set_global):
    set_global("MATRIX", MATRIX.copy())
    both = Both(lambda x: x * (MATRIX.T * 2))
    with compiling_at_most(1):
        both(X)
        MATRIX[0, 1] = 50
        both(X)
        set_global("MATRIX", -MATRIX)
        both(X)


def test_defaults_partials_and_fresh_lambdas():
    table = {"gain": 2.0}

    def scale(x, f, by=table, *, plus=1.0):
        return f(x, by["gain"] + plus)

    jitted = fm.jit(functools.partial(scale, plus=3.0))
    with tracing_exactly(1):
        for k in (1.0, 2.0, 3.0):
            table["gain"] = k
            assert_same(jitted(X, lambda x, g, k=k: x * (g * k)), X * ((k + 3) * k))


class Layer:
    offset = 0.0

    def __init__(self, gain):
        self.gain = gain

    @property
    def total(self):
        return self.gain + self.offset + GAIN

    def __call__(self, x):
        return x * self.factor()

    def factor(self):
        return self.total

    @fm.jit
    def apply(self, x):
        return self(x)


class Doubled(Layer):
    def __init__(self, gain):
        super().__init__(2 * gain)

    def factor(self):
        return super().factor() * GAIN


@pytest.mark.parametrize("kind", [Layer, Doubled])
def test_methods_and_objects_made_inside(kind, set_global, monkeypatch):
    first, second = kind(1.0), kind(5.0)
    inside, called = Both(lambda x, k: kind(k)(x)), Both(first)
    for change in (
        lambda: None,
        lambda: setattr(first, "gain", 7.0),
        lambda: monkeypatch.setattr(Layer, "offset", 3.0),
        lambda: set_global("GAIN", 9.0),
    ):
        change()
        inside(X, 4.0)
        called(X)
        for layer in (first, second):
            assert_same(layer.apply(X), layer(X))


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    x: np.ndarray
    gain: float = 2.0

    def advanced(self):
        return type(self)(self.x * self.gain, self.gain + 1)


def test_dataclasses_as_arguments_and_results():
    advance, state = fm.jit(lambda state: state.advanced()), State(X)
    for _ in range(3):
        state = advance(state)
    assert_same(dataclasses.astuple(state), (X * 24, 5.0))
    assert type(state) is State


def test_state_that_results_depend_on_advances():
    class Decay:
        def __init__(self):
            self.steps, self.last = 0, X

        def __call__(self):
            self.steps += 1
            self.last = self.last * (1 / self.steps)
            return self.steps

    plain, traced = Decay(), Decay()
    jitted = fm.jit(traced)
    for _ in range(4):
        assert jitted() == plain()
        assert_same(vars(traced), vars(plain))


def test_effects_happen_at_every_call_of_one_trace(set_global, capsys):
    set_global("CALLS", 0)
    cell, box, log = 0, [0], []

    @fm.jit
    def scale(x, k):
        global CALLS
        nonlocal cell
        CALLS, cell, box[0] = CALLS + 1, cell + 1, box[0] + 1
        log.append(f"call {cell}")
        y = x * k
        print(f"{len(log)}: {y[1]:.1f}", k)
        return y

    with tracing_exactly(1):
        for k in (1.0, 2.0, 3.0):
            scale(X, k)
    assert (CALLS, cell, box, log) == (3, 3, [3], ["call 1", "call 2", "call 3"])
    assert capsys.readouterr().out == "1: 2.0 1.0\n2: 4.0 2.0\n3: 6.0 3.0\n"


def test_random_draws_follow_numpys_stream_in_one_trace():
    rng = None

    def draws(function):
        nonlocal rng
        rng = np.random.default_rng(0)
        np.random.seed(0)
        return [function(X) for _ in range(5)]

    for noisy in (
        lambda x: x + np.random.rand(2),
        lambda x: x + rng.normal(size=x.shape),
        lambda x: x * rng.random(),
    ):
        with compiling_at_most(1), tracing_exactly(1):
            assert_same(draws(fm.jit(noisy)), draws(noisy))
    unseeded = fm.jit(lambda x: x + np.random.default_rng().random(2))
    assert (unseeded(X) != unseeded(X)).all()


def test_our_own_random_numbers_are_fresh_and_repeatable():
    noisy = fm.jit(lambda x: x + fm.random.uniform(size=2))
    fm.random.seed(1)
    first, second = noisy(X), noisy(X)
    fm.random.seed(1)
    assert (first != second).all()
    assert_same(noisy(X), first)


def test_captured_tensors_follow_writes_and_rebinding():
    weights = {"w": fm.asarray(X)}
    shift = fm.jit(lambda x: x + weights["w"])
    with tracing_exactly(1):
        assert_same([shift(X), shift(X)], [2 * X, 2 * X])
    with tracing_exactly(2):  # A tensor that keeps changing becomes an input.
        weights["w"] = fm.asarray(5 * X)
        assert_same(shift(X), 6 * X)
        for step in range(6):
            weights["w"][...] = step * X
            assert_same(shift(X), (step + 1) * X)


def test_identity_and_type_tests_see_the_real_things():
    marker, first = object(), Layer(1.0)

    def describe(x, flag, option, layer):
        import numpy

        kinds = isinstance(x, np.ndarray), isinstance(layer, Layer), x.dtype.type is np.float64
        return flag is True, option is marker, layer is first, type(x) is numpy.ndarray, kinds

    jitted = fm.jit(describe)
    for arguments in ((X, True, marker, first), (X, True, marker, Layer(1.0)), (X, 1, 0, first)):
        assert jitted(*arguments) == describe(*arguments)
    other = fm.jit(describe)
    for layer in (Layer(1.0), first):
        assert other(X, True, None, layer) == describe(X, True, None, layer)


def test_captured_lists_serve_as_real_ones():
    order, shape = [1, 0], [2, 1]

    def function(x):
        match shape:
            case [rows, _]:
                return x[order].reshape(shape) + order, [rows] + order + order  # noqa: RUF005

    both = Both(function)
    both(X)
    order.reverse()
    both(X)


def test_copies_of_captured_objects(set_global):
    layer, state = Layer(1.0), State(X)
    both = Both(lambda x: (copy.copy(layer)(x), layer.__class__(globals().get("GAIN"))(x)))
    replaced = Both(lambda: dataclasses.replace(state, gain=GAIN).advanced().x)
    for gain in (1.0, 5.0):
        layer.gain = gain
        set_global("GAIN", 2 * gain)
        both(X)
        replaced()


def test_contents_of_a_captured_array_join_the_key_when_needed():
    keep, matrix = np.array([True, False]), np.diag([2.0, 4.0])
    both = Both(lambda x: (x[keep], x * np.linalg.inv(matrix)[0, 0]))
    both(X)
    keep[1] = True
    both(X)
    matrix[0, 0] = 8
    both(X)


class Scaled(typing.NamedTuple):
    x: np.ndarray
    gain: float

    def advanced(self):
        return self._replace(x=self.x * (self.gain + GAIN))


def test_named_tuples_with_methods(set_global):
    both = Both(lambda state: (state.advanced().advanced(), Scaled(*state).advanced()))
    for gain in (1.0, 2.0):
        set_global("GAIN", gain)
        both(Scaled(X, 3.0))


def test_a_memoised_helper_is_called_once():
    table = functools.cache(lambda n: np.arange(float(n)))
    jitted = fm.jit(lambda x: x + table(len(x)))
    with tracing_exactly(1):
        assert_same(jitted(X), X + table(2))
        table(2)[0] = 5
        assert_same(jitted(X), X + table(2))
    assert table.cache_info().misses == 1
