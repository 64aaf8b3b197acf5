"""Calls, files and commands with sizes that depend on the data."""

import json

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from fusion_mlir.runtime.stats import counters
from tests.jit.helpers import Both, assert_same
from tests.tiers import thorough

X, K = np.arange(6.0) - 2, np.array([1, 4])


def selected(x, k):
    return x[x > 0], np.arange(k[1])


@pytest.fixture(scope="module")
def graph():
    return fm.record(selected, fm.TensorSpec(("n",), "f8"), K)


@pytest.fixture(scope="module")
def model(graph):
    return fm.compile(graph, "cpu-host")


def test_files_and_text_say_which_outputs_are_trimmed(graph, tmp_path):
    graph.save(tmp_path / "graph.json")
    assert fm.load_graph(tmp_path / "graph.json") == graph
    for stage in ("dialect", "fused"):
        (path := tmp_path / "graph.mlir").write_text(fm.dump(graph, stage))
        assert fm.load_graph(path).outputs == graph.outputs
    part = fm.load_graph(tmp_path / "graph.json", names={"out1": "steps"}, outputs=["steps"])
    assert {name: str(x) for name, x in part.outputs.items()} == {"steps": "int64[length1]"}


@pytest.mark.parametrize(
    "lengths",
    [3, [["out0", 0]], [["out0", 1, "length0"]], [["out0", 0, "out1"]], [["none", 0, "length0"]]],
)
def test_lengths_that_make_no_sense_are_refused(graph, lengths, tmp_path):
    graph.save(path := tmp_path / "graph.json")
    document = json.loads(path.read_text())
    lengths = [*lengths, document["lengths"][1]] if isinstance(lengths, list) else lengths
    with pytest.raises(fm.FormatError, match=r"length|trim"):
        fm.load_graph(document | {"lengths": lengths})


def test_a_capacity_is_found_in_one_more_try_and_then_kept(model):
    def launches(count):
        before = counters.launches
        assert_same(model(X, np.array([0, count])), selected(X, [0, count]))
        return counters.launches - before

    once = launches(1)
    assert [launches(5000), launches(5000), launches(7)] == [2 * once, once, once]
    with pytest.raises(MemoryError):
        model(X, np.array([0, 2**62]))
    assert launches(7) == once


def test_a_short_result_does_not_keep_its_padding(model):
    x = np.zeros(1 << 16)
    x[7] = 1
    before = fm.stats().live_bytes
    kept = [model(x, K)[0] for _ in range(4)]
    assert fm.stats().live_bytes - before < x.nbytes
    assert_same(kept, [np.ones(1)] * 4)


@thorough
def test_the_commands(graph, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph.save("graph.json")
    np.save("x.npy", X)
    np.save("k.npy", K)
    given = ["--input", "x=x.npy", "--input", "k=k.npy"]
    for command, shown in (
        (["compile", "graph.json", "--target", "cpu-host", "-o", "model.fusion"], ""),
        (["info", "model.fusion"], "out0: float64[length0]"),
        (["run", "model.fusion", *given], "out0: float64[3]\n[1. 2. 3.]\nout1: int64[4]"),
        (["verify", "model.fusion", *given], "ok"),
        (["explain", "graph.json"], "scan"),
        (["bench", "model.fusion", *given], "per call"),
    ):
        assert not main(command)
        assert shown in capsys.readouterr().out


@thorough
def test_a_slice_of_an_argument_is_a_view_of_it():
    x = X.copy()
    part, count = Both(lambda x, k: (x[k[0] : k[1]][::-1], len(x[k[0] :])))(x, K)
    assert np.shares_memory(part, x) and type(count) is int


@thorough
def test_a_mismatch_leaves_the_arguments_as_they_were():
    @fm.jit
    def assign(x, values):
        x[x > 0] = values

    x = X.copy()
    with pytest.raises(ValueError, match=r"(?s)does not match.*test_calls\.py"):
        assign(x, X[:2].copy())
    assert_same(x, X)


@thorough
def test_a_product_of_sizes_takes_only_the_memory_that_it_needs():
    def gaps(x):
        return x[x > 0][:, None] - x[x > 0]

    x = -np.ones(1 << 20)  # Its square would take 8 TB.
    x[::50_000] = np.arange(21)
    Both(gaps)(x)


@thorough
@pytest.mark.parametrize("device", fm.devices())
def test_a_second_try_draws_and_writes_as_the_first_did(device):
    def noisy(x, k):
        x += 1
        return np.repeat(fm.random.uniform(size=2), k)

    model, x = fm.compile(fm.record(noisy, X, K), device), fm.asarray(X, device=device)
    results = []
    for _ in range(2):
        fm.random.seed(1)
        results.append(model(x, K * 100).numpy())
    assert_same(*results)
    assert_same(x.numpy(), X + 2)
