"""`fm.grad` of plain Python loops and branches, against central differences of the same Python."""

import re

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.autodiff import regions
from tests import reference
from tests.loops import generator
from tests.tiers import tiered

STEP = 1e-3


def smoothing(x):
    level, error = x[0], 0.0
    for i in range(1, len(x)):
        error += (x[i] - level) ** 2
        level = 0.7 * level + 0.3 * np.sin(x[i])
    return error


def pendulum(x):
    angle, speed = x[:4].copy(), np.zeros(4)
    for _ in range(50):
        speed -= 0.05 * x[5] * np.sin(angle)
        angle += 0.05 * speed
    return (angle**2).sum()


def gauss_seidel(x):
    a, y = np.outer(x, x[::-1]) / len(x), np.zeros(len(x))
    for _ in range(10):
        for i in range(len(x)):
            y[i] = np.tanh(x[i] - a[i] @ y)
    return y.sum()


def cholesky(x):
    a = np.outer(x, x) + np.eye(len(x))
    low = np.zeros_like(a)
    for i in range(len(x)):
        for j in range(i):
            low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        low[i, i] = np.sqrt(a[i, i] - low[i, :i] @ low[i, :i])
    return low.sum()


def warping(x):
    n = len(x)
    cost = np.zeros((n + 1, n + 1))
    for i in range(n):
        for j in range(n):
            best = np.logaddexp(-cost[i][j + 1], -cost[i + 1][j])
            cost[i + 1][j + 1] = (x[i] - x[n - 1 - j]) ** 2 - best
    return cost[n, n]


def piecewise(x):
    total = 1.0
    for value in x:
        logarithm = np.log(np.maximum(value - 1, 0) + (value < 0.75))
        if value < 0.75:
            continue
        total = total * 0.9 + (logarithm if value > 1 else np.cos(total * value))
    return total


def history(x):
    state, states = x[:3], []
    for i in range(len(x)):
        state = np.tanh(state[::-1] * x[i] + 0.1)
        states.append(state)
    return (np.stack(states) ** 2).sum()


def segments(x):
    ends, total = np.cumsum(x > 1), 0.0
    for i in range(len(x) - 1):
        total += np.sin(x[ends[i] : ends[i + 1] + 2]).sum() * x[ends[i]]
    return total


def heat(x):
    u, v = x.copy(), x.copy()
    for _ in range(11):
        v[1:-1] = u[1:-1] + 0.1 * u[1:-1] * (u[2:] - 2 * u[1:-1] + u[:-2])
        u, v = v, u
    return (u * u).sum()


def top_level_branch(x):
    if x[0] > 1:
        return (x[x > 1] ** 3).sum()
    return np.exp(x).sum()


PROGRAMS = [
    smoothing, pendulum, gauss_seidel, cholesky, warping, piecewise, history, segments, heat,
    top_level_branch,
]  # fmt: skip


def point_and_direction(length):
    rng = np.random.default_rng(0)
    return rng.choice([0.7, 0.8, 1.1, 1.4], length), rng.uniform(-1, 1, length)


def differences(program, x, direction):
    with np.errstate(divide="ignore"):
        samples = [program(x + k * STEP * direction) for k in range(-2, 3)]
    weights = np.array([[1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12
    return weights @ samples / [STEP, STEP**2]


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_and_second_derivatives(program):
    x, direction = point_and_direction(10)

    def slope(x):
        return fm.grad(program)(x) @ direction

    def both(x):
        first, gradient = fm.value_and_grad(slope)(x)
        return first, gradient @ direction

    graph = fm.record(both, x)
    assert any(op.is_control for op in graph.operations)
    found = reference.evaluate(graph, {"x": x})
    np.testing.assert_allclose([*found.values()], differences(program, x, direction), 1e-5, 1e-6)


@pytest.mark.parametrize("program", tiered([smoothing], [cholesky, piecewise], PROGRAMS))
def test_compiled(program):
    x, direction = point_and_direction(40)
    value, gradient = fm.value_and_grad(program)(x)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(value, program(x), 1e-10)
    np.testing.assert_allclose(gradient @ direction, differences(program, x, direction)[0], 1e-6)


def test_a_loop_that_ends_on_a_condition_is_refused():
    def root(x):
        y = x
        while abs(y * y - x) > 1e-9:
            y = (y + x / y) / 2
        return y

    with pytest.raises(fm.TraceError, match=r"ends on a condition(?s:.*)test_gradients\.py"):
        fm.grad(root)(np.array(2.0))


def check_generated(seed):
    """Each order of derivative against differences of the order below it."""
    source = generator.Writer(seed).program()
    program = generator.defined(source, f"<program {seed}>", with_source=True)
    x, y, a, k, n, r = generator.arguments(seed, 10)
    z = np.vstack([x, y, a])
    direction = np.random.default_rng(seed).uniform(-1, 1, z.shape)

    def loss(z, k):
        results = program(z[0].copy(), z[1].copy(), z[2:].copy(), k, n, r)
        return sum(np.sum(np.sin(each * 1.0)) for each in results)

    def slope(z, k):
        return (fm.grad(loss)(z, k) * direction).sum()

    def both(z, k):
        first, gradient = fm.value_and_grad(slope)(z, k)
        return first, (gradient * direction).sum()

    try:
        graph = fm.record(both, z, k)
    except fm.TraceError as error:
        assert re.search("ends on a condition|whether (this array|a write)", str(error)), source
        return False
    points = [z + step * direction for step in (1e-7, 0, -1e-7)]
    above, found, below = ([*reference.evaluate(graph, {"z": x, "k": k}).values()] for x in points)
    expected = loss(points[0], k) - loss(points[2], k), above[0] - below[0]
    np.testing.assert_allclose(found, np.divide(expected, 2e-7), 1e-4, 1e-5, err_msg=source)
    return True


@pytest.mark.parametrize("first", tiered(thorough=[0], exhaustive=range(0, 200, 20)))
def test_generated_programs(first, monkeypatch):
    differentiated = 0
    for seed in range(first, first + 20):
        # Arrays this small are otherwise saved whole.
        monkeypatch.setattr(regions, "_UNDO_PENALTY", 16 if seed % 2 else 0.01)
        differentiated += check_generated(seed)
    assert differentiated >= 5
