"""Whole programs as a scientist writes them, each with a function that makes its arguments.

JAX runs the same source on `jax.numpy`, unless `FOR_JAX` has a version with its own loops.
"""

import numpy as np
import scipy.linalg
import scipy.special

from examples.kalman import kalman_filter, problem

FOR_JAX = {}


def mixture_fit(x, weights, means, covariances):
    """Ten steps of expectation and maximisation for a mixture of Gaussians."""
    for _ in range(10):
        weights, means, covariances, likelihood = _mixture_step(x, weights, means, covariances)
    return weights, means, covariances, likelihood


def _mixture_step(x, weights, means, covariances):
    count, dimensions = x.shape
    factors = np.linalg.cholesky(covariances)
    whitened = np.linalg.solve(factors, x.T - means[:, :, None])
    log_det = 2 * np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
    offsets = np.log(weights) - 0.5 * (log_det + dimensions * np.log(2 * np.pi))
    joint = offsets[:, None] - 0.5 * (whitened**2).sum(axis=1)
    total = scipy.special.logsumexp(joint, axis=0)
    shares = np.exp(joint - total)
    mass = shares.sum(axis=1)
    means = shares @ x / mass[:, None]
    centred = x - means[:, None, :]
    covariances = (shares[:, :, None] * centred).transpose(0, 2, 1) @ centred / mass[:, None, None]
    return mass / count, means, covariances + 1e-6 * np.eye(dimensions), total.mean()


def _mixture(rng, count=20_000, components=8, dimensions=6):
    centres = 3 * rng.normal(size=(components, dimensions))
    x = centres[rng.integers(components, size=count)] + rng.normal(size=(count, dimensions))
    covariances = np.tile(np.eye(dimensions), (components, 1, 1))
    return x, np.full(components, 1 / components), x[:components].copy(), covariances


def gaussian_process(x, y, candidates, length, noise):
    """The posterior, the log evidence and the expected improvement at each candidate."""

    def kernel(a, b):
        r = np.sqrt(3 * ((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1)) / length
        return (1 + r) * np.exp(-r)

    factor = np.linalg.cholesky(kernel(x, x) + noise * np.eye(len(x)))
    weights = scipy.linalg.cho_solve((factor, True), y)
    cross = kernel(x, candidates)
    mean = weights @ cross
    deviation = np.sqrt(1 - (scipy.linalg.solve_triangular(factor, cross, lower=True) ** 2).sum(0))
    evidence = -0.5 * y @ weights - np.log(np.diag(factor)).sum()
    z = (mean - y.max()) / deviation
    gain = deviation * (z * scipy.special.ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return mean, deviation, evidence, gain


def _process(rng, count=600, candidates=1000, dimensions=3):
    x = rng.uniform(-2, 2, (count, dimensions))
    y = np.sin(x).sum(axis=1) + 0.1 * rng.normal(size=count)
    return x, y, rng.uniform(-2, 2, (candidates, dimensions)), 1.5, 0.01


def _kalman_for_jax(readings, motion, sensor, motion_noise, sensor_noise):
    import jax
    import jax.numpy as jnp

    def step(carried, reading):
        state, covariance, likelihood = carried
        state, covariance = motion @ state, motion @ covariance @ motion.T + motion_noise
        surprise, spread = reading - sensor @ state, sensor @ covariance @ sensor.T + sensor_noise
        gain = jnp.linalg.solve(spread, sensor @ covariance).T
        distance = surprise @ jnp.linalg.solve(spread, surprise)
        likelihood -= 0.5 * (distance + jnp.linalg.slogdet(2 * np.pi * spread)[1])
        state = state + gain @ surprise
        return (state, covariance - gain @ spread @ gain.T, likelihood), state

    start = jnp.zeros(len(motion)), jnp.eye(len(motion)), 0.0
    (_, _, likelihood), states = jax.lax.scan(step, start, readings)
    return states, likelihood


FOR_JAX[kalman_filter] = _kalman_for_jax

PROGRAMS = {
    "kalman_filter": (kalman_filter, lambda rng: problem()),
    "mixture_fit": (mixture_fit, _mixture),
    "gaussian_process": (gaussian_process, _process),
}
