"""The plan cache in memory and on disk."""

import collections
import os

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import settings, targets
from fusion_mlir.compiler import cache, driver, plans
from fusion_mlir.ir import build
from fusion_mlir.ir.values import constant
from tests.runtime.helpers import bound, doubling, finish, graph_of, start_python

OPTIONS = targets.Options(targets.host_cpu())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, in front of a compiler that answers at once."""
    program = cache.program_for(doubling(), OPTIONS)
    monkeypatch.setattr(driver, "build_program", lambda graph, options: program)
    monkeypatch.setenv("FUSION_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(graph=None, options=OPTIONS):
    """Whether the program was compiled, and whether it came from the disk."""
    before = fm.stats()
    cache.program_for(graph or doubling(), options, "a test")
    return fm.stats().compiles - before.compiles, fm.stats().disk_hits - before.disk_hits


def test_a_damaged_entry_is_a_miss_and_is_repaired(folder):
    assert (fetch(), fetch()) == ((1, 0), (0, 1))
    [path] = folder.iterdir()
    good = path.read_bytes()
    flips = [good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in (0, 40, len(good) - 99)]
    for damaged in (b"", good[: len(good) // 2], good + b"\0", *flips):
        path.write_bytes(damaged)
        assert (fetch(), fetch()) == ((1, 0), (0, 1))


def test_the_whole_key_is_compared(folder):
    other = graph_of(lambda x: [x * x], (("n",), "float32"))
    fetch()
    [first] = folder.iterdir()
    fetch(other)
    [second] = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert fetch(other) == (1, 0)


def test_what_the_key_holds(folder, monkeypatch):
    def adding(number):
        return graph_of(lambda x: [x + constant(number, x.dtype)], ((2,), "float32"))

    for number in (0.0, -0.0, np.nan, -np.nan):
        assert (fetch(adding(number)), fetch(adding(number))) == ((1, 0), (0, 1))
    for options in (OPTIONS, targets.Options(targets.CUDA), targets.Options(OPTIONS.target, False)):
        assert fetch(options=options) == (1, 0)
    monkeypatch.setattr(cache, "_compiler_identity", lambda: "another release")
    assert fetch() == (1, 0)


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    folder.write_text("a file in the way")
    assert (fetch(), fetch()) == ((1, 0), (1, 0))
    folder.unlink()

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert fetch() == (1, 0)
    assert list(folder.iterdir()) == []


def test_trimming_drops_what_was_used_longest_ago(folder):
    graphs = [graph_of(lambda x: [x + x], ((n,), "float32")) for n in (2, 3, 4)]
    for graph in graphs:
        fetch(graph)
    for path, _ in cache.entries():
        os.utime(path, (1, 1))
    (folder / "notes.txt").write_text("not ours")
    fetch(graphs[0])
    cache.trim(cache.entries()[-1][1].st_size)
    assert [fetch(graph) for graph in graphs] == [(0, 1), (1, 0), (1, 0)]
    cache.trim()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_the_log_gives_the_reason(folder, monkeypatch, capsys):
    monkeypatch.setenv("FUSION_MLIR_LOG", "compiles")
    fetch(), fetch()
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("fusion-mlir: compiled 1 operations") and line.endswith(": a test")


def test_memory_holds_structure_not_weights_and_is_bounded(monkeypatch):
    def scaling(weight):
        return graph_of(lambda x: [x * build.weight(np.float32(weight))], ((3,), "float32"))

    ones = np.ones(3, np.float32)
    first = bound(scaling([1, 2, 3]))
    before = fm.stats()
    assert bound(scaling([4, 5, 6])).arrays([ones], {})[0].tolist() == [4, 5, 6]
    assert (fm.stats().compiles, fm.stats().disk_hits) == (before.compiles, before.disk_hits)
    monkeypatch.setattr(plans, "_recent", collections.OrderedDict())
    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    bound(doubling())
    hits = fm.stats().disk_hits
    for graph in (scaling([1, 1, 1]), doubling(), doubling()):
        bound(graph)
    assert fm.stats().disk_hits == hits + 2
    assert first.arrays([ones], {})[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", ["0", "-2", "many"])
def test_a_bad_thread_count(text, monkeypatch):
    monkeypatch.setenv("FUSION_MLIR_THREADS", text)
    with pytest.raises(fm.FusionError, match="FUSION_MLIR_THREADS"):
        settings.threads()


@pytest.mark.thorough
def test_processes_share_an_empty_cache_and_one_dies_in_mid_write(tmp_path):
    source = """
        import os
        from tests.runtime.helpers import bound, doubling
        if sys.argv[1] == "0":
            os.replace = lambda partial, _: (os.truncate(partial, 100), os._exit(0))
        print(bound(doubling()).arrays([np.float32([1, 2])], {})[0])
    """
    processes = [start_python(source, n, FUSION_MLIR_CACHE_DIR=str(tmp_path)) for n in range(6)]
    assert [finish(process) for process in processes][1:] == ["[2. 4.]\n"] * 5
    assert len(list(tmp_path.glob("*.plan"))) == 1
