"""The clean-up passes keep every bit of every result, and do linear work."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from fusion_mlir import dialect, targets
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.primitives import REAL_PRIMITIVES, Family
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import constant, elementwise
from fusion_mlir.passes.cse import cse
from fusion_mlir.passes.dce import dce
from fusion_mlir.passes.drop_empty import drop_empty
from fusion_mlir.passes.simplify import simplify
from tests.effort import calls_in
from tests.reference import evaluate

OPTIONS = targets.Options(targets.AVX2)


def after(graph, *passes):
    module = {"main": graph}
    for run in passes:
        run(module, OPTIONS)
    return inline_calls(dialect.read_graph(dialect.verify(dialect.write_module(module))))


def assert_same_bits(before, rewritten, inputs):
    with np.errstate(all="ignore"):
        expected, found = evaluate(before, inputs), evaluate(rewritten, inputs)
    for name, wanted in expected.items():
        got = found[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        known = wanted == wanted
        assert np.array_equal(known, got == got), name
        assert got[known].tobytes() == wanted[known].tobytes(), name


def edge_values(dtype):
    if dtype == dtypes.BOOL:
        return [False, True]
    if dtype in dtypes.FLOATS:
        return [0.0, -0.0, 1.0, -2.5, 4.0, 2.0**-127, 2.0**127, 1e-7, np.inf, -np.inf, np.nan]
    return list({0, 1, 7, 70, dtypes.lowest(dtype), dtypes.highest(dtype)})


@pytest.mark.parametrize(
    "dtype",
    [
        name
        if name in ("bool", "int8", "float32")
        else pytest.param(name, marks=pytest.mark.thorough)
        for name in map(str, dtypes.ALL)
    ],
)
def test_arithmetic_with_constants_keeps_its_bits(dtype):
    dtype = dtypes.as_dtype(dtype)
    numbers = edge_values(dtype)
    x = build.placeholder(TensorSpec((len(numbers),), dtype))
    operands = [x, *(constant(number, dtype) for number in numbers)]
    outputs = {}
    for name, op in REAL_PRIMITIVES.items():
        plain = op.family is Family.ELEMENTWISE and not op.attributes
        if plain and name not in ("select", "pow") and dtype in op.operands["x"].allowed:
            for chosen in itertools.product(enumerate(operands), repeat=len(op.operands)):
                places, values = zip(*chosen, strict=True)
                outputs[f"{name}{places}"] = elementwise(name, *values)
    for n, operand in enumerate(operands):
        for middle in dtypes.ALL:
            for last in dtypes.ALL if operand is x else [middle]:
                outputs[f"{n} as {middle} as {last}"] = operand.astype(middle).astype(last)
    graph = collect({"x": x}, outputs)
    with np.errstate(all="ignore"):
        data = np.array(numbers, dtype)
    assert_same_bits(graph, after(graph, simplify), {"x": data})


@pytest.mark.parametrize("exponent", [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_expanded_powers_are_within_4_ulp_of_c(dtype, exponent):
    bits = np.random.default_rng(0).bytes(40_000)
    data = np.append(np.frombuffer(bits, dtype), np.array(edge_values(dtypes.FLOAT32)[:5], dtype))
    data = np.append(data, np.array([np.inf, -np.inf], dtype))
    x = build.placeholder(TensorSpec(data.shape, dtype))
    graph = after(collect({"x": x}, {"y": elementwise("pow", x, exponent)}), simplify)
    assert "pow" not in [op.name for op in graph.operations]
    with np.errstate(all="ignore"):
        data = np.where(data == data, data, np.nan).astype(dtype)
        found = evaluate(graph, {"x": data})["y"]
        exact = np.power(data.astype("float64"), np.full(data.shape, exponent)).astype(dtype)
    known = exact == exact
    assert np.array_equal(known, found == found)
    assert np.array_equal(np.signbit(found[known]), np.signbit(exact[known]))
    np.testing.assert_array_max_ulp(found[known], exact[known], 4)


def random_range(rng, size):
    start, stop, step = slice(*rng.integers(-5, 6, 2), rng.choice([1, 1, 1, 2, -1, -2])).indices(
        size
    )
    if rng.random() < 0.5:
        start, stop, step = 0, size, 1
    count = len(range(start, stop, step))
    return (start, count, step) if count or rng.random() < 0.2 else (0, min(size, 1), 1)


def random_step(rng, x):
    axis = int(rng.integers(x.ndim))
    starts, shape, steps = zip(*(random_range(rng, size) for size in x.shape), strict=True)
    part = build.slice_(x, starts, shape, steps)

    def amounts(limit):
        return rng.integers(limit, size=x.ndim).tolist()

    def repeated():
        shape = [3 if size == 1 and rng.random() < 0.7 else size for size in x.shape]
        return x.broadcast_to(shape)

    kinds = ["sum", "prod"] + ["max", "min", "argmax"] * (x.shape[axis] > 0)
    choices = [
        lambda: part,
        lambda: part,
        lambda: part,
        repeated,
        repeated,
        lambda: x.permute(rng.permutation(x.ndim).tolist()),
        lambda: x.reshape(rng.permutation(x.shape).tolist()),
        lambda: build.update_slice(x, part + 1, starts, steps),
        lambda: build.concat([x, -build.narrow(x, axis, 0, min(x.shape[axis], 2))], axis),
        lambda: build.pad(x, amounts(3), amounts(2), 7, amounts(2)),
        lambda: build.reduce(x, [axis], str(rng.choice(kinds))).astype(x.dtype),
        lambda: x * build.narrow(x, axis, 0, 1) if x.shape[axis] else x + x,
        lambda: build.sort(x, axis)[1].astype(x.dtype),
        lambda: build.matmul(x, x.permute([0, 2, 1])),
        lambda: build.full(x.shape, 3, x.dtype),
    ]
    return choices[rng.integers(len(choices))]()


def random_views(seed, count):
    rng = np.random.default_rng(seed)
    data = rng.integers(-99, 99, rng.choice([1, 1, 4, 5], 3))
    x = build.placeholder(TensorSpec(data.shape, data.dtype))
    values = [x]
    for _ in range(count):
        last = values[-1]
        values.append(random_step(rng, last if last.size < 400 and rng.random() < 0.8 else x))
    return collect({"x": x}, {f"y{n}": value for n, value in enumerate(values)}), data


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_rewritten_views_compile_to_the_same_values(fuse):
    graph, data = random_views(5, 24)
    found = fm.compile(graph, "cpu-host", fuse=fuse).run({"x": data})
    for name, expected in evaluate(graph, {"x": data}).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_random_views_keep_their_values(seed):
    graph, data = random_views(seed, 40)
    assert_same_bits(graph, after(graph, simplify, cse, dce), {"x": data})
    for cleaned in (after(graph, drop_empty), after(graph, drop_empty, simplify)):
        assert not any(0 in tensor.shape for op in cleaned.operations for tensor in op.inputs)
        assert_same_bits(graph, cleaned, {"x": data})


def test_a_requirement_on_sizes_outlives_the_operation_that_made_it():
    x = build.placeholder(TensorSpec(("n",), "int32"))
    graph = collect({"x": x}, {"y": build.narrow(x, 0, 3, 2) * 0})
    simplified = after(graph, simplify)
    assert "slice" not in [op.name for op in simplified.operations]
    assert simplified.guards == graph.guards != ()


def test_random_draws_stay_apart():
    graph = collect({}, {"difference": build.random_key() - build.random_key()})
    assert after(graph, simplify, cse, dce) == graph


@pytest.mark.thorough
def test_work_is_linear_in_long_chains():
    def work(length):
        x = build.placeholder(TensorSpec((length,), "float32"))
        joined = written = x
        for n in range(length):
            element = build.narrow(written, 0, n, 1) * 0.5 + build.narrow(joined, 0, 0, 1)
            written = build.update_slice(written, element, [n])
            joined = build.concat([joined, element], 0)
        graph = collect({"x": x}, {"y": written})
        return calls_in(after, graph, simplify, cse, dce)

    assert work(600) < 6 * work(150)
