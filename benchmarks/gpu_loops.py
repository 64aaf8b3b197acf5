"""Loops of whole-array steps on CUDA against `jax.lax`: `python -m benchmarks.gpu_loops`.

We get plain Python. JAX gets the same step, in its own loops. The data is on the device.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fusion_mlir as fm
from benchmarks import markdown, timing


def diffuse(xp, u):
    return (0.25 * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)),)


def recur(xp, h, w):
    return xp.tanh(h @ w + 0.1), w


def oscillate(xp, x, v):
    v = v - 0.01 * xp.sin(x)
    return x + 0.01 * v, v


def power_step(xp, x, a):
    y = a @ x
    return y / xp.sqrt(y @ y), a


def relax(xp, u):
    return (0.97 * diffuse(xp, u)[0],)


def counted(step, count):
    def ours(*state):
        for _ in range(count):
            state = step(np, *state)
        return state[0]

    return ours, lambda *state: lax.fori_loop(0, count, lambda _, s: step(jnp, *s), state)[0]


def until_small(step):
    def ours(*state):
        while np.abs(state[0]).max() > 1e-3:
            state = step(np, *state)
        return state[0]

    def goes_on(state):
        return jnp.abs(state[0]).max() > 1e-3

    return ours, lambda *state: lax.while_loop(goes_on, lambda s: step(jnp, *s), state)[0]


PROGRAMS = {
    "Diffusion, 4,000², 100 steps": (counted(diffuse, 100), [(4000, 4000)]),
    "Diffusion, 300², 1,000 steps": (counted(diffuse, 1000), [(300, 300)]),
    "Recurrent layer, 64 by 512, 500 steps": (counted(recur, 500), [(64, 512), (512, 512)]),
    "100,000 pendulums, 1,000 steps": (counted(oscillate, 1000), [(100_000,)] * 2),
    "Power iteration, 4,000², 100 steps": (counted(power_step, 100), [(4000,), (4000, 4000)]),
    "Relaxation to a tolerance, 2,000²": (until_small(relax), [(2000, 2000)]),
    "Relaxation to a tolerance, 200²": (until_small(relax), [(200, 200)]),
}


def _finished(function, arguments):
    result = function(*arguments)
    fm.sync()
    return result


def measure(ours, theirs, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.random(shape, np.float32) for shape in shapes]
    arrays[1:] = [each / len(each) for each in arrays[1:]]
    tensors, jitted = [fm.asarray(each, device="cuda") for each in arrays], jax.jit(theirs)
    on_device = [jnp.asarray(each) for each in arrays]
    calls = {
        "ours": functools.partial(_finished, fm.jit(ours, device="cuda"), tensors),
        "JAX": lambda: jitted(*on_device).block_until_ready(),
    }
    timing.check("ours", calls["ours"](), timing.arrays_of(calls["JAX"]()), 1e-3)
    return timing.race(calls)


def main():
    jax.config.update("jax_default_matmul_precision", "highest")
    print(markdown.header("Program", "JAX, ms", "Ours, ms", "Speed over JAX"))
    ratios = []
    for name, (functions, shapes) in PROGRAMS.items():
        seconds = measure(*functions, shapes)
        ratios.append(seconds["JAX"] / seconds["ours"])
        times = (markdown.milliseconds(seconds[each]) for each in ("JAX", "ours"))
        print(markdown.row(name, *times, f"{ratios[-1]:.2f}"), flush=True)
    print(markdown.summary(ratios))


if __name__ == "__main__":
    main()
