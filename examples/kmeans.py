"""k-means clustering by Lloyd's algorithm."""

import numpy as np
from comparison import compare


def lloyd(points, centres):
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)
    labels = distances.argmin(axis=1)
    sums = np.zeros(centres.shape)
    np.add.at(sums, labels, points)
    counts = np.zeros(len(centres))
    np.add.at(counts, labels, 1)
    centres[:] = np.where(counts[:, None] > 0, sums / np.maximum(counts, 1)[:, None], centres)
    return distances.min(axis=1).mean()


def problem(n=50_000, k=16, dimensions=8):
    rng = np.random.default_rng(0)
    blobs = 4 * rng.normal(size=(k, dimensions))
    points = blobs[rng.integers(k, size=n)] + rng.normal(size=(n, dimensions))
    return points, points[:k].copy()


if __name__ == "__main__":
    print(f"mean squared distance: {compare(lloyd, problem(), steps=10):.4f}")
