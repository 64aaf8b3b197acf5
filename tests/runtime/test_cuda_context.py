"""The CUDA context, which IREE makes current only in the thread that opens the device."""

import ctypes
import gc
import threading

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.runtime import cuda
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.runtime.finalizers import ReleaseQueue
from tests.runtime.helpers import require


def in_a_new_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def free_bytes(gpu):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    gpu.call("ask", cuda._call, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def test_a_thread_keeps_its_own_context():
    require("cuda")
    get_device("cuda")
    seen = []

    def work():
        total = (fm.asarray(np.ones(77, np.float32), device="cuda") * 2).sum().item()
        cuda._call("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
        seen.append((total, context.value))

    in_a_new_thread(work)
    assert seen == [(154, None)]


def test_memory_that_dies_in_a_thread_without_a_context_is_freed(monkeypatch):
    require("cuda")
    gpu, nbytes = get_device("cuda"), 3 << 28
    monkeypatch.setattr(gpu.pool, "limit", 0)
    gc.collect()
    held = [gpu.pool.allocate(nbytes)]
    before = free_bytes(gpu)
    in_a_new_thread(held.clear)
    assert free_bytes(gpu) - before == pytest.approx(nbytes, rel=0.25)


def test_a_release_queue_frees_in_the_thread_that_asks():
    class Resource:
        def __del__(self):
            freed_in.append(threading.current_thread())

    queue, freed_in = ReleaseQueue(), []
    owners = [threading.Event(), threading.Event()]
    for owner in (*owners, owners[1]):
        queue.add(owner, Resource())
    del owner
    in_a_new_thread(owners.pop)
    assert not freed_in
    queue.release()
    assert freed_in == [threading.current_thread()] * 2
