"""Lazy Tensors as a user meets them: reading, sharing, refusals, `fm.ops` and `fm.random`."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusion_mlir as fm
from fusion_mlir.settings import default_device
from tests.jit.interpreter import interpreting
from tests.tiers import thorough
from tools import numpy_reference


def test_a_tensor_is_a_snapshot_and_so_is_what_was_read():
    for length in (1, 4, 100_000):
        source = np.ones(length)
        t = fm.asarray(source)
        source[:] = 50
        read = t.numpy()
        read[0] = 7
        assert_array_equal(t, np.ones(length))
    t += 1
    assert read[-1] == 1 and t[-1].item() == 2


def test_asarray_takes_any_layout_and_nested_data():
    source = np.arange(12, dtype=">i4").reshape(3, 4).T[::2]
    t = fm.asarray(source)
    assert (t.shape, t.dtype, t.device, len(t)) == ((2, 3), np.int32, default_device(), 2)
    assert t.tolist() == [row.tolist() for row in t] == source.tolist()
    assert fm.asarray(t) is t and t.to(default_device()) is t
    assert fm.asarray([[1, 2.5]], "float32").dtype == np.float32
    assert fm.asarray([t[0], [7, 8, 9]]).tolist() == [[0, 4, 8], [7, 8, 9]]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="NumPy changed this")
def test_where_wraps_a_number_that_is_out_of_range():
    u = np.uint8([0, 3, 0])
    t = fm.asarray(u)
    assert_array_equal(np.where(t, t, -1).numpy(), np.where(u, u, -1), strict=True)


def test_creation():
    made = fm.zeros(2, "i1"), fm.ones((1, 2)), fm.full(2, 1.5), fm.arange(1, 7, 3), fm.empty((0, 2))
    wanted = (
        np.zeros(2, "i1"),
        np.ones((1, 2)),
        np.full(2, 1.5),
        np.arange(1, 7, 3),
        np.empty((0, 2)),
    )
    fm.sync(*made)
    for t, array in zip(made, wanted, strict=True):
        assert_array_equal(t.numpy(), array, strict=True)


def test_conversions_copies_and_pickles():
    t, s = fm.asarray(np.array([1.5, 2], "f4")), fm.asarray(3)
    assert repr(t) == f"Tensor([1.5, 2. ], dtype=float32, device='{default_device()}')"
    assert (str(t), f"{s:03d}", float(s), "abcd"[s], bool(s)) == (
        "[1.5 2. ]",
        "003",
        3.0,
        "d",
        True,
    )
    for other in (copy.copy(t), copy.deepcopy(t), pickle.loads(pickle.dumps(t))):
        assert_array_equal(other.numpy(), t.numpy(), strict=True)
        other[...] = fm.asarray(np.zeros(2, "f4"))
        assert t.tolist() == [1.5, 2]


def test_dlpack_shares_memory_both_ways():
    source = np.arange(64.0)
    t = fm.from_dlpack(source)
    doubled = t * 2
    source[0] = 5
    exported = np.from_dlpack(doubled)
    assert exported[0] == 10 and np.shares_memory(exported, np.from_dlpack(doubled))
    assert_array_equal(np.from_dlpack(doubled[::-1]), source[::-1] * 2)


@thorough
def test_dlpack_with_pytorch():
    torch = pytest.importorskip("torch")
    doubled = fm.from_dlpack(torch.arange(64.0, dtype=torch.float64)) * 2
    assert torch.from_dlpack(doubled).tolist() == list(range(0, 128, 2))


@pytest.mark.parametrize("side", [2, 1000])
def test_a_write_reads_the_values_from_before_it(side):
    line, square = np.arange(side * side, dtype=float), np.arange(side * side).reshape(side, side)
    x, y = fm.asarray(line), fm.asarray(square)
    x += x[::-1]
    y[...] = y.T
    assert_array_equal(x, line + line[::-1])
    assert_array_equal(y, square.T)


def test_an_index_out_of_range_is_an_index_error():
    def read(index):
        return fm.asarray([10, 20, 30])[fm.asarray(index)].tolist()

    def write(index):
        t = fm.asarray([10, 20, 30])
        t[fm.asarray(index)] = 0
        return t.tolist()

    def read_pairs(index):  # Column 3 of row 0 is not column 0 of row 1.
        return fm.asarray(np.eye(3))[[0, 0], fm.asarray(index)].tolist()

    assert (read([-1, 0]), write([-1, 0]), read_pairs([-1, 0])) == ([30, 10], [0, 20, 0], [0, 1])
    for use in (read, write, read_pairs):
        for index in (3, -4):
            with pytest.raises(IndexError):
                use([0, index])


def test_integer_edges_and_long_sums():
    a = fm.asarray([-(2**31), 5, -7], "int32")
    b, counts = fm.asarray([-1, 0, 2], "int32"), fm.asarray([32, 40, -1], "int32")
    big, tenths = fm.asarray([4_000_000_000, 1], "uint32"), fm.asarray(np.full(10**7, 0.1, "f4"))
    results = a // b, a % b, a << counts, a >> counts, big > 2, big.max()
    total, mean = tenths.sum(), tenths.mean()
    wanted = [-(2**31), 0, -4], [0, 0, 1], [0, 0, 0], [-1, 0, -1], [True, False], 4_000_000_000
    assert tuple(x.tolist() for x in results) == wanted
    assert_allclose([total.item(), mean.item()], [1_000_000.015, 0.1], rtol=1e-6)


def test_a_mask_is_read_outside_a_trace():
    t = fm.asarray([3.0, -1.0, 2.0])
    assert (t[t > 0] * 2).tolist() == [6, 4]
    with pytest.raises(ValueError, match="zero-size"):
        t[t > 9].max().item()
    assert np.unique(t * t - t).tolist() == [2, 6]
    assert np.bincount((t > 0).astype(int)).tolist() == [1, 2]


def test_what_a_mask_leaves_out_does_not_spoil_a_gradient():
    gradient = fm.grad(lambda x: np.sqrt(x[x > 0]).sum())(np.array([4.0, -1.0, 0.0]))
    assert gradient.tolist() == [0.25, 0, 0]


def test_an_ndarray_can_be_written_from_a_tensor():
    total = np.ones(3)
    total += fm.asarray([1.0, 2.0, 3.0])
    assert type(total) is np.ndarray and total.tolist() == [2, 3, 4]


def test_a_write_that_numpy_might_share_is_refused():
    turned = fm.ones((2, 3)).T + 1
    flat = turned.reshape(-1)
    flat[0] = 5
    with pytest.raises(fm.TraceError, match="layout in memory"):
        turned + 1


def test_slicing_again_and_again_keeps_a_view_short():
    t = fm.asarray(np.arange(1000))
    for _ in range(990):
        t = t[1:]
    assert len(t._chain) == 1 and t.tolist() == list(range(990, 1000))


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (np.poly, "np.poly"),
        (np.linalg.eig, "np.linalg.eig"),
        (lambda t: np.clip(t, 0, 1, signature="ddd->d"), "signature"),
        (lambda t: t.strides, "ndarray.strides"),
        (np.frompyfunc(abs, 1, 1), "abs"),
    ],
)
def test_what_is_missing_is_refused_by_name(use, name):
    with pytest.raises(fm.TraceError, match=name):
        use(fm.ones((2, 2)))


def test_an_error_names_the_operation_the_shapes_and_the_line():
    with pytest.raises(ValueError) as raised:
        fm.ones((2, 3)) + fm.ones(4)
    line = inspect.currentframe().f_lineno - 1
    assert all(part in str(raised.value) for part in ("(2, 3)", "(4,)", "np.add", f".py:{line}"))
    with pytest.raises(fm.FusionError, match="object"):
        fm.asarray(np.array([None]))


def test_ops_take_tensors_or_ndarrays():
    x = np.array([[1, 5, 2], [7, -3, 4]], "f4")
    joined = fm.ops.cat([fm.ops.relu(x), fm.ops.mul(fm.asarray(x), 2), fm.ops.ones((1, 3))], 0)
    assert isinstance(joined, fm.Tensor)
    assert_array_equal(joined, [*np.maximum(x, 0), *(x * 2), [1, 1, 1]])
    assert fm.ops.gelu.__doc__ and "Value" not in str(inspect.signature(fm.ops.conv2d))
    with pytest.raises(fm.FusionError, match=r"fm\.ops\.add"):
        fm.ops.add(x, x.astype("f8"))


@pytest.mark.parametrize("first", ["import fusion_mlir.ops", "from fusion_mlir import ops"])
def test_ops_are_public_whatever_is_imported_first(first):
    code = f"{first}; import fusion_mlir as fm; assert type(fm.ops.gelu([1.0])) is fm.Tensor"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_random_draws_are_fresh_and_repeatable():
    def draw():
        fm.random.seed(3)
        a, b = fm.random.uniform(size=4000), fm.random.uniform(size=4000)
        others = fm.random.normal([0, 10], 2, (4000, 2)), fm.random.integers(3, size=4000)
        return [x.numpy() for x in (a - b, a - a, *others, fm.random.bernoulli(0.2, 4000))]

    different, same, normal, integers, coins = first = draw()
    assert different.all() and not same.any() and set(integers) == {0, 1, 2}
    assert_allclose(
        [*normal.mean(0), *normal.std(0), coins.mean() * 5], [0, 10, 2, 2, 1], atol=0.15
    )
    for one, other in zip(first, draw(), strict=True):
        assert_array_equal(one, other)


def test_weights_follow_the_arrays_axes_once_varying_sizes_make_it_square():
    def mean(x, weights):
        return np.average(x, (1, 0), weights)

    jitted, rng = fm.jit(mean), np.random.default_rng(0)
    with interpreting():
        for shape in ((4, 6), (5, 9), (3, 3), (7, 4)):
            x, weights = rng.random(shape), rng.random(shape[::-1])
            np.testing.assert_allclose(jitted(x, weights), mean(x, weights), rtol=1e-14)


def test_a_normal_draw_refuses_a_negative_scale():
    with pytest.raises(ValueError, match="must not be negative"):
        fm.random.normal(0, -1)
    with interpreting(), pytest.raises(ValueError, match="must not be negative"):
        fm.jit(fm.random.normal)(0, np.array([1.0, -1.0]))


def test_the_page_of_supported_functions_is_current():
    assert numpy_reference.PAGE.read_text(encoding="utf-8") == numpy_reference.contents()
