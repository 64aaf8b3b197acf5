"""Floats cast to integers have NumPy's value wherever NumPy gives one without a warning."""

import warnings

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.ir import dtypes
from tests.arrays import harness

MAGNITUDES = [0.9, 1.5, 127.9, 128, 255.5, 256, 300, 4e4, 7e4, 2e9, 3e9, 5e9, 9e18, 1e19]


def without_warning(source, target):
    def is_defined(number):
        with warnings.catch_warnings(action="error"):
            try:
                np.full(64, number, source).astype(target)
            except RuntimeWarning:
                return False
        return True

    return np.array([*filter(is_defined, [*MAGNITUDES, *np.negative(MAGNITUDES)])], source)


@pytest.mark.parametrize("run", [harness.interpreted, harness.compiled])
def test_astype(run):
    data = {
        f"{source}_{target}": without_warning(source, target)
        for source in (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)
        for target in dtypes.INTEGERS
    }
    harness.check([f"{name}.astype('{name.partition('_')[2]}')" for name in data], run, data)


@pytest.mark.parametrize(
    "case",
    harness.lines("""
np.array(x, 'u1'), np.asarray([x, x], 'i1'), np.full_like(u, x), np.full(2, 300.0, 'u1')
u[:] = x; u
u[[2, 0]] = x[:2]; u[u > 250] = x[0]; u
np.put_along_axis(u, host.array([1, 0]), x[:2], 0); u
np.add(x, 1, out=u, casting='unsafe'), np.negative(x, dtype='i1', casting='unsafe')
np.copyto(u, x, 'unsafe'); u
np.add.at(u, [0, 0, 1], x); u
np.concatenate([x, x], dtype='u1', casting='unsafe')
np.einsum('i,i', x, x, dtype='u1', casting='unsafe')
np.sum(x, dtype='u1'), np.cumsum(x, dtype='i1'), np.round(u + 250, -1), np.round(u + 254, -2)
np.pad(u, 1, constant_values=300.0), np.pad(u, 1, constant_values=(-1.0, 257.0))
np.linspace(254, 257, 4, dtype='u1'), np.arange(254.0, 258, dtype='u1')
"""),
)
def test_every_way_to_cast(case):
    data = {"x": np.array([300.5, -1.5, 64.0]), "u": np.array([1, 0, 2], np.uint8)}
    harness.check([case], data=data)


def test_operations_saturate():
    x = np.array([300.5, -1.5, np.nan])
    graph = fm.record(lambda x: fm.ops.cast(x, "uint8"), x)
    assert harness.interpreted(graph, {"x": x})["out0"].tolist() == [255, 0, 0]
