"""The time of a warm call: ours beside each peer's, with every result checked."""

from dataclasses import dataclass

import numpy as np

from benchmarks import contestants, markdown, models, peaks, timing
from benchmarks.contestants import OURS, PORTABLE


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    seconds: dict
    share: float  # Of the machine's peak, in whichever of arithmetic and memory it comes nearer.
    limit: str

    @property
    def best_peer(self):
        return min(
            (name for name in self.seconds if name not in (OURS, PORTABLE)), key=self.seconds.get
        )

    @property
    def ratio(self):
        return self.seconds[self.best_peer] / self.seconds[OURS]


def _result(name, group, calls, expected, tolerance, flops, moved):
    for contestant, call in calls.items():
        timing.check(f"{contestant} on {name}", call(), expected, tolerance)
    seconds = timing.race(calls)
    least = {"arithmetic": flops / peaks.arithmetic(), "memory": moved / peaks.memory(moved)}
    limit = max(least, key=least.get)
    return Result(name, group, seconds, least[limit] / seconds[OURS], limit)


def run_workload(workload, names):
    arrays = workload.inputs(np.random.default_rng(0))
    wide = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays]
    expected = timing.arrays_of(contestants.numpy_eager(workload, wide)())
    calls = {name: contestants.CONTESTANTS[name](workload, arrays) for name in names}
    moved = sum(array.nbytes for array in (*arrays, *timing.arrays_of(calls[OURS]())))
    flops = workload.flops * arrays[0].itemsize / 4
    return _result(workload.name, workload.group, calls, expected, workload.tolerance, flops, moved)


def run_model(name, names):
    make, flops, weight_bytes = models.MODELS[name]
    makers = make()
    expected = timing.arrays_of(makers["PyTorch"]()())
    calls = {contestant: makers[contestant]() for contestant in makers if contestant in names}
    return _result(name, "models", calls, expected, models.TOLERANCE, flops, weight_bytes)


def table(results):
    """Markdown, with times in milliseconds."""
    names = list(dict.fromkeys(name for result in results for name in result.seconds))
    lines = [markdown.header("Workload", *names, "Ratio", "Share of peak")]
    for result in results:
        times = (
            markdown.milliseconds(result.seconds[n]) if n in result.seconds else "" for n in names
        )
        ratio, share = f"**{result.ratio:.2f}**", f"{result.share:.0%} {result.limit}"
        lines.append(markdown.row(result.name, *times, ratio, share))
    return "\n".join([*lines, markdown.summary([result.ratio for result in results])])
