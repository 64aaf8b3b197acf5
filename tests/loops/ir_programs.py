"""Programs built through `ir/control.py`, each beside the same in plain NumPy."""

import numpy as np

from fusion_mlir.ir import build, control, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.substitution import with_short_indices
from fusion_mlir.ir.values import Value, constant, elementwise

FLOAT = dtypes.FLOAT32
MIXING = np.linspace(-1, 1, 64, dtype=FLOAT).reshape(8, 8)


def at(x, *index):
    return build.slice_(x, index, [1] * x.ndim).reshape(())


def put(x, value, *index):
    return build.update_slice(x, value.reshape([1] * x.ndim), index)


def total(x):
    return build.reduce(x, range(x.ndim), "sum", keepdims=False)


def zeros(*shape, dtype=FLOAT):
    return build.full(shape, 0, dtype)


def recurrence(x):
    def step(i, level, y):
        level = level * 0.5 + at(x, i)
        return level, put(y, level, i)

    return control.for_loop(x.shape[0], [zeros(), zeros(*x.shape)], step)[1]


def halving(x):
    def step(i, _, y):
        return build.reduce(y * 0.5, [0], "max", keepdims=False) > 0.01, y * 0.5

    return control.while_loop([constant(True, dtypes.BOOL), x], step)[1]


def escape(x):
    def grown(j, _, z):
        return z * 2 + 0.25 < 10, z * 2 + 0.25

    def step(i, y):
        _, last = control.while_loop([constant(True, dtypes.BOOL), at(x, i)], grown, 100)
        return [put(y, last, i)]

    return control.for_loop(x.shape[0], [zeros(*x.shape)], step)[0]


def branch(x):
    return control.if_else(at(x, 0) > 0.5, lambda: [x * 2], lambda: [build.scan(x, 0, "sum")])[0]


def prefix(x):
    def summed(count, _):
        return [total(build.narrow(x, 0, 0, count))]

    return control.bind_size((at(x, 0) * 10).astype(dtypes.INT64), x.shape[0], [zeros()], summed)[0]


def histogram(x):
    def step(i, counts):
        place = (at(x, i) * 10).astype(dtypes.INT64).reshape([1])
        return [build.scatter(counts, place, build.gather(counts, place, 0) + 1, 0, "assign")]

    return control.for_loop(x.shape[0], [zeros(10)], step)[0]


def network(x):
    def step(i, state):
        return [elementwise("tanh", build.matmul(state, weights) + at(x, i))]

    weights = build.weight(MIXING)
    return control.for_loop(x.shape[0], [zeros(1, 8)], step)[0]


PROGRAMS = {
    each.__name__: each
    for each in (recurrence, halving, escape, branch, prefix, histogram, network)
}


def expected(x):
    """The result of each program."""
    halved, escaped, state = x * 0.5, x * 2 + 0.25, np.zeros((1, 8))
    while halved.max() > 0.01:
        halved *= 0.5
    while (inside := escaped < 10).any():
        escaped[inside] = escaped[inside] * 2 + 0.25
    for each in x:
        state = np.tanh(state @ MIXING + each)
    return {
        "recurrence": np.convolve(x, 0.5 ** np.arange(len(x)))[: len(x)],
        "halving": halved,
        "escape": escaped,
        "branch": x * 2 if x[0] > 0.5 else x.cumsum(),
        "prefix": x[: int(x[0] * 10)].sum(),
        "histogram": np.bincount((x * 10).astype(int), minlength=10),
        "network": state,
    }


def graph_of(*programs, length="n"):
    """A graph with an output for each program, or for all of `PROGRAMS`."""
    x = Value(TensorSpec((length,), FLOAT))
    outputs = {each.__name__: each(x) for each in programs or PROGRAMS.values()}
    return with_short_indices(collect({"x": x}, outputs))


def sample(length, first=0.75):
    x = np.random.default_rng(length).uniform(0, 0.99, length).astype(FLOAT)
    x[0] = first
    return x


def assert_results(run, x):
    """`run` takes inputs by name, and gives the outputs of some programs."""
    found, wanted = run({"x": x}), expected(x)
    assert found
    for name, result in found.items():
        np.testing.assert_allclose(result, wanted[name], 1e-4, 1e-5, err_msg=name)
