"""`build` makes artifacts in a full installation; `check` uses them where there is no compiler."""

import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

import fusion_mlir as fm

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
X = np.float32([[1, 0, 2], [0, 3, 1]])


def noisy(x: np.ndarray) -> dict[str, np.ndarray]:
    return {"y": x @ WEIGHT, "noise": fm.random.normal(size=8)}


def draws(model: fm.Artifact) -> np.ndarray:
    fm.random.seed(5)
    return np.array([model(X)["noise"] for _ in range(2)])


def build() -> None:
    model = fm.compile(fm.record(noisy, fm.TensorSpec(("rows", 3), "float32")), "cpu")
    model.save("noisy.fusion")
    np.save("draws.npy", draws(model))
    with mock.patch("fusion_mlir.artifacts.serialization.iree_version", lambda: "1.0.0"):
        model.save("old.fusion")


def command(line: str, *, status: int = 0) -> str:
    tool = Path(sys.prefix, "bin", "fusion-mlir")
    done = subprocess.run([tool, *line.split()], capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout


def check(full_command: str) -> None:
    assert importlib.util.find_spec("iree.compiler") is None
    assert Path(fm.__file__).is_relative_to(sys.prefix), fm.__file__
    model, expected = fm.load("noisy.fusion"), np.load("draws.npy")
    np.testing.assert_array_equal(model(X)["y"], X @ WEIGHT)
    np.testing.assert_array_equal(model(fm.asarray(X))["y"].numpy(), X @ WEIGHT)
    np.testing.assert_array_equal(draws(model), expected)
    assert (expected[0] != expected[1]).all()

    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    command("run noisy.fusion --input x.safetensors --seed 5 -o out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], X @ WEIGHT)
    np.testing.assert_array_equal(np.load("out.npz")["noise"], expected[0])
    for line in ("info noisy.fusion", "bench noisy.fusion --no-kernels", "devices", "cache"):
        assert command(line)
    for name in ("compile -o again.fusion", "compile --emit vmfb -o m", "verify", "dump", "opt"):
        assert "needs the compiler" in command(f"{name} noisy.fusion", status=1)

    advice = command("run old.fusion --random", status=1)
    assert "IREE 1.0.0" in advice
    subprocess.run([full_command, *shlex.split(advice.splitlines()[-1])[1:]], check=True)
    assert Path("old.fusion").read_bytes() == Path("noisy.fusion").read_bytes()
    print("artifacts run without the compiler")


if __name__ == "__main__":
    {"build": build, "check": check}[sys.argv[1]](*sys.argv[2:])
