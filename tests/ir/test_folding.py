"""Constant folding gives the bits of the tests' interpreter, on the edge values of every dtype."""

import contextlib
import itertools

import numpy as np
import pytest

from fusion_mlir.errors import DTypeError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.folding import UFUNCS, fold
from fusion_mlir.ir.primitives import PRIMITIVES
from fusion_mlir.ir.specs import TensorSpec
from tests.reference import MEANINGS


def edges(dtype):
    numbers = [0, 1, -1, 3, -7, 100, dtypes.lowest(dtype), dtypes.highest(dtype)]
    if dtype in dtypes.FLOATS:
        numbers += [-0.0, np.nan, 2.5, -0.9, 255.5, 2.0**31, 2.0**63, 2.0**64, -(2.0**63)]
    with np.errstate(all="ignore"):
        return [np.array(number).astype(dtype) for number in numbers]


def assert_folds_right(name, operands, **attributes):
    specs = [TensorSpec((), x.dtype) for x in operands]
    [spec] = PRIMITIVES[name].infer(specs, attributes)
    with np.errstate(all="ignore"):
        wanted = np.asarray(MEANINGS[name](*operands, **attributes)).astype(spec.dtype)
    got = fold(name, operands, spec.dtype, exact=True)
    if got is None:
        assert name == "pow" or not any(operands), (name, operands)
    else:
        both_nan = got != got and wanted != wanted
        assert got.tobytes() == wanted.tobytes() or both_nan, (name, operands, got, wanted)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_folding_is_exact(dtype):
    for x, target in itertools.product(edges(dtype), dtypes.ALL):
        assert_folds_right("cast", [x], dtype=target)
    for name in UFUNCS.keys() - {"exp", "log"}:
        with contextlib.suppress(DTypeError):  # The primitive does not take this dtype.
            for operands in itertools.product(edges(dtype), repeat=UFUNCS[name].nin):
                assert_folds_right(name, operands)


def test_maths_functions_fold_only_where_the_last_bit_may_differ():
    assert fold("exp", [np.float32(0)], dtypes.FLOAT32, exact=True) is None
    assert fold("exp", [np.float32(0)], dtypes.FLOAT32, exact=False) == 1
