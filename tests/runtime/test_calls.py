"""Calls of a plan: inputs, results, sizes, scalars and index errors."""

import gc
import resource
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.substitution import merge_symbols
from fusion_mlir.ir.values import record
from fusion_mlir.runtime import cpu, pool
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.devices import get_device
from tests.runtime.helpers import bound, doubling, graph_of, placed, require

DEVICES = ["cpu", "vulkan", "cuda"]


@pytest.fixture(params=DEVICES)
def device(request):
    require(request.param)
    return request.param


def test_any_alignment_layout_and_byte_order(device):
    double = bound(doubling(), device)
    x = np.arange(77, dtype=np.float32)
    frozen = x.copy()
    frozen.flags.writeable = False
    variants = [placed(x, offset) for offset in (0, 1, 2, 4, 36, 60)]
    variants += [frozen, x[::2], x[::-1], x.astype(">f4"), np.broadcast_to(x[3], 9), x[:0], x[:1]]
    for variant in variants:
        [y] = double.arrays([variant], {})
        assert y.dtype == np.float32 and y.flags.writeable and y.flags.c_contiguous
        np.testing.assert_array_equal(y, variant * 2)


def test_a_warm_call_copies_allocates_and_faults_nothing():
    def chain(x):
        centred = x - build.reduce(x, [0], "max")
        return [build.scan(build.scan(centred, 0, "max").reshape([2000, 1000]), 0, "min")]

    run = bound(graph_of(chain, ((2_000_000,), "float32")))
    x = placed(np.arange(2_000_000, dtype=np.float32), 20)
    x.flags.writeable = False
    run.arrays([x], {})
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    tracemalloc.start()
    for _ in range(5):
        assert run.arrays([x], {})[0].ctypes.data % 64 == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 100


def test_a_result_lasts_as_long_as_any_view_of_it():
    double = bound(doubling())
    gc.collect()
    idle = fm.stats().live_bytes
    views = [double.arrays([np.full(10, n, np.float32)], {})[0][2:][::2] for n in range(5)]
    assert fm.stats().live_bytes == idle + 5 * 40
    x = views[1].copy()
    for _ in range(3):
        [x] = double.arrays([x], {})
    del double
    gc.collect()
    assert [view[0] for view in views] == [0, 2, 4, 6, 8] and x[0] == 16
    del views, x
    assert fm.stats().live_bytes == idle


def test_graphs_that_compute_nothing(device):
    x = np.float32([1, 2, 3])
    assert bound(graph_of(lambda x: [], ((3,), "float32")), device).arrays([x], {}) == []
    copying = graph_of(lambda x: [x, x, build.full((0, 2), 1, x.dtype)], ((3,), "float32"))
    first, second, empty = bound(copying, device).arrays([x], {})
    first += 1
    assert (x.tolist(), second.tolist(), empty.shape) == ([1, 2, 3], [1, 2, 3], (0, 2))


def test_the_pool_is_bounded(monkeypatch):
    memory = pool.Pool(cpu._allocate, cpu._allocation_maker)
    memory.limit = 1 << 20
    allocations = [memory.allocate(size * 10_000) for size in range(1, 60)]
    del allocations
    assert 0 < memory.idle_bytes <= 1 << 20
    sizes = [1000, 1000, 1000, 300_000, 300_000, 70_000]
    for step in range(5):  # A loop soon has all its blocks cached, in place of the old ones.
        if step == 3:
            monkeypatch.setattr(memory, "grow", None)
        assert len([memory.allocate(size) for size in sizes]) == 6 and memory.idle_bytes <= 1 << 20
    monkeypatch.undo()
    monkeypatch.setattr(pool, "_MAX_IDLE_BYTES_WHILE_GROWING", 0)
    for size in (1 << 55, 1 << 70):
        with pytest.raises(fm.DeviceError, match="out of memory"):
            memory.allocate(size)


def test_threads_share_one_cold_compile():
    before = fm.stats().compiles

    def work(number):
        run = bound(graph_of(lambda x: [x * 23], (("n",), "int32")))
        small, large = np.full(10, number, np.int32), np.full(1 << 20, number, np.int32)
        inputs = [small] * 300 + [large] * 5
        return all((run.arrays([x], {})[0] == 23 * number).all() for x in inputs)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))
    assert fm.stats().compiles == before + 1


def test_scalars_of_every_dtype_keep_their_bits():
    graph = graph_of(lambda: [record("scalar", name=d.name, dtype=d) for d in dtypes.ALL])
    run = bound(graph)
    for pick in (dtypes.lowest, dtypes.highest, lambda d: -0.1 if d in dtypes.FLOATS else 1):
        given = {dtype.name: pick(dtype) for dtype in dtypes.ALL}
        for result, (name, number) in zip(run.arrays([], given), given.items(), strict=True):
            assert result.tobytes() == np.array(number, name).tobytes()
    assert run.arrays([], given | {"float32": 1e300})[-2] == np.inf
    with pytest.raises(OverflowError):
        run.arrays([], given | {"int8": 200})
    with pytest.raises(fm.FusionError, match="'bool' was not given"):
        run.arrays([], {})


