"""Ahead of time: compile, save, load, and refuse."""

import json
import pickle
import shutil
import subprocess
import tomllib
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.artifacts import serialization, stored_graph
from fusion_mlir.compiler import cache
from fusion_mlir.compiler.standalone import build_vmfb
from fusion_mlir.runtime import container
from tests.runtime.helpers import require, run_python
from tests.tiers import thorough

WEIGHT = np.arange(15, dtype=np.float32).reshape(3, 5)
BIAS = np.float32([1, 2, 3, 4, 5])
X = np.float32([[1, 0, 2], [0, 3, 1]])
VERSION_1 = Path(__file__).with_name("layer-v1.fusion")


def layer(x, gain):
    y = (x @ WEIGHT + BIAS) * gain
    return {"y": y, "sums": [y.sum()]}


def record_layer():
    return fm.record(layer, fm.TensorSpec(("rows", 3), "float32"), fm.TensorSpec((), "float32"))


def assert_works(model):
    for x in (X, X[:1], X[:0]):
        results, wanted = model(x, 0.5), layer(x, 0.5)
        np.testing.assert_array_equal(results["y"], wanted["y"], strict=True)
        assert results["sums"] == wanted["sums"] and type(results["sums"][0]) is np.float32


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifacts") / "layer.fusion"
    fm.compile(record_layer(), targets=["cpu", "cuda", "vulkan"]).save(path)
    return path


def test_calls(saved):
    model = fm.load(saved)
    assert model.device == "cpu" and model.graph == record_layer()
    assert model.inputs == record_layer().inputs and list(model.outputs) == ["y", "sums.0"]
    assert_works(model)
    assert_works(pickle.loads(pickle.dumps(model)))
    wanted = layer(X, 2)["y"]
    np.testing.assert_array_equal(model(gain=2, x=X.tolist())["y"], wanted)
    np.testing.assert_array_equal(model.run({"gain": 2, "x": fm.asarray(X)})["y"], wanted)
    tensor = model(fm.asarray(X), np.float32(2))["y"]
    assert isinstance(tensor, fm.Tensor)
    np.testing.assert_array_equal(tensor.numpy(), wanted)


@pytest.mark.parametrize("device", ["vulkan", "cuda"])
def test_gpus(saved, device):
    require(device)
    model = fm.load(saved, device=device)
    assert model.device == device
    assert_works(model)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X, "gian": 1}, r"\(x, gain\), but 'gain' is missing and there is no 'gian'"),
        ({"x": X.astype(np.float64), "gain": 1}, "'x' has dtype float64, but float32"),
        ({"x": X.T, "gain": 1}, r"'x' has shape \(3, 2\), but \(rows, 3\)"),
        ({"x": X[0], "gain": 1}, r"'x' has shape \(3,\), but \(rows, 3\) is expected$"),
        ({"x": X, "gain": "loud"}, r"'gain' must be float32\[\], not 'loud'"),
        ({"x": [[1], [1, 2]], "gain": 1}, "'x' must be"),
        ({"x": np.ma.array(X, mask=X > 1), "gain": 1}, "'x' is a masked array"),
        ([X, 1], "takes a dict"),
    ],
)
def test_wrong_inputs(saved, inputs, message):
    with pytest.raises(fm.FusionError, match=message):
        fm.load(saved).run(inputs)


def test_an_artifact_is_inspected_as_its_graph(saved):
    assert fm.explain(fm.load(saved)).text() == fm.explain(stored_graph(saved)).text()


def test_every_variant_is_picked_by_features(saved, monkeypatch):
    present = targets.host_features()
    for variant in filter(targets.runs_here, map(targets.BY_NAME.get, fm.load(saved).targets)):
        monkeypatch.setattr(targets, "host_features", lambda v=variant: frozenset(v.features))
        model = fm.load(saved, "cpu")
        code = zlib.decompress(container.open_container(saved).section(f"{variant.name}.code"))
        assert model._bound.executable.program.code == code
        assert_works(model)
    monkeypatch.setattr(targets, "host_features", lambda: present - {"popcnt", "neon"})
    with pytest.raises(fm.DeviceError, match=r"needs (popcnt|neon), and this processor has"):
        fm.load(saved, "cpu")
    monkeypatch.setattr(targets, "host_architecture", lambda: "riscv64")
    with pytest.raises(fm.DeviceError, match="processor, and this is riscv64"):
        fm.load(saved, "cpu")


def test_a_missing_target(tmp_path):
    fm.compile(record_layer(), targets="cuda").save(tmp_path / "gpu.fusion")
    with pytest.raises(fm.DeviceError, match="no code for cpu, only for cuda-sm_80"):
        fm.load(tmp_path / "gpu.fusion", "cpu")


@thorough
def test_the_same_graph_builds_the_same_bytes(saved, tmp_path, monkeypatch):
    fm.load(saved).save(tmp_path / "again.fusion")
    assert (tmp_path / "again.fusion").read_bytes() == saved.read_bytes()
    for name in ("first", "second"):
        fm.compile(record_layer(), "cpu-host").save(tmp_path / name)
        monkeypatch.setenv("FUSION_MLIR_CACHE_DIR", str(tmp_path / "empty"))
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_weights_are_one_aligned_safetensors_file(saved):
    source = container.open_container(saved)
    stored = safetensors.numpy.load(bytes(source.section("weights")))
    weights = [array for name, array in stored.items() if name.startswith("weights.")]
    assert sorted(array.tolist() for array in map(np.ravel, weights)) == [
        WEIGHT.ravel().tolist(),
        BIAS.tolist(),
    ]
    assert all(w.ctypes.data % 64 == 0 and not w.flags.owndata for w in source.weights().values())
    assert saved.read_bytes().count(WEIGHT.tobytes()) == 1
    json.dumps(container.read_manifest(saved))


