"""The functions whose files in `0.1.0/` were written by that release.

To store the files of another release, install it and copy this module to a folder with a neutral
name, since 0.1.0 stores its absolute path. There, run `import programs; programs.write_files()`.
"""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np

import fusion_mlir as fm

# Above 64 elements, a weight is not in MLIR text.
TABLE = np.sin(np.arange(80, dtype=np.float32)).reshape(10, 8)
MATRIX = np.cos(np.arange(32, dtype=np.float32)).reshape(8, 4)
FILTERS = np.cos(np.arange(36, dtype=np.float32)).reshape(2, 2, 3, 3)
HALVES = (np.arange(4) / 2).astype(ml_dtypes.bfloat16)


def embedding(batch, gain):
    """Pytrees, a scalar, weights, a checked gather and scatter, a matmul, a sort and a scan."""
    ids, (bins, mask) = batch["ids"], batch["extra"]
    scores = TABLE[ids] @ MATRIX * gain
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    odds = powers / powers.sum(axis=-1, keepdims=True)
    totals = np.zeros(5, np.float32)
    np.add.at(totals, bins, np.where(mask, odds[:, 0], 0))
    return {"odds": odds, "rest": [np.cumsum(np.sort(ids)), (totals, scores.sum() / len(ids))]}


def vision(images, levels):
    """A convolution, a slice update, bfloat16 and a cast."""
    features = np.maximum(fm.ops.conv2d(images, FILTERS, padding=1), 0)
    edged = features.copy()
    edged[:, :, 0, 1:3] = -1
    return edged, levels * HALVES, levels.astype(np.uint8)


def noise(x):
    return x + fm.random.uniform(size=4)


@fm.jit(device="cpu", fuse=False)
def energy(x):
    return (x * x).sum()


SPECS = {
    embedding: (
        {
            "ids": fm.TensorSpec(("n",), "int64"),
            "extra": (fm.TensorSpec(("n",), "int32"), fm.TensorSpec(("n",), "bool")),
        },
        fm.TensorSpec((), "float32"),
    ),
    vision: (fm.TensorSpec(("batch", 2, 5, 5), "float32"), fm.TensorSpec((4,), "bfloat16")),
}


def write_files():
    for function, specs in SPECS.items():
        graph, name = fm.record(function, *specs), function.__name__
        graph.save(f"{name}.json")
        fm.compile(graph, "cpu-x86_64").save(f"{name}.fusion")
        for stage in ("dialect", "fused"):
            Path(f"{name}.{stage}.mlir").write_text(fm.dump(graph, stage, "cpu-avx2"))
    # A random draw is hundreds of operations, so it is kept only in a compressed form.
    model = fm.compile(fm.record(noise, fm.TensorSpec((4,), "float64")), "cpu-x86_64")
    Path("noise.pickle").write_bytes(pickle.dumps(model))
    tensor = fm.asarray(MATRIX)
    objects = energy, fm.value_and_grad(energy), tensor.T, tensor[1, 2]
    Path("objects.pickle").write_bytes(pickle.dumps(objects))
