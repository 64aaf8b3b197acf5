"""Sharing memory with other libraries, on each device."""

import copy
import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion_mlir as fm
from fusion_mlir.ir import dtypes
from tests.runtime.helpers import require

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    require(request.param)
    return request.param


class Consumer:
    """NumPy on the CPU, and PyTorch on CUDA."""

    def __init__(self, tensor, **options):
        if tensor.device == "cpu":
            self.array = np.from_dlpack(tensor, **options)
            return
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        self.array = torch.from_dlpack(tensor.__dlpack__(**options))

    def fill(self, number):
        self.array[...] = number
        assert (self.array == number).all()  # It waits for a GPU.

    def numpy(self):
        return np.array(self.array.tolist())


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_consumers_write_reaches_only_the_tensor_and_its_views(device, is_pending):
    t = fm.asarray(VALUES / 2, device=device) * 2
    if not is_pending:
        fm.sync(t)

    def derive():
        assigned = fm.zeros(t.shape, t.dtype, device=device)
        assigned[...] = t
        copies = [t.copy(), copy.copy(t), t.astype(t.dtype), assigned, t.T.copy().T, t * 1]
        weights = [] if is_pending else fm.record(lambda x: x + t, VALUES).constants.values()
        return [*copies, *np.frexp(t)[1:], *weights]

    before, row = derive(), t[1]
    consumer = Consumer(t)
    after = derive()
    consumer.fill(99)
    for each in (*before, *after):
        assert_array_equal(each, VALUES if each.dtype == t.dtype else np.frexp(VALUES)[1])
    assert_array_equal(row, 99)
    assert_array_equal(t, 99)


def test_a_jitted_function_sees_writes_to_an_exported_tensor_that_it_captured(device):
    weight = fm.asarray(VALUES, device=device)
    apply = fm.jit(lambda x: x + weight * 2, device=device)
    assert_array_equal(apply(VALUES), VALUES * 3)
    consumer = Consumer(weight)
    for number in range(3):
        consumer.fill(number)
        assert_array_equal(apply(VALUES), VALUES + 2 * number)


def test_a_write_to_the_tensor_does_not_reach_the_consumer(device):
    t = fm.asarray(VALUES, device=device)
    consumer = Consumer(t)
    t[0, 0] = -1
    assert t[0, 0].item() == -1
    del t
    gc.collect()
    others = [fm.asarray(VALUES + n, device=device) for n in range(1, 4)]
    fm.sync(*others)
    assert_array_equal(consumer.numpy(), VALUES)


def test_a_copy_of_a_borrowed_tensor_is_a_snapshot():
    t = fm.from_dlpack(source := VALUES.copy())
    kept, later = t.copy(), t + 1
    np.from_dlpack(t)[...] = 7
    assert_array_equal(source, 7)
    assert_array_equal(kept, VALUES)
    assert_array_equal(later, VALUES + 1)


@pytest.mark.parametrize("view", ["x", "x[1]", "x.reshape(2, 12)", "x.T", "x[1:, ::2]"])
def test_copy_false_shares_and_copy_true_does_not(device, view):
    t, wanted = fm.asarray(VALUES, device=device), VALUES.copy()
    for options in ({}, {"copy": True}, {"copy": False}):
        consumer = Consumer(eval(view, {"x": t}), **options)
        assert_array_equal(consumer.numpy(), eval(view, {"x": VALUES}))
        if options:
            consumer.fill(-1)
        if options == {"copy": False}:
            eval(view, {"x": wanted})[...] = -1
        assert_array_equal(t, wanted)


def test_copy_false_is_refused_where_it_would_copy(device):
    t = fm.asarray(VALUES, device=device)
    for view in (t[::-1], np.broadcast_to(t, (2, 4, 6))):
        with pytest.raises(BufferError, match="without a copy"):
            view.__dlpack__(copy=False)
        assert_array_equal(Consumer(view).numpy(), view)
    with pytest.raises(BufferError, match="DLPack device"):
        t.__dlpack__(dl_device=(10, 0))


@pytest.mark.parametrize("name", [pytest.param("vulkan", marks=pytest.mark.thorough), "cuda"])
def test_a_gpu_tensor_reaches_the_host_as_a_copy(name):
    require(name)
    t = fm.asarray(VALUES, device=name)
    assert_array_equal(np.from_dlpack(t, device="cpu"), VALUES)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(t, device="cpu", copy=False)


class Producer:
    """Hides the Tensor, which `fm.from_dlpack` would give back as it is."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 6)])
def test_every_dtype_makes_the_round_trip(device, shape):
    for dtype in dtypes.SUPPORTED if shape else [dtypes.BFLOAT16]:  # A scalar takes a compile.
        array = np.resize(VALUES + 1, shape).astype(dtype)
        back = fm.from_dlpack(Producer(fm.asarray(array, device=device)))
        assert back.device == device
        assert_array_equal(back.numpy(), array, strict=True)


@pytest.mark.thorough
def test_bfloat16_with_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.tensor([1.5, -2.0, 1e30], dtype=torch.bfloat16)
    ours = fm.from_dlpack(theirs)
    assert ours.dtype == ml_dtypes.bfloat16
    assert_array_equal(ours.numpy().astype("f4"), theirs.float().numpy())
    back = torch.from_dlpack(ours)
    assert back.dtype == torch.bfloat16 and back.data_ptr() == theirs.data_ptr()


def test_a_pending_negation_is_not_lost():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 + 2j]).conj().imag
    with pytest.raises(TypeError, match="resolve_neg"):
        fm.from_dlpack(negated)
    assert fm.from_dlpack(negated.resolve_neg()).tolist() == [-2]
