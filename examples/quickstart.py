"""The three ways to use fusion-mlir: just in time, ahead of time, and to look inside."""

import tempfile
from pathlib import Path

import numpy as np

import fusion_mlir as fm


def normalise(x, gain):
    centred = x - x.mean(axis=-1, keepdims=True)
    return gain * centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)


x = np.random.default_rng(0).standard_normal((4096, 128), dtype=np.float32)
expected = normalise(x, 0.5)

fast = fm.jit(normalise)
print(f"jit:      differs from NumPy by {abs(fast(x, 0.5) - expected).max():.1e}")

graph = fm.record(normalise, fm.TensorSpec(("rows", 128), "float32"), fm.TensorSpec((), "float32"))
with tempfile.TemporaryDirectory() as folder:
    fm.compile(graph).save(Path(folder) / "normalise.fusion")
    model = fm.load(Path(folder) / "normalise.fusion")
    print(f"artifact: differs from NumPy by {abs(model(x, 0.5) - expected).max():.1e}")

print(fm.explain(graph))
