"""The heat equation on a plate with one hot edge, by explicit time steps in place."""

import numpy as np
from comparison import compare

DIFFUSIVITY = 1.1e-4  # Copper, in m²/s.


def diffuse(u, dx, dt, steps=10):
    for _ in range(steps):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        u[1:-1, 1:-1] += DIFFUSIVITY * dt / dx**2 * laplacian
    return u.mean()


def problem(n=1000):
    u = np.full((n, n), 20.0)
    u[0, :] = 100.0
    dx = 0.1 / n
    return u, dx, 0.2 * dx**2 / DIFFUSIVITY


if __name__ == "__main__":
    print(f"mean temperature: {compare(diffuse, problem(), steps=10):.4f} °C")
