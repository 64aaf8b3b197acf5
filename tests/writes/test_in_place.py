"""Writes touch only what they must, are atomic where they can be, and never reach another value."""

import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import iree.runtime
import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from fusion_mlir.compiler.standalone import build_vmfb
from fusion_mlir.runtime.cpu import Cpu
from fusion_mlir.tensor.donation import buffer_of
from tests.writes.programs import LAYOUTS, fenced, in_layout

WIDTH = mmap.PAGESIZE // 4  # A row is a page.
ROW = np.arange(WIDTH, dtype=np.float32)
NO_ACCESS = 0


def append(cache, position, row):
    before = cache[position].sum()
    cache[position] = row * 2
    return before + cache[position].sum(), cache


@pytest.fixture(scope="module")
def graph():
    cache = fm.TensorSpec(("capacity", WIDTH), "float32")
    return fm.record(append, cache, fm.TensorSpec((), "int64"), ROW)


@pytest.fixture(scope="module")
def model(graph, tmp_path_factory):
    fm.compile(graph, "cpu-host").save(path := tmp_path_factory.mktemp("writes") / "append.fusion")
    return fm.load(path)


@pytest.fixture(scope="module")
def jitted():
    return fm.jit(lambda cache, position, row: append(cache, position, row)[0])


def memory_of(tensor):
    return buffer_of(tensor).memory.block


def test_no_other_row_is_read_or_written(model, jitted):
    for call in (model, jitted):
        for take in (lambda x: x, lambda x: x[::-1][::-1][:, ::-1], lambda x: x[::2]):
            memory, protect = fenced((128, WIDTH), np.float32)
            cache = take(memory)
            row = 40 * len(memory) // len(cache)
            protect(memory[:row], NO_ACCESS)
            protect(memory[row + 1 :], NO_ACCESS)
            call(cache, 40, ROW)
            assert np.array_equal(cache[40], ROW * 2)
            protect(memory, mmap.PROT_READ)


def test_a_mask_and_a_stencil_leave_the_other_elements_alone():
    @fm.jit
    def update(x, mask):
        for _ in range(3):
            x[2:-2] = (x[1:-3] + x[3:-1]) / 2 + 1
        x[mask] = -1

    for take in (lambda x: x, lambda x: x[:, ::-1]):
        memory, protect = fenced((16, WIDTH), np.float32)
        protect(memory[:1], mmap.PROT_READ)
        protect(memory[-2:], mmap.PROT_READ)
        expected, mask = memory.copy(), np.zeros(memory.shape, bool)
        mask[1:5, ::3] = True
        update(take(memory), mask)
        update.__wrapped__(take(expected), mask)
        assert np.array_equal(memory, expected)


def test_a_memory_map_is_written_through(model, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "cache.npy", "w+", np.float32, (16, WIDTH))
    total, same = model(mapped, -1, ROW)
    assert same is mapped and total == 2 * ROW.sum()
    assert np.array_equal(np.load(tmp_path / "cache.npy").sum(1), [0] * 15 + [total])


@pytest.mark.parametrize("layout", ["c", "fortran", "tensor", "eager"])
def test_threads_keep_each_others_rows(layout, model):
    zeros = np.zeros((96, WIDTH), np.float32)
    cache = in_layout(zeros, layout) if layout in LAYOUTS else fm.asarray(zeros)

    def work(position):
        if layout == "eager":
            cache[position] = ROW * 2
            fm.sync(cache)
        else:
            model(cache, position, ROW)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(96)))
    assert np.array_equal(cache, zeros + ROW * 2)


def test_a_tensor_keeps_its_memory_unless_something_else_can_see_it(model, jitted):
    def eager(cache, position, row):
        cache[position] = row * 2
        fm.sync(cache)

    holders = {
        "copy": lambda t: t.copy(),
        "pending": lambda t: t + 0,
        "array": lambda t: np.asarray(t, copy=False)[:],
        "dlpack": np.from_dlpack,
        "graph": lambda t: fm.record(lambda x: x + t, ROW).constants.copy().popitem()[1],
    }
    for call in (model, jitted, eager):
        cache = fm.asarray(np.zeros((96, WIDTH), np.float32))
        for position in range(2, 6):
            call(cache, position, ROW)
        block = memory_of(cache)
        call(cache, 6, ROW)
        assert memory_of(cache) is block
        for position, (name, hold) in enumerate(holders.items(), 7):
            held, before = hold(cache), cache.numpy()
            call(cache, position, ROW)
            assert np.array_equal(held, before), name
            assert np.array_equal(cache[position], ROW * 2), name


