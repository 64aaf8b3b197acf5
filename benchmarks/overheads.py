"""What a call costs beside its work: dispatch, the first compile, memory, and how those grow."""

import functools
import json
from pathlib import Path

import numpy as np

from benchmarks import contestants, models, timing
from benchmarks.contestants import OURS
from benchmarks.processes import empty_caches, in_new_process, resident_bytes
from benchmarks.workloads import WORKLOADS, Workload, normal


def _chain(steps, size):
    def formula(_, x):
        for step in iter(range(steps)):  # An iterator keeps the loop unrolled.
            x = x * (0.5 + step / 4096) + 1
        return x

    return Workload("chain", "overheads", normal(size), formula, formula)


def small_call():
    workload = _chain(1, 1000)
    arrays = workload.inputs(np.random.default_rng(0))
    names = (OURS, "NumPy", "torch.compile", "jax.jit")
    calls = {name: contestants.CONTESTANTS[name](workload, arrays) for name in names}
    for name, call in calls.items():
        timing.check(name, call(), [calls["NumPy"]()], workload.tolerance)
    times = (f"{name} {seconds * 1e6:.1f} µs" for name, seconds in timing.race(calls).items())
    return f"Warm call on 1,000 elements: {', '.join(times)}."


def _first_call(subject, name):
    with empty_caches():
        if subject in models.MODELS:
            return timing.seconds(models.MODELS[subject][0]()[name]())
        workload = next(each for each in WORKLOADS if each.name == subject)
        arrays = workload.inputs(np.random.default_rng(0))
        return timing.seconds(contestants.CONTESTANTS[name](workload, arrays))


def first_calls():
    lines = []
    for subject in ("bias + GELU", "MiniLM 8x128"):
        names = (OURS, "torch.compile", "jax.jit")
        times = (f"{name} {in_new_process(_first_call, subject, name):.1f} s" for name in names)
        lines.append(f"First call with empty caches, {subject}: {', '.join(times)}.")
    return "\n\n".join(lines)


def _memory(number):
    """The peak beyond an idle process that has compiled once, over the inputs and outputs."""
    warm_up = _chain(1, 1 << 16)
    contestants.ours(warm_up, warm_up.inputs(np.random.default_rng(0)))()
    contestants.libraries.for_ours()
    idle, workload = resident_bytes(), WORKLOADS[number]
    arrays = workload.inputs(np.random.default_rng(0))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of making the inputs.
    call = contestants.ours(workload, arrays)
    for _ in range(3):
        needed = sum(array.nbytes for array in (*arrays, *timing.arrays_of(call())))
    return (resident_bytes(peak=True) - idle) / needed


def peak_memory():
    shares = {
        workload.name: in_new_process(_memory, number)
        for number, workload in enumerate(WORKLOADS)
        if workload.group == "fusion"
    }
    worst = sorted(shares, key=shares.get)[-3:]
    listed = ", ".join(f"{shares[name]:.2f} ({name})" for name in reversed(worst))
    median = np.median(list(shares.values()))
    return f"Peak memory over inputs and outputs: median {median:.2f}; highest {listed}."


def _cold_and_warm(steps, size):
    with empty_caches():
        rng, small = np.random.default_rng(0), _chain(1, 8)
        contestants.ours(small, small.inputs(rng))()
        workload = _chain(steps, size)
        call = contestants.ours(workload, workload.inputs(rng))
        return timing.seconds(call), timing.race({OURS: call})[OURS]


def growth():
    measure, lines = functools.partial(in_new_process, _cold_and_warm), []
    for what, small, large in [
        ("elements (10M to 100M)", (4, 10_000_000), (4, 100_000_000)),
        ("operations (400 to 4,000, all constants distinct)", (200, 100_000), (2000, 100_000)),
    ]:
        cold, warm = (b / a for a, b in zip(measure(*small), measure(*large), strict=True))
        lines.append(
            f"Ten times the {what}: first call {cold:.1f} times, warm call {warm:.1f} times."
        )
    return "\n\n".join(lines)


def _loading(count):
    import fusion_mlir as fm

    def tensor(number, status):
        return {"id": {"value": number}, "shape": {"dims": [2]}, "status": status, "dtype": "F32"}

    def addition(n):
        fields = {"lhs": tensor(n, "ReadWrite"), "rhs": n % 9, "out": tensor(n + 1, "NotInit")}
        return {"NumericFloat": ["F32", {"AddScalar": fields}]}

    data = json.dumps([*map(addition, range(count))]).encode()
    return timing.seconds(lambda: fm.load_graph(data))


def loading():
    few, many = (in_new_process(_loading, count) for count in (10_000, 100_000))
    return f"Loading a Burn recording: 10,000 operations {few:.1f} s, 100,000 {many:.1f} s."


MEASUREMENTS = (small_call, first_calls, peak_memory, growth, loading)
