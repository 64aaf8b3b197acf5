"""Writes on each GPU that is present, where a call only queues its work."""

import contextlib

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.tensor.donation import buffer_of

pytestmark = pytest.mark.thorough
ROW = np.arange(1.0, 257.0, dtype=np.float32)


def update(cache, position, row):
    cache[position] += row
    cache[:, 3] = position
    return cache[position].sum()


@pytest.fixture(scope="module", params=fm.devices()[1:])
def model(request):
    specs = fm.TensorSpec(("rows", 256), "float32"), fm.TensorSpec((), "int64"), ROW
    return fm.compile(fm.record(update, *specs), request.param)


def test_a_tensor_is_written_in_its_own_memory_and_its_copies_are_not(model):
    for call in (model, fm.jit(update), update):
        expected = np.zeros((512, 256), np.float32)
        cache = fm.asarray(expected, device=model.device)
        first, blocks = cache.copy(), []
        for position in range(2, 8):
            assert float(call(cache, position, ROW)) == update(expected, position, ROW)
            blocks.append(buffer_of(cache).memory.block)
        assert blocks[-1] is blocks[-2] is blocks[-3]
        assert np.array_equal(cache, expected) and not first.any()


def test_views_and_ndarrays(model):
    expected = np.zeros((2, 512, 256), np.float32)
    cache, array = fm.asarray(expected, device=model.device), expected.copy(order="F")
    for position in (5, -1, 5):
        total = update(expected[1], position, ROW)
        assert float(model(cache[1], position, ROW)) == model(array[1], position, ROW) == total
    assert np.array_equal(cache, expected) and np.array_equal(array, expected)


def test_a_bad_index_is_raised_once_and_leaves_the_cache_as_it_was(model):
    array = np.ones((16, 256), np.float32)
    with pytest.raises(IndexError):
        model(array, 16, ROW)
    for read in (np.asarray, lambda _: fm.sync()):
        total = model(cache := fm.asarray(array, device=model.device), 16, ROW)
        with pytest.raises(IndexError):
            read(cache)
        assert (np.asarray(cache) == 1).all()
        with pytest.raises(IndexError):
            float(total)


@pytest.mark.parametrize("bad", [None, 3, 70, 199])
def test_sync_finds_the_bad_index_of_one_call_among_many_whose_results_were_dropped(model, bad):
    cache = fm.asarray(np.ones((16, 256), np.float32), device=model.device)
    for call in range(200):
        model(cache.copy(), 16 if call == bad else 1, ROW)
    with pytest.raises(IndexError) if bad else contextlib.nullcontext():
        fm.sync()
    fm.sync()
