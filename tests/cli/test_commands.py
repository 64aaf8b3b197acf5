"""The command line, as a user meets it."""

import contextlib
import io
import json
import os
import pty
import select
import shlex
import subprocess
import sys
import types

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.artifacts import progress
from fusion_mlir.cli import benchmarking, verifying
from fusion_mlir.cli.main import main

MODEL = """\
import numpy as np
import fusion_mlir as fm
print("importing")
TABLE = np.arange(80, dtype=np.float32).reshape(10, 8)

def look_up(rows, gain):
    picked = np.take(TABLE, rows, axis=0) * gain
    return {"file": picked, "total": picked.sum(axis=1)}

def noisy(x):
    return x + fm.random.uniform(size=4, dtype="float32")

def broken(x):
    return {}["missing"]

def twice(x):
    return x + x

def remember(cache, rows, values):
    cache[rows] = values
    cache[5] = values[0] + 1
"""
LOOK_UP = "model.py:look_up --spec rows=n:int32 --spec gain=:float32"
EXPECTED = np.arange(80).reshape(10, 8)[[3, 0, 9]] * 0.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "model.py").write_text(MODEL)
    np.save(folder / "rows.npy", np.array([3, 0, 9], "int32"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(f"compile {LOOK_UP} --target cpu-host -o model.fusion".split()) == 0
    fm.load_graph(folder / "model.fusion").save(folder / "model.json")
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *, stdin="", fails=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        return printed.err if fails else printed.out

    return run


@pytest.mark.parametrize("source", ["model.fusion", "model.json", LOOK_UP])
def test_run(command, source):
    printed = command(f"run {source} --input rows=rows.npy --input gain=0.5 -o out.npz")
    assert printed == "file: float32[3, 8]\ntotal: float32[3]\n"
    np.testing.assert_array_equal(np.load("out.npz")["file"], EXPECTED)


def test_run_prints_and_takes_the_options_of_load_graph(command):
    flags = "--name rows=ids --constant gain=0.5 --outputs total --shape ids=3"
    assert str(EXPECTED.sum(axis=1)) in command(f"run model.json {flags} --input rows.npy")


def test_inputs_and_outputs_in_each_format(command):
    line, x = "run model.py:twice --spec x=2:bfloat16", np.array([1.5, -2], "bfloat16")
    np.savez("lr=0.1.npz", x=x, spare=np.array([{}]))
    np.save("x=1.npy", x)
    command(f"{line} --input lr=0.1.npz -o y.safetensors")
    for entry in ("x=1.npy", "x=x=1.npy", "x=lr=0.1.npz"):
        command(f"{line} --input {entry} -o y.NPY")
        assert np.load("y.NPY").tolist() == [3, -4]
    command(f"{line} --input x=y.safetensors -o z.npz")
    assert np.load("z.npz")["out0"].tolist() == [6, -8]


def test_a_seed_repeats_random_draws(command):
    line = "run model.py:noisy --spec x=4:float32 --input x=[0,0,0,0] --seed "
    assert command(line + "1") == command(line + "1") != command(line + "2")


def test_dump_and_opt_make_a_pipeline_that_still_runs(command):
    text = command(f"dump {LOOK_UP} --stage dialect")
    assert text.startswith("module")
    passes = " ".join(f"--pass {line.split()[0]}" for line in command("opt --list").splitlines())
    command(f"opt - {passes} -o fused.mlir", stdin=text)
    assert "schedule" in command("dump fused.mlir")
    command("run fused.mlir --constants model.json --input rows=rows.npy --input gain=.5 -o o.npz")
    np.testing.assert_array_equal(np.load("o.npz")["file"], EXPECTED)


def test_explain(command):
    report = json.loads(command("explain model.json --json --picture kernels.dot"))
    assert any("gather" in kernel["operations"] for kernel in report["kernels"])
    assert "model.py:7" in command("explain model.json")
    assert "boundary" not in command("explain model.py:noisy --spec x=4:float32 --no-fuse")
    assert "boundary" in command("explain model.py:noisy --spec x=4:float32 --no-fuse --all")
    with open("kernels.dot") as picture:
        assert picture.read().count("fillcolor") == len(report["kernels"])


def test_verify_passes_and_can_fail(command, monkeypatch):
    assert command("verify model.fusion --size n=50").count(" ok") == 4
    honest = verifying.compiled

    def with_other_weights(graph, *args, **kwargs):
        doubled = {name: 2 * array for name, array in graph.constants.items()}
        return honest(fm.load_graph("model.json", constants=doubled), *args, **kwargs)

    monkeypatch.setattr(verifying, "compiled", with_other_weights)
    assert "4 of 4 comparisons failed" in command("verify model.fusion", fails=True)


def test_what_counts_as_a_difference():
    def gap(a, b, dtype="float32"):
        return verifying.difference(np.array(a, dtype), np.array(b, dtype))

    assert gap([np.nan, np.inf, 0], [np.nan, np.inf, 0]) == gap([], []) == 0
    assert gap([np.nan], [1]) == gap([np.inf], [-np.inf]) == np.inf
    assert gap([4, 1], [4, 2]) == 0.25
    assert gap([2**60, 1], [2**60 + 1, 1], "int64") == 0.5


def test_bench(command):
    report = json.loads(command("bench model.fusion --size n=100 --json"))
    assert len(report["kernels"]) == len(fm.explain(fm.load_graph("model.json")).kernels)
    assert all(0 < timed["seconds"] < 0.1 for timed in [report, *report["kernels"]])
    assert max(kernel["bytes"] for kernel in report["kernels"]) >= 100 * 8 * 4
    shares = [kernel["share"] for kernel in report["kernels"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    table = command("bench model.fusion --size n=100")
    assert all(text in table for text in ("GFLOP/s", "float32[n, 8]", "model.py:7"))


def test_bench_runs_an_update_in_place_with_its_checks_passed(command, monkeypatch):
    uploaded, changed_rows = [], []
    copy_of = benchmarking.Buffer.copy_of

    def upload(array, device):
        uploaded.append((array, buffer := copy_of(array, device)))
        return buffer

    def run_once(call, _):
        call()
        for before, buffer in uploaded:
            if before.shape == (5000, 64):
                changed_rows.append((buffer.read_unchecked() != before).any(axis=1).sum())
        uploaded.clear()
        return 1.0

    monkeypatch.setattr(benchmarking, "Buffer", types.SimpleNamespace(copy_of=upload))
    monkeypatch.setattr(benchmarking, "median_seconds", run_once)
    specs = "--spec cache=5000,64:float32 --spec rows=3:int32 --spec values=3,64:float32"
    kernels = json.loads(command(f"bench model.py:remember {specs} --json"))["kernels"]
    assert [kernel["bytes"] < 2000 for kernel in kernels if kernel["in_place"]] == [True, True]
    assert changed_rows == [3, 1]


def test_vmfb(command):
    command("compile model.py:look_up --spec rows=3:int32 --spec gain=:float32 -o m.vmfb")
    tool = os.path.join(os.path.dirname(sys.executable), "iree-run-module")
    flags = ["--module=m.vmfb", "--device=local-sync", "--input=3xi32=3 0 9", "--input=f32=0.5"]
    assert "110 14 302" in subprocess.check_output([tool, *flags, "--function=main"], text=True)


def test_listings(command, monkeypatch, tmp_path):
    assert "rows: int32[n]" in command("info model.fusion")
    assert command("devices").startswith("cpu")
    monkeypatch.setenv("FUSION_MLIR_CACHE_DIR", str(tmp_path))
    (tmp_path / "old.plan").write_bytes(b"12345")
    (tmp_path / "notes.txt").write_text("not ours")
    assert "1 plan, 5 bytes" in command("cache")
    assert "0 plans" in command("cache --clear")
    assert os.listdir(tmp_path) == ["notes.txt"]


COMMANDS = "dump explain opt compile run verify bench info cache devices"


@pytest.mark.parametrize("name", COMMANDS.split())
def test_help_has_an_example(command, name):
    assert f"example:\n  fusion-mlir {name}" in command(f"{name} --help")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "usage"),
        ("dump absent.json", "no such file"),
        ("dump .", "cannot read"),
        ("dump rows.npy", "an array, not a graph"),
        ("dump model.py", "name a function"),
        ("dump model.py:absent", "no function absent"),
        ("dump model.py:look_up --spec rows=3:int32", "'gain'"),
        ("dump model.py:noisy --spec x=4", "a shape and a dtype"),
        ("dump model.py:noisy --spec x=4:real", "not a dtype"),
        ("dump model.py:noisy --spec x=-4:float32", "not a shape"),
        ("dump model.py:noisy --spec x=5:float32", "model.py:11"),
        ("dump model.py:broken --spec x=4:float32", "KeyError: 'missing'\n  at model.py:14"),
        ("dump model.json --target tpu", "no target"),
        ("dump model.json --null-as -inf", "for Burn"),
        ("explain model.json --picture kernels.gif", ".svg"),
        ("opt model.json", "model.json:1"),
        ("opt - --pass tile", "no 'tile'"),
        ("compile model.json --target cpu-host -o absent/model.fusion", "cannot write"),
        ("run model.fusion --input gain=1", "missing input rows (int32[n])"),
        ("run model.fusion --input gain=1 --input row=rows.npy", "no 'row'"),
        ("run model.fusion --input gain=1 --input rows=model.py", "not a .npy"),
        ("run model.fusion --input gain=1 --input rows=[0.5]", "cannot hold"),
        ("run model.fusion --input gain=1 --input rows=[10]", "out of range"),
        ("run model.fusion --input gain=rows.npy --random", "gain"),
        ("run model.fusion --random -o out.csv", "use .npz, .safetensors or .npy"),
        ("run model.fusion --random -o out.NPY", "there are 2 outputs"),
        ("run model.fusion --input rows.npy", "as in NAME=rows.npy"),
        ("compile model.json -o model.json", "use the suffix .fusion"),
        ("compile model.json --emit vmfb -o other.fusion", "use the suffix .vmfb"),
        ("run model.fusion --device tpu", "not a device"),
        ("run model.fusion --random --input rows=rows.npy --size n=4", "has shape (3,), for (n,)"),
        ("verify model.fusion --tolerance nan", "not a number from 0 up"),
        ("run model.fusion --portable", "compiled already"),
        ("info model.json", "not a .fusion artifact"),
    ],
)
def test_mistakes_get_a_short_message(command, line, cause):
    message = command(line, fails=True)
    assert cause in message
    assert len(message.splitlines()) < 6 or not line


def test_colour_only_on_a_terminal(folder):
    line = [sys.executable, "-m", "fusion_mlir", "dump", folder / "model.json", "--stage", "graph"]
    assert b"\x1b" not in subprocess.check_output(line)
    reader, writer = pty.openpty()
    subprocess.run(line, stdout=writer, env={"TERM": "xterm"}, check=True, timeout=60)
    assert b"\x1b[" in os.read(reader, 1024)
    os.close(reader)
    os.close(writer)


def test_progress_shows_on_a_terminal_and_is_erased(monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_S", 0)
    with open(writer, "w") as stream, contextlib.redirect_stderr(stream):
        with progress.task("[red]outer"), progress.task("inner"):
            shown = b""
            while b"[red]outer, inner" not in shown:
                assert select.select([reader], [], [], 60)[0]
                shown += os.read(reader, 4096)
        assert b"\x1b[2K" in os.read(reader, 4096)
    os.close(reader)
