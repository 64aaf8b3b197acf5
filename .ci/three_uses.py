"""Uses an installed copy, away from the checkout: just in time, ahead of time, and to inspect."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import fusion_mlir as fm


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def command(*words):
    return subprocess.check_output([Path(sys.prefix, "bin", "fusion-mlir"), *words], text=True)


def check(found):
    np.testing.assert_allclose(found, softmax(x), rtol=1e-5)


assert Path(fm.__file__).is_relative_to(sys.prefix), fm.__file__
x = np.random.default_rng(0).standard_normal((5, 128), np.float32)

check(fm.jit(softmax)(x))
check(softmax(fm.asarray(x)).numpy())

graph = fm.record(softmax, fm.TensorSpec(("rows", 128), "float32"))
graph.save("softmax.json")
command("compile", "softmax.json", "-o", "softmax.fusion")
check(fm.load("softmax.fusion")(x))
np.save("x.npy", x)
command("run", "softmax.fusion", "--input", "x=x.npy", "-o", "y.npz")
check(np.load("y.npz")["out0"])

assert len(fm.explain(graph).kernels) == 1
assert '"fusion.exp"' in command("dump", "softmax.json")
print(f"all three uses work from {Path(fm.__file__).parent}")
