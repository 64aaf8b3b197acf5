"""What the passes must leave inside a loop or a branch."""

import numpy as np
import pytest

from fusion_mlir import targets
from fusion_mlir.ir import build, control, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.passes.pipeline import run_passes
from tests.loops.ir_programs import at, put, total
from tests.reference import evaluate


def vector(length):
    return Value(TensorSpec((length,), "float32"))


def after(name, inputs, *outputs):
    module = {"main": collect(inputs, {f"y{n}": value for n, value in enumerate(outputs)})}
    run_passes(module, [name, "dce"], targets.Options(targets.AVX2))
    return module


def loops(operations):
    return [op.name for op in operations if op.is_control]


def doubled_until_large(x):
    """It never ends for zeros."""

    def step(i, _, y):
        return total(y) < 100, y * 2

    return control.while_loop([constant(True, dtypes.BOOL), x], step)[1]


@pytest.mark.parametrize(("length", "outside"), [("n", ["for"]), (9, ["while", "for"])])
def test_an_endless_while_leaves_only_a_loop_that_surely_runs(length, outside):
    x, w = vector(length), vector(4)
    [y] = control.for_loop(x.size, [w], lambda i, y: [y * at(x, i) + doubled_until_large(w)])
    assert loops(after("hoist-invariants", {"x": x, "w": w}, y)["main"].operations) == outside


def test_an_endless_while_in_a_branch_does_not_run_at_load():
    x, weight = vector(4), build.weight(np.zeros(4, "float32"))
    [y] = control.if_else(at(x, 0) > 0, lambda: [doubled_until_large(weight)], lambda: [x])
    assert loops(after("prepare-weights", {"x": x}, y)["main"].walk()) == ["if", "while"]


def test_an_empty_array_keeps_its_shape_in_a_loop_of_independent_steps():
    empty, x = vector(0), vector(9)

    def step(i, empty, y):
        return empty + i, put(y, at(x, i) * 2, i)

    module = after("vectorise-loops", {"e": empty, "x": x}, *control.for_loop(9, [empty, x], step))
    found = evaluate(module["main"], {"e": np.zeros(0), "x": np.ones(9)})
    assert (found["y0"].tolist(), found["y1"].tolist()) == ([], [2] * 9)
