"""Derivatives of loops and branches: against central differences, and what they keep in memory."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.autodiff.derivatives import gradients, value_and_gradients, variable
from fusion_mlir.ir import bounds, build, control, dtypes, guards
from fusion_mlir.ir.control import bind_size, for_loop, if_else
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.sizes import symbol
from fusion_mlir.ir.substitution import with_short_indices
from fusion_mlir.ir.values import Value, constant, elementwise
from tests import reference
from tests.loops.ir_programs import at, put, total
from tests.tiers import tiered

DOUBLE, STEP = dtypes.FLOAT64, 1e-3


def zeros(*shape):
    return build.full(shape, 0, DOUBLE)


def sin(x):
    return elementwise("sin", x)


def row(a, i, start, count):
    return build.slice_(a, [i, start], [1, count]).reshape([count])


def position(x, i):
    """An index from data, which no small change of `x` moves."""
    return ((at(x, i) > 1).astype(dtypes.INT64) + constant(i // 2, dtypes.INT64)).reshape([1])


# Each takes a vector and a square matrix, of one size and with elements from 0.5 to 1.5.
def recurrence(x, a):
    def step(i, level, y):
        level = sin(level * at(a, i, 0)) + at(x, i)
        return level, put(y, level * level, i)

    return for_loop(x.shape[0], [at(x, 0), zeros(*x.shape)], step)[1]


def in_place(x, a):
    def step(i, y):
        return [put(y, sin(at(y, i)) * at(y, i + 1), i + 1)]

    return for_loop(x.shape[0] - 1, [x], step)[0]


def relaxation(x, a):
    """Each step reads the whole of the array in which it writes one element."""
    n = x.shape[0]

    def step(i, y):
        return [put(y, sin(total(row(a, i, 0, n) * y) / n), i)]

    return for_loop(2, [x], lambda _, y: for_loop(n, [y], step))[0]


def substitution(x, a):
    def step(i, y):
        y = put(y, at(y, i) - total(row(a, i, 0, i) * build.narrow(y, 0, 0, i)) / x.shape[0], i)
        return [put(y, at(y, i) / at(a, i, i), i)]

    return for_loop(x.shape[0], [x], step)[0]


def factorisation(x, a):
    def outer(i, a):
        def inner(j, a):
            products = total(row(a, i, 0, j) * row(a, j, 0, j))
            return [put(a, sin(at(a, i, j) - products / x.shape[0]), i, j)]

        return for_loop(i + 1, [a], inner)

    return for_loop(x.shape[0], [a], outer)[0]


def table(x, a):
    def outer(i, t):
        def inner(j, t):
            return [put(t, sin(at(t, i, j + 1) * at(t, i + 1, j)) / 4 + at(x, j), i + 1, j + 1)]

        return for_loop(x.shape[0] - 1, [t], inner)

    return for_loop(x.shape[0] - 1, [a], outer)[0]


def conditional(x, a):
    def step(i, y):
        def changed(y):
            return [put(y, at(y, i) * sin(at(y, 0)) * at(a, 0, i), i)]

        arms = [control.trace_arm([y], each) for each in (changed, lambda y: [y])]
        return control.close("if", [y], arms, selector=at(x, i) > 1)

    return for_loop(x.shape[0], [x], step)[0]


def indexed(x, a):
    def step(i, y):
        k = position(x, i)
        y = build.scatter(y, k, sin(build.gather(y, k, 0)) * at(x, i), 0, "assign")
        return [build.scatter(y, k + 1, build.gather(x, k, 0) * at(y, 0), 0, "sum")]

    return for_loop(x.shape[0] - 1, [x * x], step)[0]


def indexed_relaxation(x, a):
    def step(i, y):
        return [build.scatter(y, position(x, i), sin(total(y * y)).reshape([1]) / 9, 0, "assign")]

    return for_loop(x.shape[0] - 1, [x], step)[0]


def ragged(x, a):
    def step(i, y):
        def summed(count, _):
            return [total(sin(row(a, i, 0, count)) * build.narrow(x, 0, 0, count))]

        [found] = bind_size(position(x, i).reshape(()), x.shape[0], [zeros()], summed)
        return [put(y, found * at(y, 0), i)]

    return for_loop(x.shape[0], [x], step)[0]


def transposed(x, a):
    def step(i, s):
        return [
            sin(s) * at(row(a.permute([1, 0]), i, 0, x.shape[0]), 0) + at(a.reshape([a.size]), i)
        ]

    return for_loop(x.shape[0], [zeros()], step)[0]


def network(x, a):
    def step(_, h, other):
        return other, elementwise("tanh", build.matmul(h, a) / x.shape[0] - other)

    return for_loop(3, [x.reshape([1, x.shape[0]])] * 2, step)[0]


def stencil(x, a):
    def step(_, u):
        left, right = (build.narrow(u, 0, k, x.shape[0] - 2) for k in (0, 2))
        return [build.update_slice(u, sin(left * right), [1])]

    return for_loop(3, [x], step)[0]


def branches(x, a):
    def choose(test):
        return if_else(test, lambda: [recurrence(x, a), x], lambda: [x * at(a, 0, 0), sin(x)])

    return choose(at(x, 0) > 1)[0] * choose(at(x, 0) < 1)[0] * choose(at(x, 1) > 1)[1]


def never(x, a):
    return for_loop(0, [sin(x)], lambda _, y: [y * y])[0]


def constant_while(x, a):
    """The `while` gives only an integer, and a float that nothing reads."""

    def halve(_, go, y, count):
        return y > 0.3, y * 0.5, count + 1

    def step(i, s, unused):
        start = [constant(True, dtypes.BOOL), at(x, i), constant(0, dtypes.INT64)]
        _, last, count = control.while_loop(start, halve)
        return sin(s) + at(x, i) * count.astype(DOUBLE), last

    return for_loop(x.shape[0], [zeros(), zeros()], step)[0]


PROGRAMS = [
    recurrence, in_place, relaxation, substitution, factorisation, table, conditional, indexed,
    indexed_relaxation, ragged, transposed, network, stencil, branches, never, constant_while,
]  # fmt: skip


def inputs_of(n):
    return {"x": Value(fm.TensorSpec([n], DOUBLE)), "a": Value(fm.TensorSpec([n, n], DOUBLE))}


def derivatives_of(program, n, order=2):
    """A graph of a sum of the results, and of its derivatives along the inputs `dx` and `da`."""
    inputs, direction = inputs_of(n), {f"d{name}": x for name, x in inputs_of(n).items()}
    with guards.assuming():
        variables = [variable(x) for x in inputs.values()]
        found = [total(sin(program(*variables)))]
        for _ in range(order):
            found[-1], parts = value_and_gradients(found[-1], variables)
            first, second = (total(g * d) for g, d in zip(parts, direction.values(), strict=True))
            found.append(first + second)
    outputs = {f"order{k}": value for k, value in enumerate(found)}
    return with_short_indices(collect(inputs | direction, outputs))


def assert_derivatives(program, run, n):
    rng = np.random.default_rng(n)
    data = {"x": rng.choice([0.7, 0.8, 1.1, 1.4], n), "a": rng.uniform(0.5, 1.5, (n, n))}
    data |= {f"d{name}": rng.uniform(-1, 1, x.shape) for name, x in data.items()}
    plain = derivatives_of(program, n, order=0)
    samples = np.array(
        [
            reference.evaluate(plain, data | {x: data[x] + k * STEP * data[f"d{x}"] for x in "xa"})[
                "order0"
            ]
            for k in (-2, -1, 0, 1, 2)
        ]
    )
    differences = np.array([[0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12
    expected = differences @ samples / STEP ** np.arange(3)
    np.testing.assert_allclose([*run(data).values()], expected, 1e-6, 1e-6)


@pytest.mark.parametrize("size", [5, "n"])  # Arrays of 5 are saved whole, and large ones are not.
@pytest.mark.parametrize("program", PROGRAMS)
def test_first_and_second_derivatives(program, size, tmp_path):
    derivatives_of(program, symbol(size) if size == "n" else size).save(tmp_path / "graph.json")
    graph = fm.load_graph(tmp_path / "graph.json")  # Reading verifies it.
    assert_derivatives(program, lambda data: reference.evaluate(graph, data), 5)


@pytest.mark.parametrize("program", tiered([in_place], [conditional, indexed_relaxation], PROGRAMS))
def test_compiled(program):
    model = fm.compile(derivatives_of(program, symbol("n")), "cpu-host")
    for n in (3, 9):
        assert_derivatives(program, model.run, n)


def gradient_graph(function, n):
    inputs = inputs_of(n)
    with guards.assuming():
        variables = [variable(x) for x in inputs.values()]
        value, found = value_and_gradients(total(function(*variables)), variables)
    outputs = {"value": value, "dx": found[0], "da": found[1]}
    return with_short_indices(collect(inputs, outputs))


@pytest.mark.parametrize(
    ("program", "most"),
    [
        (recurrence, 1000),
        (in_place, 1000),
        (relaxation, 2000),
        (substitution, 1000),
        (conditional, 1000),
        (indexed, 1000),
        (indexed_relaxation, 1000),
        (ragged, 1000),
        (table, 10**6),
        (factorisation, 10**6),
    ],
)
def test_tapes_hold_a_few_numbers_for_each_write(program, most):
    graph = gradient_graph(program, 1000)
    forward = next(op for op in graph.operations if op.is_control)
    assert max(bounds.typical(value.size) for value in forward.outputs) <= most
    assert max(bounds.typical(x.size) for op in graph.walk() for x in op.outputs) <= 10**6
    assert sum(op.is_control for op in graph.operations) == 2  # The value shares the forward loop.


@pytest.mark.parametrize("program", [recurrence, in_place, conditional, indexed, transposed, table])
def test_a_backward_step_touches_no_whole_array(program):
    for kernel in fm.explain(gradient_graph(program, 1000)).kernels:
        if depth := sum(each.name in ("for", "while") for each in kernel.enclosing):
            rows = 1000 if program is table and depth == 1 else 1
            assert kernel.evaluate(kernel.bytes_moved, {}) < 200 * rows, kernel


def evaluated(function, x):
    graph = gradient_graph(lambda x, _: function(x), len(x))
    return reference.evaluate(graph, {"x": np.array(x), "a": np.eye(len(x))})["dx"].tolist()


def test_an_element_that_no_step_and_no_branch_reads_has_no_derivative():
    def log(x):
        return elementwise("log", x)

    def all_but_first(x):
        logs = log(x)
        return for_loop(2, [zeros()], lambda i, s: [s + at(logs, i + 1)])[0]

    def positive(x):
        def step(i, s):
            term = log(at(x, i))
            return if_else(at(x, i) > 0, lambda: [s + term], lambda: [s])

        return for_loop(3, [zeros()], step)[0]

    def overwritten(x):
        return for_loop(1, [log(x)], lambda i, y: [put(y, zeros(), i)])[0]

    def last_step_unread(x):
        return for_loop(3, [zeros(), zeros()], lambda i, s, t: [s + t, log(at(x, 2 - i))])[0]

    for function in (all_but_first, positive, overwritten, last_step_unread):
        assert evaluated(function, [0.0, 2.0, 4.0]) == [0, 0.5, 0.25], function


def test_a_bad_index_in_a_step_is_reported():
    def step(x, i, s):
        return [s + total(build.gather(x, at(x, i).astype(dtypes.INT64).reshape([1]), 0))]

    graph = gradient_graph(lambda x, _: for_loop(3, [zeros()], lambda *y: step(x, *y))[0], 3)
    model = fm.compile(graph, "cpu-host")
    assert model.run({"x": np.array([2.0, 2, 0]), "a": np.eye(3)})["dx"].tolist() == [1, 0, 2]
    with pytest.raises(IndexError, match=r"test_ir_gradients\.py"):
        model.run({"x": np.array([2.0, 3, 0]), "a": np.eye(3)})


def test_a_while_is_refused():
    x = variable(Value(fm.TensorSpec((), DOUBLE)))
    _, y = control.while_loop([x > 1, x], lambda _, go, y: [y > 2, y * 0.5])
    with pytest.raises(fm.TraceError, match=r"ends on a condition(?s:.*)test_ir_gradients\.py"):
        gradients(y, [x])
