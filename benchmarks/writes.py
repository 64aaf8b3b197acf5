"""Times `cache[position] = row` in a small cache and in a large one.

python -m benchmarks.writes [--device NAME]
"""

import argparse
import functools
import statistics
import time

import numpy as np

import fusion_mlir as fm

WIDTH = 256
ROWS = {"64 kB": 64, "64 MB": 65_536}
_CALLS, _ROUNDS = 200, 9


def append(cache, position, row):
    cache[position] = row


def eagerly(cache, position, row):
    append(cache, position, row)
    fm.sync(cache)


def _seconds(function, cache, row):
    start = time.perf_counter()
    for call in range(_CALLS):
        function(cache, 2 + call % 60, row)
    fm.sync()
    return (time.perf_counter() - start) / _CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    row = np.ones(WIDTH, np.float32)
    specs = fm.TensorSpec(("rows", WIDTH), "float32"), fm.TensorSpec((), "int64"), row
    artifact = fm.compile(fm.record(append, *specs), device)
    tensor = functools.partial(fm.asarray, device=device)
    ways = {
        "`jit`": lambda: fm.jit(append, device=device),
        "Artifact": lambda: artifact,
        "Eager": lambda: eagerly,
    }
    holders = {"ndarray": np.array, "ndarray in Fortran order": np.asfortranarray, "Tensor": tensor}
    print(f"{device}, microseconds per call\n\n| Call | Cache | {' | '.join(ROWS)} | Ratio |")
    print("|---|---|--:|--:|--:|")
    for way, make in ways.items():
        for kind, hold in holders.items():
            if way == "Eager" and kind != "Tensor":
                continue
            given = tensor(row) if kind == "Tensor" else row
            caches = [hold(np.zeros((rows, WIDTH), np.float32)) for rows in ROWS.values()]
            timers = [functools.partial(_seconds, make(), cache, given) for cache in caches]
            rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            assert all(np.asarray(cache).sum() == 60 * WIDTH for cache in caches)
            print(
                f"| {way} | {kind} | {small * 1e6:.0f} | {large * 1e6:.0f} | {large / small:.2f} |"
            )


if __name__ == "__main__":
    main()
