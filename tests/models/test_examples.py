"""The examples that need no download."""

import importlib
import runpy
import subprocess
import sys

import numpy as np
import pytest

import fusion_mlir as fm
from tests.tiers import thorough, tiered


def test_quickstart(examples, capsys):
    runpy.run_path(str(examples / "quickstart.py"))
    jitted, artifact, *report = capsys.readouterr().out.splitlines()
    assert max(float(line.split()[-1]) for line in (jitted, artifact)) < 1e-5
    assert any("quickstart.py" in line for line in report)


@pytest.mark.parametrize(
    ("name", "function"),
    tiered([("heat", "diffuse")], [("nbody", "leapfrog"), ("kmeans", "lloyd")]),
)
def test_scientific_programs_agree_with_numpy(name, function):
    example = importlib.import_module(name)
    assert example.compare(getattr(example, function), example.problem(67), steps=3) > 0


@thorough
def test_turbulence_agrees_with_numpy():
    example = importlib.import_module("turbulence")
    arguments = *example.problem(8), 9
    found = fm.jit(example.evolve)(*arguments)
    np.testing.assert_allclose(found, example.evolve(*arguments), atol=1e-12)


@thorough
def test_the_kalman_filter_agrees_with_numpy(capsys):
    importlib.import_module("kalman").main(steps=50)
    plain, jitted = (line.split()[-1] for line in capsys.readouterr().out.splitlines())
    assert plain == jitted


@thorough
def test_digits_are_learnt():
    pytest.importorskip("sklearn")
    assert importlib.import_module("digits").train() >= 0.97


@thorough
def test_dask_workers_share_the_cache(examples):
    pytest.importorskip("distributed")
    command = [sys.executable, examples / "dask_blocks.py"]
    done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
    assert "the workers compiled 0 times" in done.stdout
