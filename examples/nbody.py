"""A star cluster under its own gravity, by leapfrog steps."""

import numpy as np
from comparison import compare

G = 1.0
SOFTENING = 0.05


def acceleration(position, mass):
    offset = position[None, :, :] - position[:, None, :]
    distance_squared = (offset**2).sum(axis=-1) + SOFTENING**2
    pull = mass / (distance_squared * np.sqrt(distance_squared))
    return G * (offset * pull[:, :, None]).sum(axis=1)


def leapfrog(position, velocity, mass, dt):
    position += 0.5 * dt * velocity
    velocity += dt * acceleration(position, mass)
    position += 0.5 * dt * velocity
    return 0.5 * np.sum(mass * (velocity**2).sum(axis=1))


def problem(n=1500):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 3)), 0.3 * rng.normal(size=(n, 3)), np.full(n, 1 / n), 0.01


if __name__ == "__main__":
    print(f"kinetic energy: {compare(leapfrog, problem(), steps=10):.6f}")
