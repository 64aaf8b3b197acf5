"""Files that the release 0.1.0 wrote open whole, and give NumPy's answers."""

import functools
import pickle
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from fusion_mlir.compiler import cache
from fusion_mlir.runtime import container
from tests.release import programs
from tests.tiers import thorough, tiered

FOLDER = Path(__file__).with_name("0.1.0")
FORMS = "json", "fusion", "dialect.mlir", "fused.mlir"
assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, strict=True)


def opened(name, suffix, **constants):
    path = FOLDER / f"{name}.{suffix}"
    if suffix == "fusion":
        return fm.load(path, "cpu")
    graph = fm.load_graph(path, constants=constants if suffix.endswith("mlir") else None)
    return fm.compile(graph, "cpu-x86_64")


def batch_of(ids):
    positions = np.arange(len(ids), dtype=np.int32)
    return {"ids": np.int64(ids), "extra": (positions % 3 - 1, positions != 2)}


@thorough
@pytest.mark.parametrize("suffix", FORMS)
def test_embedding(suffix):
    model = opened("embedding", suffix, TABLE=programs.TABLE)
    assert list(model.inputs) == ["batch.ids", "batch.extra.0", "batch.extra.1", "gain"]
    assert model.inputs["batch.ids"] == fm.TensorSpec(("n",), "int64")
    assert_equal(model.graph.constants["TABLE"], programs.TABLE)
    assert_equal(model.graph.constants["MATRIX"], programs.MATRIX)
    for ids in ([4], [9, 0, -2, 3, 3, 7, 1]):
        found, wanted = model(batch_of(ids), 0.75), programs.embedding(batch_of(ids), 0.75)
        assert list(found) == ["odds", "rest"]
        assert (type(found["rest"]), type(found["rest"][1])) == (list, tuple)
        assert_close(found["odds"], wanted["odds"])
        assert_equal(found["rest"][0], wanted["rest"][0])
        for each, expected in zip(found["rest"][1], wanted["rest"][1], strict=True):
            assert_close(each, expected)
    with pytest.raises(IndexError, match=r"programs\.py:25"):
        model(batch_of([0, 10]), 1)
    with pytest.raises(IndexError, match=r"programs\.py:29"):
        model({"ids": [0], "extra": (np.int32([5]), np.array([True]))}, 1)


@pytest.mark.parametrize("suffix", tiered(quick=FORMS[:3], thorough=FORMS))
def test_vision(suffix):
    images = np.random.default_rng(0).standard_normal((3, 2, 5, 5), np.float32)
    levels = np.array([-3, 2.5, 100, 300], ml_dtypes.bfloat16)
    edged, scaled, clamped = opened("vision", suffix)(images, levels)
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = sliding_window_view(padded, (3, 3), axis=(2, 3))
    wanted = np.maximum(np.einsum("nchwij,fcij->nfhw", windows, programs.FILTERS), 0)
    wanted[:, :, 0, 1:3] = -1
    assert_close(edged, wanted)
    assert_equal(scaled, levels * programs.HALVES)
    assert_equal(clamped, np.uint8([0, 2, 100, 255]))  # The release recorded a saturating cast.


@thorough
def test_a_pickled_artifact_draws_what_it_drew_in_the_release():
    model = pickle.loads((FOLDER / "noise.pickle").read_bytes())
    fm.random.seed(7)
    drawn = [0.8389931606109983, 0.6333991843635597, 0.35396619159874365, 0.8692801462093462]
    assert_equal(model(np.arange(4.0)), np.arange(4.0) + drawn)


def test_pickled_functions_and_tensors(monkeypatch):
    monkeypatch.setitem(sys.modules, "programs", programs)
    energy, gradient, tensor, scalar = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert energy._options == programs.energy._options
    x = np.arange(3.0)
    assert_equal(energy(x), np.float64(5))
    assert_equal(gradient(x)[1], 2 * x)
    assert_equal(tensor.numpy(), programs.MATRIX.T)
    assert type(scalar) is fm.Tensor and scalar.item() == programs.MATRIX[1, 2]


@thorough
def test_the_command_upgrades_an_artifact_for_use_without_the_compiler(tmp_path, monkeypatch):
    path = shutil.copy(FOLDER / "embedding.fusion", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "has_compiler", lambda: False)
        with pytest.raises(fm.FormatError, match=r"0\.1\.0(?s:.*)fusion-mlir compile"):
            fm.load(path, "cpu")(batch_of([1]), 1)
    assert main(["compile", path, "-o", path]) == 0
    assert [each["name"] for each in container.read_manifest(path)["targets"]] == ["cpu-x86_64"]
    monkeypatch.setattr(cache, "has_compiler", lambda: False)
    batch = batch_of([1, 8])
    assert_close(fm.load(path, "cpu")(batch, 2)["odds"], programs.embedding(batch, 2)["odds"])
