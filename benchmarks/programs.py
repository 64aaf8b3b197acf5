"""Whole programs under `fm.jit`: `python -m benchmarks.programs [SECTION...]` prints Markdown."""

import argparse
import copy
import functools
import importlib
import os
import sys
import time
from pathlib import Path

import numpy as np

import fusion_mlir as fm
from benchmarks import markdown, timing
from benchmarks.contestants import OURS, jax_call
from benchmarks.processes import empty_caches, in_new_process, resident_bytes

_EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def _example(name):
    if str(_EXAMPLES) not in sys.path:
        sys.path.insert(0, str(_EXAMPLES))
    return importlib.import_module(name)


def _table(names, rows):
    return "\n".join([markdown.header(*names), *(markdown.row(*cells) for cells in rows)])


def _numba_programs():
    """The examples as a Numba user writes them: explicit loops, on every core, with fast maths."""
    from numba import get_num_threads, njit, prange

    compiled = njit(parallel=True, fastmath=True)
    diffusivity = _example("heat").DIFFUSIVITY
    gravity, softening = _example("nbody").G, _example("nbody").SOFTENING

    @compiled
    def diffuse(u, dx, dt, steps=10):
        rate, old, new = diffusivity * dt / dx**2, u, u.copy()
        for _ in range(steps):
            for i in prange(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    around = old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                    new[i, j] = old[i, j] + rate * (around - 4 * old[i, j])
            old, new = new, old
        if steps % 2:
            u[:] = old
        return u.mean()

    @compiled
    def leapfrog(position, velocity, mass, dt):
        position += 0.5 * dt * velocity
        x, y, z = position[:, 0].copy(), position[:, 1].copy(), position[:, 2].copy()
        for i in prange(len(mass)):
            ax = ay = az = 0.0
            for j in range(len(mass)):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                squared = dx * dx + dy * dy + dz * dz + softening**2
                pull = mass[j] / (squared * np.sqrt(squared))
                ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
            velocity[i, 0] += dt * gravity * ax
            velocity[i, 1] += dt * gravity * ay
            velocity[i, 2] += dt * gravity * az
        position += 0.5 * dt * velocity
        squared_speed = velocity[:, 0] ** 2 + velocity[:, 1] ** 2 + velocity[:, 2] ** 2
        return 0.5 * np.sum(mass * squared_speed)

    @compiled
    def lloyd(points, centres):
        (count, width), k, parts = points.shape, len(centres), get_num_threads()
        sums, members, total = np.zeros((parts, k, width)), np.zeros((parts, k)), 0.0
        for part in prange(parts):
            for i in range(part * count // parts, (part + 1) * count // parts):
                label, least = 0, 1e300
                for c in range(k):
                    squared = 0.0
                    for d in range(width):
                        squared += (points[i, d] - centres[c, d]) ** 2
                    if squared < least:
                        label, least = c, squared
                total += least
                members[part, label] += 1
                for d in range(width):
                    sums[part, label, d] += points[i, d]
        for c in range(k):
            found = 0.0
            for part in range(parts):
                found += members[part, c]
            for d in range(width if found else 0):
                centres[c, d] = 0.0
                for part in range(parts):
                    centres[c, d] += sums[part, c, d] / found
        return total / count

    return {"heat": diffuse, "nbody": leapfrog, "kmeans": lloyd}


def science():
    rows = []
    for name, by_numba in _numba_programs().items():
        example = _example(name)
        plain, problem = getattr(example, by_numba.__name__), example.problem()
        calls, expected = {}, None
        for contestant, function in {
            "NumPy": plain,
            OURS: fm.jit(plain),
            "Numba": by_numba,
        }.items():
            state = copy.deepcopy(problem)
            calls[contestant] = functools.partial(function, *state)
            outcome = [np.array(part) for part in (calls[contestant](), *state)]
            expected = expected or outcome
            timing.check(f"{name} by {contestant}", outcome, expected, 1e-9)
        best = timing.race(calls)
        times = (f"{seconds * 1e3:.2f}" for seconds in best.values())
        rows.append([f"`{name}.py`", *times, f"{best['NumPy'] / best[OURS]:.1f}"])
    return _table(["Program", "NumPy, ms", f"{OURS}, ms", "Numba, ms", "Times NumPy's speed"], rows)


def _descend(weights, velocities, gradients, rate, momentum):
    velocities = [momentum * v + g for v, g in zip(velocities, gradients, strict=True)]
    return [w - rate * v for w, v in zip(weights, velocities, strict=True)], velocities


def _jax_step(arguments, momentum):
    import jax
    from jax import lax

    def loss(weights, x, labels):
        for weight, bias in (weights[0:2], weights[2:4]):
            x = jax.nn.relu(lax.conv(x, weight, (1, 1), "SAME") + bias[:, None, None])
        x = x.reshape(*x.shape[:2], 4, 2, 4, 2).max(axis=(3, 5))
        z = jax.nn.log_softmax(x.reshape(len(x), -1) @ weights[4].T + weights[5])
        return -(z * jax.nn.one_hot(labels, 10, dtype=z.dtype)).sum(axis=1).mean()

    def step(weights, velocities, images, labels, rate):
        value, gradients = jax.value_and_grad(loss)(weights, images, labels)
        return *_descend(weights, velocities, gradients, rate, momentum), value

    return jax_call(step, arguments)


def _torch_step(arguments, momentum):
    import torch
    from torch.nn import functional

    def loss(weights, x, labels):
        for weight, bias in (weights[0:2], weights[2:4]):
            x = functional.relu(functional.conv2d(x, weight, bias, padding=1))
        z = functional.linear(functional.max_pool2d(x, 2).flatten(1), *weights[4:])
        return functional.cross_entropy(z, labels)

    def step(weights, velocities, images, labels, rate):
        gradients, value = torch.func.grad_and_value(loss)(weights, images, labels)
        return *_descend(weights, velocities, gradients, rate, momentum), value

    weights, velocities, images, labels, rate = arguments
    tensors = [[*map(torch.tensor, weights)], [*map(torch.tensor, velocities)]]
    tensors += [torch.tensor(images), torch.tensor(labels)]
    return functools.partial(torch.compile(step, dynamic=False, fullgraph=True), *tensors, rate)


def training():
    digits, rng = _example("digits"), np.random.default_rng(0)
    weights = digits.initial_weights(rng)
    images = rng.random((digits.BATCH, 1, 8, 8), np.float32)
    velocities = [np.zeros_like(weight) for weight in weights]
    arguments = weights, velocities, images, rng.integers(10, size=digits.BATCH), 0.05
    calls = {
        OURS: functools.partial(digits.step, *arguments),
        "jax.jit": _jax_step(arguments, digits.MOMENTUM),
        "torch.compile": _torch_step(arguments, digits.MOMENTUM),
    }

    def outcome(name):
        new_weights, new_velocities, value = calls[name]()
        return timing.arrays_of([*new_weights, *new_velocities, value])

    for name in calls:
        timing.check(name, outcome(name), outcome("torch.compile"), 1e-4)
    times = [f"{seconds * 1e3:.2f}" for seconds in timing.race(calls).values()]
    header = ["Training step", *(f"{name}, ms" for name in calls)]
    return _table(header, [[f"`digits.py`, batch of {digits.BATCH}", *times]])


def _long_chain(arrays):
    x = arrays[0]
    for step in range(10_000):
        x = x * 0.5 + step
    return x


def _wide_expression(arrays):
    return sum((n + 1) * np.tanh(x) for n, x in enumerate(arrays))


def _first_answer(function, count):
    arrays = list(np.random.default_rng(0).random((count, 1000)))
    with empty_caches():
        start, before = time.perf_counter(), sum(os.times()[:4])
        result = fm.jit(function)(arrays)
        seconds = time.perf_counter() - start, sum(os.times()[:4]) - before
    timing.check(function.__name__, result, [function(arrays)], 1e-12)
    return [f"{each:.1f}" for each in seconds]


def first_answers():
    rows = [
        ["10,000 steps of `x * 0.5 + step`", *in_new_process(_first_answer, _long_chain, 1)],
        [
            "A weighted sum of `tanh` of 500 arrays",
            *in_new_process(_first_answer, _wide_expression, 500),
        ],
    ]
    return _table(["First answer, with empty caches", "Seconds", "Processor seconds"], rows)


def _peaks(advance, state, steps):
    """The peak resident memory after a tenth of the steps, and after all."""
    peaks = []
    for count in (steps // 10, steps - steps // 10):
        for _ in range(count):
            state = advance(state)
        peaks.append(f"{resident_bytes(peak=True) / (1 << 20):.1f}")
    timing.check("the count of steps", state, [np.full(1000, float(steps))], 0)
    return peaks


def _warm_calls():
    return _peaks(fm.jit(lambda x: x + 1), np.zeros(1000), 1_000_000)


def _lazy_loop():
    return _peaks(lambda x: x + 1, fm.zeros(1000), 100_000)


def memory():
    rows = [
        ["1,000,000 warm calls", *in_new_process(_warm_calls)],
        ["100,000 lazy steps, never read", *in_new_process(_lazy_loop)],
    ]
    return _table(["Peak resident memory", "After a tenth, MiB", "At the end, MiB"], rows)


SECTIONS = {each.__name__: each for each in (memory, first_answers, science, training)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)!r}")
    for name, section in SECTIONS.items():
        if name in chosen:
            print(section(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