def test_a_view_of_a_tensor_is_written_in_place(model):
    cache = fm.asarray(np.zeros((2, 96, WIDTH), np.float32))
    block = memory_of(cache)
    model(cache[1], 3, ROW)
    assert memory_of(cache) is block
    assert np.array_equal(np.argwhere(cache.numpy().any(-1)), [[1, 3]])


def test_borrowed_memory_is_never_written(jitted):
    array = np.zeros((96, WIDTH), np.float32)
    jitted(cache := fm.from_dlpack(array), 3, ROW)
    assert not array.any() and np.array_equal(cache[3], ROW * 2)


@pytest.mark.parametrize("link", ["exported", "borrowed", "captured"])
def test_a_tensor_that_lies_in_the_written_array_is_read_first(link):
    def shift(array, source):
        array[1:] = source[:-1] + 1

    array = np.from_dlpack(tensor := fm.asarray(ROW * 2))
    if link != "exported":
        tensor = fm.from_dlpack(array)
    if link == "captured":
        fm.jit(lambda array: shift(array, tensor))(array)
    else:
        fm.jit(shift)(array, tensor)
    assert np.array_equal(array[1:], ROW[:-1] * 2 + 1)


@pytest.mark.parametrize("has_run", [False, True])
def test_an_interrupted_write_to_a_tensor_happens_once(monkeypatch, has_run):
    launch = Cpu.launch

    def interrupted(*arguments):
        if has_run:
            launch(*arguments)
        raise KeyboardInterrupt

    cache = fm.asarray(np.zeros((96, WIDTH), np.float32))
    cache[3] += ROW
    total = cache[3].sum()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cpu, "launch", interrupted)
        fm.sync()
    assert np.array_equal(cache[3], ROW) and total == ROW.sum()


def test_a_bad_index_anywhere_prevents_every_write():
    def update(x, y, i):
        x[0] = 1
        y *= 2
        return x[i].sum()

    compiled = fm.jit(update)
    for make in (np.array, np.asfortranarray, fm.asarray):
        x, y = make(np.ones((8, 3)) * 5), np.ones(4)
        with pytest.raises(IndexError, match="out of range"):
            compiled(x, y, np.array([1, 8]))
        assert (np.asarray(x) == 5).all() and (y == 1).all()


def test_a_bad_index_that_was_written_stops_the_writes_after_it():
    @fm.jit
    def update(x, y):
        x[0] += 5
        y[x[:1]] = 1
        x[1] = 3

    x, y = np.zeros(8, np.int64), np.zeros(5)
    with pytest.raises(IndexError):
        update(x, y)
    assert x[1] == 0 and not y.any()


def test_a_handler_sees_each_write_once():
    def update(x, y):
        x[0] += 5
        try:
            y[x[:1]] = 1
        except IndexError:
            x[1] += 3

    compiled, x, y = fm.jit(update), np.zeros(8, np.int64), np.zeros(8)
    for _ in range(2):
        compiled(x, y)
    assert x[:2].tolist() == [10, 3] and np.flatnonzero(y).tolist() == [5]


def test_swapped_arguments_and_a_step_of_an_optimiser():
    def step(a, b, weights, momentum, gradient):
        a[...], b[...] = b.copy(), a.copy()
        momentum *= 0.5
        momentum += gradient
        weights -= momentum

    model = fm.compile(fm.record(step, *[fm.TensorSpec(("n",), "float64")] * 5), "cpu-host")
    found = list(np.random.default_rng(0).random((5, 37)))
    expected = [x.copy() for x in found]
    assert model(*found) is step(*expected) is None
    assert np.array_equal(found, expected)


