"""On CUDA, launches that do not depend on each other are joined."""

import functools

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.compiler.driver import lowered
from tests.codegen.graphs import compiled, gpu_or_skip, whole_numbers
from tests.tiers import thorough


def launches(function, *arrays):
    return lowered(fm.record(function, *arrays), targets.Options(targets.CUDA)).launches


def projections(x, *weights):
    return [(x @ each).max(axis=1) for each in weights]


def test_independent_chains_advance_together():
    arrays = [np.ones(shape, np.float16) for shape in [(70, 64), (64, 128), (64, 64), (64, 64)]]
    assert launches(projections, *arrays) == 2


def test_a_launch_waits_for_what_it_reads():
    assert launches(lambda x: x @ (x @ (x @ x)), np.ones((32, 32), np.float32)) == 3


def test_a_joint_launch_keeps_within_the_limit_on_buffers():
    arrays = [np.ones(8 + n // 4, np.float32) for n in range(16)]
    assert launches(lambda *x: [sum(x[n + 1 : n + 4], x[n]) for n in (0, 4, 8, 12)], *arrays) == 2


@thorough
def test_a_long_program_runs_in_order_across_its_submissions():
    def chain(x, turn):
        return functools.reduce(lambda x, step: x @ step + 1, [turn] * 300, x)

    turn, x = np.roll(np.eye(8, dtype=np.float32), 1, 0), whole_numbers((30, 8), "float32")
    graph = fm.record(chain, fm.TensorSpec(("rows", 8), "float32"), turn)
    run = compiled(graph, *gpu_or_skip("cuda-sm_80"))
    for _ in range(20):
        np.testing.assert_array_equal(run([x, turn], {})[0], chain(x, turn))


@thorough
@pytest.mark.parametrize("name", ["cuda-sm_80", "cuda-sm_90"])
@pytest.mark.parametrize("rows", [70, "rows"])
def test_parts_of_every_kind_and_size(rows, name):
    def parts(x, y, *weights):
        others = x.T + 1, np.sort(y), y.cumsum(axis=1), y.sum(axis=0), y[0, :9] * 2, y.argmax()
        return [*projections(x, *weights), *others]

    shapes = (64, 128), (64, 64), (64, 64)
    fixed = [whole_numbers((5, 700), "float64", 1)]
    fixed += [whole_numbers(shape, "float16", n) for n, shape in enumerate(shapes)]
    graph = fm.record(parts, fm.TensorSpec((rows, 64), "float16"), *fixed)
    run = compiled(graph, *gpu_or_skip(name))
    for count in (70,) if rows == 70 else (0, 3, 200):
        arrays = [whole_numbers((count, 64), "float16"), *fixed]
        for result, wanted in zip(run(arrays, {}), parts(*arrays), strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