def test_checksums_span_chunks(monkeypatch):
    monkeypatch.setattr(container, "_CHUNK", 64)
    for size in (0, 64, 200):
        weights = {"w": np.arange(size, dtype=np.uint8), "empty": np.zeros((0, 2), bool)}
        source = container.decode(b"".join(container.encode({}, {"a": b"xyz"}, weights)), "test")
        source.verify()
        assert source.section("a") == b"xyz" and source.weights()["w"].tolist() == [*range(size)]


def test_damage_anywhere_is_refused(saved, tmp_path):
    good, path = saved.read_bytes(), tmp_path / "bad.fusion"
    places = [*range(0, 60, 3), *range(60, len(good), len(good) // 60), len(good) - 1]
    for n in places:
        for data in (
            good[:n],
            good[:n] + bytes([good[n] ^ 4]) + good[n + 1 :],
            good + bytes(n + 1),
        ):
            path.write_bytes(data)
            with pytest.raises(fm.FormatError, match=r"bad\.fusion"):
                fm.load(path)
    path.write_bytes(good[:8] + b"\2" + good[9:])
    with pytest.raises(fm.FormatError, match=r"format version 2, and this fusion-mlir reads .* 1"):
        fm.load(path)
    path.write_bytes(b"".join(container.encode({"inputs": 3}, {}, {})))
    with pytest.raises(fm.FormatError, match="malformed"):
        fm.load(path)
    for other in (tmp_path, tmp_path / "absent", 7):
        with pytest.raises(fm.FusionError):
            fm.load(other)


def test_a_failed_save_keeps_the_old_file(saved, tmp_path, monkeypatch):
    path = Path(shutil.copy(saved, tmp_path))
    model = fm.load(path)
    model.save(path)
    monkeypatch.setattr(serialization, "encode", lambda _: [b"partial", None])
    with pytest.raises(TypeError):
        model.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == saved.read_bytes()
    assert_works(model)


def test_another_iree_version_is_rebuilt_from_the_graph(saved, monkeypatch):
    monkeypatch.setattr(serialization, "iree_version", lambda: "99.0")
    monkeypatch.setattr(serialization, "_stored_program", None)
    assert_works(fm.load(saved))
    monkeypatch.setattr(cache, "has_compiler", lambda: False)
    with pytest.raises(fm.FormatError, match=r"with IREE 99.0(.|\n)*fusion-mlir compile .* -o"):
        fm.load(saved)
    assert stored_graph(saved) == record_layer()


def test_a_file_of_format_version_1_still_runs():
    assert container.read_manifest(VERSION_1)["format_version"] == 1
    assert_works(fm.load(VERSION_1, "cpu"))


def test_running_without_the_compiler(saved, tmp_path):
    noisy = fm.record(lambda x: x + fm.random.uniform(size=4), np.zeros(4))
    model = fm.compile(noisy, "cpu-host")
    model.save(tmp_path / "noisy.fusion")
    fm.random.seed(3)
    draws = [model(np.zeros(4)).tolist() for _ in range(2)]
    assert draws[0] != draws[1]
    source = f"""
        for absent in ("iree.compiler", "msgpack", "platformdirs", "safetensors"):
            sys.modules[absent] = None
        print(fm.load(sys.argv[1])(np.float32({X.tolist()}), 1)["sums"][0])
        fm.random.seed(3)
        print([fm.load(sys.argv[2])(np.zeros(4)).tolist() for _ in range(2)])
    """
    output = run_python(source, saved, tmp_path / "noisy.fusion")
    assert output == f"{layer(X, 1)['sums'][0]}\n{draws}\n"


def test_the_runtime_requirements_follow_the_package():
    root = Path(__file__).parents[2]
    declared = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set((root / "requirements-runtime.txt").read_text().splitlines()[1:]) < set(declared)


@thorough
def test_stock_iree_runs_a_vmfb(tmp_path):
    import iree._runtime_libs

    def function(x, rows):
        y = (x @ WEIGHT + BIAS)[rows]
        assert rows[0] != rows[1], "the rows must differ"
        return y, y > 20

    graph = fm.record(function, fm.TensorSpec(("n", 3), "float32"), fm.TensorSpec(("n",), "uint8"))
    (tmp_path / "f.vmfb").write_bytes(build_vmfb(graph))
    np.save(tmp_path / "x.npy", X)

    def run(*rows):
        np.save(tmp_path / "rows.npy", np.uint8(rows))
        tool = Path(iree._runtime_libs.__path__[0], "iree-run-module")
        flags = ["--module=f.vmfb", "--function=main", "--input=@x.npy", "--input=@rows.npy"]
        flags += ["--output=@y.npy", "--output=@large.npy"]
        return subprocess.run([tool, *flags], cwd=tmp_path, capture_output=True, text=True)

    done = run(1, 0)
    assert done.returncode == 0, done.stderr
    for name, wanted in zip(("y", "large"), function(X, [1, 0]), strict=True):
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), wanted, strict=True)
    assert "out of range" in run(2, 0).stderr
    assert "the rows must differ" in (message := run(1, 1).stderr)
    assert "test_artifacts.py" in message and str(Path(__file__).parent) not in message
    assert "must have the shape" in run(0, 0, 0).stderr
