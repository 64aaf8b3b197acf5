"""Runs lines of NumPy code on ndarrays and on Tensors, many lines to one compiled graph.

A case is a line of statements that ends with an expression. It sees the arrays of `DATA` by name.
"""

import ast
import contextlib
import warnings

import attrs
import ml_dtypes
import numpy as np
import scipy.special

import fusion_mlir as fm
from fusion_mlir.compiler.plans import plan_for
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.ir import build, guards
from fusion_mlir.ir.graph import collect
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor import dispatch
from fusion_mlir.tracing.attempts import TraceOptions
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.trace import Trace
from tests.reference import evaluate

_rng = np.random.default_rng(0)
DATA = {
    "v": _rng.normal(size=7),
    "w": _rng.normal(size=7).astype(np.float32),
    "m": _rng.normal(size=(4, 5)),
    "f": _rng.normal(size=(4, 5)).astype(np.float32),
    "h": _rng.normal(size=(4, 5)).astype(np.float16),
    "q": _rng.normal(size=(5, 5)),
    "c": _rng.normal(size=(3, 4, 5)),
    "long": np.sort(_rng.normal(size=40)),
    "nans": np.where(_rng.random((4, 5)) < 0.3, np.nan, _rng.normal(size=(4, 5))),
    "n": _rng.integers(-9, 10, (4, 5)).astype(np.int32),
    "u": _rng.integers(0, 256, 7).astype(np.uint8),
    "b": _rng.random((4, 5)) < 0.5,
    "i": np.array([3, -1, 0, 3, -4, 1, 2]),
    "k": np.array([2, 0, 2, 1, 3, 3, 2]),
    "z": np.zeros((3, 0)),
    "s": np.array(1.5),
}


class Recording:
    """`np`, with even the functions that take no array recorded, as they are under `jit`."""

    def __getattr__(self, name):
        found = getattr(np, name)
        if not callable(found) or isinstance(found, type | np.ufunc):
            return found
        return lambda *args, **kwargs: dispatch.call_function(found, args, kwargs)


def run_case(case, arrays, numpy=np):
    *statements, last = ast.parse(case).body
    names = {
        "np": numpy,
        "host": np,
        "special": scipy.special,
        "bf16": ml_dtypes.bfloat16,
        **arrays,
    }
    exec(compile(ast.Module(statements, []), "<case>", "exec"), names)
    return leaves(eval(compile(ast.Expression(last.value), "<case>", "eval"), names))


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def expected(case, data=DATA):
    with warnings.catch_warnings(action="ignore"):
        return run_case(case, {name: x.copy() for name, x in data.items()})


@contextlib.contextmanager
def traced(data=DATA, sizes="static"):
    """Gives placeholders for `data`, and what the trace assumes.

    `sizes` may be "symbolic", as in `record`, or "examples", as in `jit` once sizes have varied.
    """
    examples = {f"n{size}": size for x in data.values() for size in x.shape}
    with (
        Trace(traced, TraceOptions(get_device(), frozen=True), ShapeProfile()).activated(),
        guards.assuming(examples if sizes == "examples" else None) as assumptions,
    ):
        inputs = {}
        for name, x in data.items():
            shape = [size if sizes == "static" or size < 2 else f"n{size}" for size in x.shape]
            inputs[name] = build.placeholder(fm.TensorSpec(shape, x.dtype))
        yield inputs, assumptions


def tensors(inputs):
    return {name: fm.Tensor._of(x, get_device(), scalar=False) for name, x in inputs.items()}


def record(cases, data=DATA, sizes="static"):
    with traced(data, sizes) as (inputs, assumptions):
        outputs = {}
        for number, case in enumerate(cases):
            with dispatch.DispatchContext(case, get_device()):
                for part, x in enumerate(run_case(case, tensors(inputs), Recording())):
                    outputs[f"{number}.{part}"] = array(x)
    return collect(inputs, outputs, assumed=assumptions.guards)


def interpreted(graph, data):
    constants = {
        n: x if isinstance(x, np.ndarray) else x.numpy() for n, x in graph.constants.items()
    }
    return evaluate(attrs.evolve(graph, constants=constants), data)


def compiled(graph, data, **options):
    bound = plan_for(graph, get_device(), **options).bind(graph.constants)
    return dict(
        zip(graph.outputs, bound.arrays([data[name] for name in graph.inputs], {}), strict=True)
    )


def assert_same(found, wanted, *, ulps=0, floor=0.0, label=""):
    """Equal in dtype, shape and value. With `ulps`, relative to the larger of value and `floor`."""
    wanted = np.asarray(wanted)
    kinds = (found.dtype, found.shape), (wanted.dtype, wanted.shape)
    assert kinds[0] == kinds[1], f"{label}: {kinds}"
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted, err_msg=label)
        return
    if wanted.dtype.kind == "c":
        floor = max(floor, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        for part in (np.real, np.imag):
            assert_same(part(found), part(wanted), ulps=ulps, floor=floor, label=label)
        return
    info = ml_dtypes.finfo(wanted.dtype)
    with np.errstate(all="ignore"):
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    slack = ulps * max(float(info.eps) * floor, float(info.smallest_subnormal))
    np.testing.assert_allclose(found, wanted, ulps * float(info.eps), slack, err_msg=label)
    if ulps == 0:
        numbers = ~np.isnan(wanted)
        np.testing.assert_array_equal(
            np.signbit(found)[numbers], np.signbit(wanted)[numbers], label
        )


def check(cases, run=interpreted, data=DATA, sizes="static", **tolerance):
    results = run(record(cases, data, sizes), data)
    failures = []
    for number, case in enumerate(cases):
        parts = expected(case, data)
        assert sum(name.startswith(f"{number}.") for name in results) == len(parts), case
        for part, wanted in enumerate(parts):
            try:
                assert_same(results[f"{number}.{part}"], wanted, label=case, **tolerance)
            except AssertionError as error:
                failures.append(str(error))
    assert not failures, "\n".join(failures)


def lines(text):
    return text.strip().splitlines()
