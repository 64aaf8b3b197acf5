"""Runs graphs on the NumPy interpreter once their complex values are pairs of reals."""

import contextlib
from unittest import mock

import numpy as np

from fusion_mlir.compiler.complex.lowering import has_complex, with_real_weights
from tests.reference import evaluate


def interpreted(graph, inputs, scalars=None):
    real = with_real_weights(graph)
    assert not has_complex(real)
    parts = {
        name: np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
        for name in graph.inputs
        for x in [np.asarray(inputs[name])]
    }
    found = evaluate(real, parts, scalars)
    kinds = {name: value.dtype for name, value in graph.results + graph.writes}
    return {n: x.view(kinds[n])[..., 0] if kinds[n].kind == "c" else x for n, x in found.items()}


@contextlib.contextmanager
def interpreting():
    """Makes `fm.jit` use `interpreted`."""
    from tests.jit import interpreter

    with interpreter.interpreting(), mock.patch.object(interpreter, "evaluate", interpreted):
        yield


def normal(shape, dtype=complex, seed=0):
    generator = np.random.default_rng(seed)
    z = generator.normal(size=shape) + 1j * generator.normal(size=shape)
    return np.asarray(z if np.dtype(dtype).kind == "c" else 3 * z.real).astype(dtype)
