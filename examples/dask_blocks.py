"""Runs a jitted function over the blocks of a Dask array, on a cluster of local processes.

The function travels by pickle, and the workers find its kernel in the disk cache that they share.

    pip install "dask[array]" distributed
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import fusion_mlir as fm

BLOCK = (2000, 256)


@fm.jit
def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def main():
    softmax(np.zeros(BLOCK))  # Compiling once here saves each worker from doing so.
    x = da.random.default_rng(0).normal(size=(16 * BLOCK[0], BLOCK[1]), chunks=BLOCK)
    # Each worker is one of several processes, so it keeps to one core.
    options = {"threads_per_worker": 1, "env": {"FUSION_MLIR_THREADS": "1"}}
    cluster = LocalCluster(n_workers=2, dashboard_address=None, **options)
    with cluster, Client(cluster) as client:
        result = x.map_blocks(softmax, meta=np.empty((0, 0))).compute()
        compiles = sum(client.run(lambda: fm.stats().compiles).values())
        expected = softmax.__wrapped__(x.compute())
    np.testing.assert_allclose(result, expected, rtol=1e-12)
    print(f"{x.npartitions} blocks agree with NumPy; the workers compiled {compiles} times")


if __name__ == "__main__":
    main()
