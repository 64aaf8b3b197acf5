"""A Kalman filter that tracks a point in space from noisy positions."""

import time

import numpy as np

import fusion_mlir as fm


def kalman_filter(readings, motion, sensor, motion_noise, sensor_noise):
    """The filtered states, and the log-likelihood of the readings."""
    state, covariance = np.zeros(len(motion)), np.eye(len(motion))
    states, likelihood = np.empty((len(readings), len(motion))), 0.0
    for t, reading in enumerate(readings):
        state = motion @ state
        covariance = motion @ covariance @ motion.T + motion_noise
        surprise = reading - sensor @ state
        spread = sensor @ covariance @ sensor.T + sensor_noise
        gain = np.linalg.solve(spread, sensor @ covariance).T
        distance = surprise @ np.linalg.solve(spread, surprise)
        likelihood -= 0.5 * (distance + np.linalg.slogdet(2 * np.pi * spread).logabsdet)
        state = state + gain @ surprise
        covariance = covariance - gain @ spread @ gain.T
        states[t] = state
    return states, likelihood


def problem(steps=2000, interval=0.1):
    """The state is a position and a velocity, which random forces change."""
    rng = np.random.default_rng(0)
    path = np.cumsum(np.cumsum(rng.normal(size=(steps, 3)), axis=0), axis=0) * interval**2
    motion = np.eye(6) + interval * np.eye(6, k=3)
    motion_noise = np.diag(np.repeat([interval**4, interval**2], 3))
    return path + rng.normal(size=path.shape), motion, np.eye(3, 6), motion_noise, np.eye(3)


def main(steps=2000):
    arguments, fast = problem(steps), fm.jit(kalman_filter)
    fast(*arguments)  # The first call compiles.
    results = []
    for name, version in (("NumPy", kalman_filter), ("fm.jit", fast)):
        start = time.perf_counter()
        results.append(version(*arguments))
        seconds = time.perf_counter() - start
        print(f"{name}: {seconds * 1e3:.1f} ms, log-likelihood {results[-1][1]:.3f}")
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


if __name__ == "__main__":
    main()
