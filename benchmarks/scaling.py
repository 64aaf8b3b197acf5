"""Predicts the sweep's models' times on many cores, and checks the prediction on this machine's.

Each kernel is timed by itself on one core. On more, a launch takes as long as the busiest core's
share of its workgroups, and then all wait for that one. Memory bandwidth is taken to keep up.
"""

import argparse
import concurrent.futures
import math
import multiprocessing
import os
from typing import NamedTuple

from benchmarks.sweep import cases, entrants, networks, worker
from fusion_mlir import settings
from fusion_mlir.cli import benchmarking
from fusion_mlir.compiler.work import PER_BYTE_MOVED

_CORES = (16, 64)
_CALL_SECONDS, _KERNEL_SECONDS = 0.3, 0.01
_HANDOVER_SECONDS = 25e-6  # To wake the workers, once for a call.
_KERNEL_CALL_SECONDS = 10e-6  # What a kernel's time includes only because it is called by itself.


class Launch(NamedTuple):
    seconds: float  # On one core.
    workgroups: int
    runs: int
    kernel: str


def launch_seconds(cores):
    """Measured as 4 us with 2 workers and 9 us with 16, and extrapolated from those."""
    return 4e-6 + (cores - 2) * 5e-6 / 14


def predict(launches, cores):
    def seconds(launch):
        busiest = math.ceil(launch.workgroups / cores) / launch.workgroups
        return launch_seconds(cores) + launch.seconds * busiest

    return _HANDOVER_SECONDS + sum(launch.runs * seconds(launch) for launch in launches)


def _launches(group):
    """A kernel's lesser launches, which pack or add up, take the time that their bytes need."""
    seconds = max(group.seconds - _KERNEL_CALL_SECONDS, 1e-7)
    *lesser, main = sizes = sorted(group.kernel.launch_sizes, key=lambda each: each.bound_bytes)
    per_byte = min(PER_BYTE_MOVED * 1e-12, seconds / sum(each.bound_bytes for each in sizes))
    times = [each.bound_bytes * per_byte for each in lesser]
    name = ", ".join(group.description()[:2])
    for each, time in zip([*lesser, main], [*times, seconds - sum(times)], strict=True):
        yield Launch(time, each.workgroups, group.runs, name)


def _cases(seed):
    return cases.drawn(networks.FAMILIES, seed, "cpu", 1)


def _timed_model(seed, number):
    case = _cases(seed)[number]
    tensors = worker.inputs(case, "cpu")
    model, arrays = entrants.ours(case, "cpu", tensors).function, [x.numpy() for x in tensors]
    return model, benchmarking.median_seconds(lambda: model(*arrays), _CALL_SECONDS)


def on_one_core(seed, number):
    """The time of a call, and its launches. Those are scaled to add up to it."""
    os.environ["FUSION_MLIR_THREADS"] = "1"
    model, seconds = _timed_model(seed, number)
    options = {"fuse": True, "portable": False}
    groups, _ = benchmarking.profile(model, {}, seconds, options, _KERNEL_SECONDS)
    launches = [launch for group in groups for launch in _launches(group)]
    scale = seconds / sum(launch.runs * launch.seconds for launch in launches)
    return seconds, [launch._replace(seconds=launch.seconds * scale) for launch in launches]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the models' names")
    options = parser.parse_args()
    cores, narrow = settings.threads(), []
    columns = ["Model", "1 core, ms", f"{cores} cores, ms", "Predicted, ms"]
    columns += [f"Predicted speed-up on {count}" for count in _CORES]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as single:
        for number, case in enumerate(_cases(options.seed)):
            if not any(part in case.name for part in options.only):
                continue
            alone, launches = single.submit(on_one_core, options.seed, number).result()
            times = alone, _timed_model(options.seed, number)[1], predict(launches, cores)
            cells = [f"{seconds * 1e3:.1f}" for seconds in times]
            cells += [f"{alone / predict(launches, count):.1f}" for count in _CORES]
            print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
            narrow += [(case, x) for x in launches if x.seconds >= 1e-3 and x.workgroups < 32]
    print("\nLaunches of 1 ms or more with under 32 workgroups:", "" if narrow else "none.")
    for case, x in narrow:
        print(f"- {case.work}: {x.seconds * 1e3:.1f} ms in {x.workgroups}: {x.kernel}")


if __name__ == "__main__":
    main()