def test_sizes_are_solved_and_checked():
    with guards.assuming():
        graph = graph_of(
            lambda x, y: [x + y, build.reduce(x, [1], "max")],
            (("n", "k"), "int32"),
            (("m", "k"), "int32"),
        )
    assert len(merge_symbols(graph).symbols) == 2
    run = bound(graph)
    for shape in ((4, 4), (4, 7), (1, 1), (0, 3)):
        x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        total, largest = run.arrays([x, x.T.copy().T], {})
        np.testing.assert_array_equal(total, x + x)
        np.testing.assert_array_equal(largest, x.max(1, keepdims=True))

    def call(*shapes, dtype=np.int32):
        run.arrays([np.zeros(shape, dtype) for shape in shapes], {})

    for shapes, message in [
        (((2, 3), (4, 3)), "must hold, where m = 4, n = 2"),
        (((2, 3), (2, 5)), r"'x1' has shape \(2, 5\), but \(m, k\) is expected, where k = 3"),
        (((2, 0), (2, 0)), "1 <= k must hold"),
        (((2,), (2, 3)), "'x0' has shape"),
        (((4, 4),), "expected 2 inputs"),
        (((4, 4),) * 3, "expected 2 inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*shapes)
    with pytest.raises(TypeError, match="'x0' has dtype float32, but int32"):
        call((4, 4), (4, 4), dtype=np.float32)


def _lookups(line):
    def function(table, first, second):
        results = []
        for offset, indices in enumerate((first, second)):
            with AtLocation(Location("take", "model.py", line + offset)):
                results.append(build.take(table, indices, 0))
        return [*results, table + table]

    return graph_of(function, ((3, 2), "float32"), (("n",), "int32"), ((2,), "uint8"))


def test_index_errors_name_the_current_graph_and_spoil_only_dependants(device):
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    good, small = np.array([2, 0, 1], np.int32), np.array([0, 2], np.uint8)
    for line in (10, 20):
        run = bound(_lookups(line), device)
        np.testing.assert_array_equal(run.arrays([table, good, small], {})[0], table[good])
        assert run.arrays([table, good[:0], small], {})[0].shape == (0, 2)
        for bad in (good + 1, good - 1):
            with pytest.raises(IndexError, match=f"size 3\n  in take at model.py:{line}"):
                run.arrays([table, bad, small], {})

    fine, spoilt, unrelated = run([table, good, small + 200], {})
    np.testing.assert_array_equal(fine.numpy(), table[good])
    np.testing.assert_array_equal(unrelated.numpy(), table * 2)
    later = run([run([table, good + 1, small], {})[0], good, small], {})
    for buffer, line in ((spoilt, 21), (later[2], 20), (spoilt, 21)):
        with pytest.raises(IndexError, match=f"model.py:{line}"):
            buffer.numpy()


@pytest.mark.thorough
def test_more_index_checks_than_one_status_word_holds():
    def function(table, indices):
        total = table
        for n in range(33):
            with AtLocation(Location("take", "model.py", n + 1)):
                total = total + build.take(table, build.narrow(indices, 0, n, 1), 0)
        return [total]

    run = bound(graph_of(function, ((2,), "int32"), ((33,), "int32")))
    table = np.array([1, 2], np.int32)
    assert run.arrays([table, np.ones(33, np.int32)], {})[0].tolist() == [67, 68]
    for n in (0, 30, 31, 32):
        with pytest.raises(IndexError, match=rf"model.py:{n + 1}$"):
            run.arrays([table, np.int32(np.arange(33) >= n) * 5], {})


def test_buffers_stay_on_their_device():
    require("vulkan")
    on_gpu = Buffer.copy_of(np.ones(3, np.float32), get_device("vulkan"))
    with pytest.raises(fm.DeviceError, match="on vulkan cannot be used on cpu"):
        bound(doubling())([on_gpu], {})
    double = bound(doubling(), "vulkan")
    for _ in range(100):  # More than may be in flight.
        [on_gpu] = double([on_gpu], {})
    assert on_gpu.numpy().tolist() == [2.0**100] * 3


@pytest.mark.parametrize("name", ["gpu", "cpu:1", "vulkan:99", "cuda:99", "cuda:-1", "", 0])
def test_absent_devices(name):
    with pytest.raises(fm.DeviceError):
        get_device(name)


def test_target_names():
    assert targets.host_cpu() in targets.resolve("cpu")
    assert targets.resolve("cpu-aarch64") == (targets.NEON,)
    with pytest.raises(ValueError, match="no target 'tpu'; use one of cpu, "):
        targets.resolve("tpu")


@pytest.mark.parametrize(
    ("script", "message"),
    [("kill -SEGV $$", "crashed"), ("echo 'x:1: error: no luck' >&2; exit 1", "failed: no luck")],
)
def test_a_compiler_fault_leaves_a_reproducer(script, message, tmp_path, monkeypatch, capfd):
    tool = tmp_path / "iree-compile"
    tool.write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setattr("fusion_mlir.codegen.iree.find_tool", lambda _: str(tool))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    options = targets.Options(targets.host_cpu())
    with pytest.raises(fm.CompileError, match=message) as caught:
        compile_module(lowered(doubling(), options).module, options.target)
    [reproducer] = tmp_path.glob("*.mlir")
    assert str(reproducer) in str(caught.value) and len(str(caught.value).splitlines()) == 2
    assert "@main" in reproducer.read_text()
    assert capfd.readouterr() == ("", "")


def test_results_are_written_in_place_and_nothing_is_allocated():
    def function(x):
        doubled = x + x
        return [doubled, x * x, build.scan(build.scan(doubled, 0, "sum"), 1, "sum")]

    options = targets.Options(targets.host_cpu())
    module = lowered(graph_of(function, (("n", 40), "float32")), options).module
    text = compile_module(module, options.target, "stream").decode()
    assert "stream.cmd.dispatch" in text
    assert "stream.cmd.copy" not in text and "stream.resource.alloc" not in text
