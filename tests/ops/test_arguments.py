"""Bad arguments are refused with their cause, and bad indices with IndexError."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import ops
from tests.ops.running import interpreted, recorded

X, WHOLE = np.ones((2, 3), np.float32), np.ones((2, 3), np.int8)
IMAGE, KERNEL = np.ones((1, 4, 5, 5), np.float32), np.ones((2, 4, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "cause"),
    [
        ("add", (X, WHOLE), {}, TypeError, "float32 and int8"),
        ("add", (X, X[0]), {}, ValueError, "equal ranks"),
        ("add", (X, X.T), {}, ValueError, "do not broadcast"),
        ("add", (X, "1"), {}, TypeError, "tensor or a number"),
        ("add", (WHOLE, 300), {}, OverflowError, "out of range for int8"),
        ("add", (WHOLE, np.int64(300)), {}, OverflowError, "out of range for int8"),
        ("exp", (WHOLE,), {}, TypeError, "exp takes floats"),
        ("clamp", (X, 2, 1), {}, ValueError, "above max"),
        ("mask_fill", (X, WHOLE, 0), {}, TypeError, "mask must be bool"),
        ("into_int", (X, "float32"), {}, TypeError, "gives integers"),
        ("sum_dim", (X, 2), {}, IndexError, "axis 2"),
        ("sum_dim", (X, 1.0), {}, TypeError, "whole number"),
        ("max_dim", (X[:0, :0], 1), {}, ValueError, "empty axis"),
        ("arg_max", (np.ones(129), 0), {"dtype": "int8"}, OverflowError, "129 elements"),
        ("topk", (X, 1, 4), {}, ValueError, "top 4 of 3"),
        ("topk", (X, 1), {}, ValueError, "either k"),
        ("reshape", (X, (-1, 4)), {}, ValueError, "cannot reshape"),
        ("flip", (X, (0, -2)), {}, ValueError, "twice"),
        ("slice", (X, [(0, 1, 0)]), {}, ValueError, "step cannot be zero"),
        ("slice", (X, [(0, 1)] * 3), {}, ValueError, "too many"),
        ("slice_assign", (X, [(0, 2)], X[:1]), {}, ValueError, "value must have shape"),
        ("cat", ([], 0), {}, ValueError, "nothing"),
        ("gather", (X, 1, WHOLE[:1]), {}, ValueError, "only along axis 1"),
        ("gather", (X, 1, X), {}, TypeError, "indices must be integers"),
        ("select", (X, 1, WHOLE), {}, ValueError, "rank 1"),
        ("gather_nd", (X, WHOLE), {}, ValueError, "at most the rank"),
        ("scatter_nd", (X, WHOLE[:, :1], X, "Mean"), {}, ValueError, "Assign, Add"),
        ("matmul", (X, X), {}, ValueError, "cannot multiply"),
        ("cross", (X, X, 0), {}, ValueError, "size 3"),
        ("conv1d", (IMAGE, KERNEL), {}, ValueError, "rank 3"),
        ("conv2d", (IMAGE, KERNEL), {"groups": 2}, ValueError, "4 channels in 2"),
        ("conv2d", (IMAGE, KERNEL), {"stride": 0}, ValueError, "stride must be at least 1"),
        ("conv2d", (IMAGE, KERNEL), {"padding": [1]}, ValueError, "2 number"),
        ("conv2d", (IMAGE, KERNEL, X[0]), {}, ValueError, "bias must have shape"),
        ("conv2d_x_backward", (IMAGE, KERNEL, IMAGE), {}, ValueError, "output_grad must"),
        ("conv_transpose2d", (IMAGE, KERNEL), {}, ValueError, "does not fit"),
        ("max_pool2d", (IMAGE, 6), {}, ValueError, "kernel spans 6"),
        ("avg_pool2d", (IMAGE, 2), {"ceil_mode": "no"}, TypeError, "true or false"),
        ("interpolate", (IMAGE, 2), {"mode": "Area"}, ValueError, "Lanczos3"),
        ("attention", (IMAGE,) * 3, {"softcap": 0}, ValueError, "positive"),
        ("rfft", (X, 1, 0), {}, ValueError, "n"),
    ],
)
def test_refused(name, arguments, options, error, cause):
    with pytest.raises(error, match=cause) as raised:
        recorded(name, *arguments, **options)
    assert isinstance(raised.value, fm.FusionError)


@pytest.mark.parametrize("bad", [-1, 3])
def test_indices_do_not_wrap_or_spill_into_another_row(bad):
    indices = np.array([[0, bad], [0, 0]])
    for name, *arguments in (
        ("gather", X, 1, indices),
        ("select", X, 1, indices[0]),
        ("scatter_add", X, 1, indices, X[:, :2]),
        ("gather_nd", X, indices),
        ("gather_nd", X, np.array([[1, -1]])),
        ("scatter_nd", X, indices, X[:, 0]),
        ("embedding", X.T, indices),
    ):
        with pytest.raises(IndexError):
            interpreted(name, *arguments)


def test_a_float_scalar_is_truncated_for_integers():
    assert interpreted("mul", WHOLE, -2.7).tolist() == [[-2] * 3] * 2


def test_the_mean_of_integers_counts_beyond_the_dtype():
    assert interpreted("mean", np.array([100] + [0] * 259, np.int8)).tolist() == [0]


def test_half_floats_accumulate_in_float32():
    ones = np.ones(70_000, np.float16)
    assert interpreted("mean", ones).tolist() == [1]
    assert interpreted("select_add", ones[:1], 0, np.zeros(4095, int), ones[:4095]) == [4096]


def test_the_public_functions_take_arrays_and_tensors():
    x = np.array([[3, 1, 4], [1, 5, 9]], np.float32)
    assert np.asarray(fm.ops.topk(x, axis=1, accumulator_len=2)).tolist() == [[4, 3], [9, 5]]
    assert fm.ops.div(fm.asarray(np.array([-7, 7])), 2).numpy().tolist() == [-3, 3]


def test_no_file_hides_an_operation():
    assert not any(inspect.ismodule(vars(ops).get(name)) for name in ops.REGISTRY)


def test_the_reference_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operations_reference.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run tools/operations_reference.py"
