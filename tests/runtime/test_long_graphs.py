"""A long graph is cut where it repeats."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.compiler.rerolling.partitioning import partition
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import record
from tests.reference import evaluate
from tests.runtime.helpers import bound, graph_of


def test_a_time_step_loop_compiles_its_body_about_once():
    def heat(u, rate):
        for _ in range(200):
            u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u.max()

    ours, theirs = np.arange(50.0) % 7, np.arange(50.0) % 7
    before = fm.stats().compiles
    assert fm.jit(heat)(ours, 0.01) == heat(theirs, 0.01)
    np.testing.assert_array_equal(ours, theirs)
    assert fm.stats().compiles - before <= 3


@pytest.mark.thorough
def test_pieces_pass_on_numbers_sizes_weights_and_index_errors(monkeypatch):
    monkeypatch.setattr("fusion_mlir.compiler.rerolling.partitioning.LONG_GRAPH", 100)
    monkeypatch.setattr("fusion_mlir.compiler.rerolling.partitioning._MIN_SEGMENT", 10)

    def function(x, indices):
        table = build.weight(np.arange(64, dtype=np.int32))
        key = build.random_key()
        y = early = x + key.astype(dtypes.INT32)
        for step in range(60):
            taken = build.take(table, build.narrow(indices, 0, step, 1), 0)
            y = y * record("scalar", name=f"k{step % 7}", dtype=x.dtype) + taken + step
            y = y - early * (step % 2)
        same = early - key.astype(dtypes.INT32)
        return [y, y, x, same, early.reshape([1, *x.shape]), early]

    graph = graph_of(function, (("n",), "int32"), ((60,), "int32"))
    segments, _ = partition(graph)
    assert len(segments) > 20 and len({id(segment.graph) for segment in segments}) <= 4
    run = bound(graph)
    scalars = {f"k{n}": n + 2 for n in range(7)}
    indices = np.arange(60, dtype=np.int32)[::-1]
    for size in (5, 1):
        x = np.arange(size, dtype=np.int32)
        results = run.arrays([x, indices], scalars)
        key = int(results[-1][0]) % 2**32
        wanted = evaluate(graph, {"x0": x, "x1": indices}, scalars | {"random.0": key})
        for result, expected in zip(results, wanted.values(), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
        assert len({array.ctypes.data for array in (*results, x)}) == 7
    with pytest.raises(IndexError, match="test_long_graphs"):
        run.arrays([x, np.where(indices == 30, 64, indices)], scalars)


def test_a_graph_that_does_not_repeat_stays_whole():
    def jumble(x):
        for name in np.random.default_rng(0).choice(["neg", "abs", "floor", "ceil"], 3500):
            x = record(str(name), x)
        return [x]

    assert partition(graph_of(jumble, ((8,), "float32"))) is None


def test_steps_that_differ_in_size_share_a_graph():
    def shrinking(x):
        for size in range(1000, 0, -1):
            x = build.narrow(x, 0, 1, size) + build.narrow(x, 0, 0, size)
        return [x]

    segments, _ = partition(graph_of(shrinking, ((1001,), "float32")))
    assert len({id(segment.graph) for segment in segments}) <= 2