def test_arguments_that_cannot_be_written_are_refused_untouched(model):
    cache = np.zeros((16, WIDTH), np.float32)
    frozen = np.broadcast_to(cache, cache.shape)
    repeated = np.lib.stride_tricks.as_strided(cache, strides=(0, 4))
    tensor = fm.asarray(cache)
    for given, row, message in (
        (frozen, ROW, "'cache' is read-only"),
        (np.broadcast_to(tensor[0], cache.shape), ROW, "'cache' is read-only"),
        (cache, cache[3], "shares memory with 'row'"),
        (cache[:8], cache[3], "shares memory with 'row'"),
        (cache, np.frombuffer(cache.data, np.float32, WIDTH), "shares memory with 'row'"),
        (np.asarray(cache.data), cache[3], "shares memory with 'row'"),
        (tensor, tensor[3], "shares memory with 'row'"),
        (repeated, ROW, "its elements share memory"),
        (cache.tolist(), ROW, "must be an ndarray or a Tensor"),
        (cache.astype(np.float64), ROW, "has dtype float64"),
        (cache[:, 1:], ROW, "has shape"),
    ):
        with pytest.raises(fm.FusionError, match=message):
            model(given, 2, row)
    assert not cache.any() and not tensor.any()
    model(cache[:8], 2, cache[9])
    model(tensor[:8], 2, tensor[9] + ROW)
    model(tensor[8:], 2, tensor[2])
    assert np.array_equal(tensor[10], ROW * 4)


def test_files_and_text_carry_the_writes(graph, model, tmp_path, capsys):
    graph.save(tmp_path / "graph.json")
    (tmp_path / "dialect.mlir").write_text(fm.dump(graph, "dialect"))
    assert (
        fm.load_graph(tmp_path / "graph.json") == fm.load_graph(tmp_path / "dialect.mlir") == graph
    )
    assert pickle.loads(pickle.dumps(model)).writes == ("cache",)
    assert dict(fm.load_graph(tmp_path / "graph.json", names={"cache": "kv"}).writes).keys() == {
        "kv"
    }
    with pytest.raises(ValueError, match="writes to 'cache'"):
        fm.load_graph(tmp_path / "graph.json", constants={"cache": np.zeros((2, WIDTH), "f")})
    model.save(path := tmp_path / "append.fusion")
    assert main(["info", str(path)]) == 0
    assert "cache, in place" in capsys.readouterr().out
    np.save(tmp_path / "row.npy", ROW)
    inputs = ["--input", "position=1", "--input", f"row={tmp_path / 'row.npy'}", "--random"]
    assert main(["run", str(path), *inputs, "-o", str(tmp_path / "out.npz")]) == 0
    assert np.array_equal(np.load(tmp_path / "out.npz")["cache"][1], ROW * 2)


@pytest.mark.parametrize("stage", ["dialect", "fused"])
def test_text_tells_a_returned_input_from_its_copy(stage, tmp_path):
    def function(a, b):
        a[:] = b * 2
        b[:] = a
        return b, a.copy(), a

    (path := tmp_path / "text.mlir").write_text(fm.dump(function, ROW, ROW + 1, stage=stage))
    a, b = ROW * 0, ROW.copy()
    second, copy, first = fm.compile(fm.load_graph(path), "cpu-host")(a, b)
    assert first is a and second is b
    assert not np.shares_memory(copy, a) and not np.shares_memory(copy, b)
    assert all(np.array_equal(each, ROW * 2) for each in (a, b, copy))


def test_inspection_shows_no_copy_of_a_returned_input(graph):
    total = fm.record(lambda *args: append(*args)[0], *graph.inputs.values())
    assert len(fm.explain(graph).kernels) == len(fm.explain(total).kernels)
    for stage in ("fused", "kernels"):
        assert fm.dump(graph, stage).count("@") == fm.dump(total, stage).count("@")


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_vmfb_updates_the_callers_buffer(graph, portable):
    config = iree.runtime.Config("local-sync")
    code = iree.runtime.VmModule.copy_buffer(
        config.vm_instance, build_vmfb(graph, portable=portable)
    )
    run = iree.runtime.load_vm_module(code, config).main
    cache = iree.runtime.asdevicearray(config.device, np.ones((3, WIDTH), np.float32))
    total, _, written = run(cache, np.array(1), ROW)
    expected = np.stack([ROW * 0 + 1, ROW * 2, ROW * 0 + 1])
    assert total.to_host() == WIDTH + 2 * ROW.sum()
    assert np.array_equal(cache.to_host(), expected) and np.array_equal(written.to_host(), expected)
