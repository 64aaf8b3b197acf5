"""Writes the inputs and the expected outputs of the ctest cases, with NumPy alone."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZES = (1, 37)


def convolve(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.maximum(np.einsum("nchwij,ocij->nohw", windows, weight) + bias[:, None, None], 0)


def classify(images: np.ndarray) -> np.ndarray:
    """The network of examples/burn, in float64. Only its weights come from the recording."""
    capture = json.loads((EXAMPLES / "burn" / "convnet.json").read_text())
    _, *weights = (
        np.frombuffer(bytes(data["bytes"]), "<f4").reshape(data["shape"]).astype(np.float64)
        for _, data in capture["values"]
    )
    x = convolve(images, *weights[0:2])
    x = x.reshape(len(x), 4, 6, 2, 6, 2).max(axis=(3, 5))
    powers = np.exp(convolve(x, *weights[2:4]).mean(axis=(2, 3)) @ weights[4] + weights[5])
    return powers / powers.sum(axis=1, keepdims=True)


def main(folder: Path) -> None:
    sys.path.insert(0, str(EXAMPLES))
    nbody = importlib.import_module("nbody")
    folder.mkdir(exist_ok=True)
    for n in SIZES:
        images = np.random.default_rng(n).random((n, 1, 12, 12), np.float32) ** 4 * 2
        position, _, mass, _ = nbody.problem(n)
        for name, array in {
            "images": images,
            "classes": classify(images).astype(np.float32),
            "position": position,
            "mass": mass,
            "acceleration": nbody.acceleration(position, mass),
        }.items():
            np.save(folder / f"{name}{n}.npy", array)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
