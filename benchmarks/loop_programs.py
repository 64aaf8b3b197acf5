"""Programs with loops, as a scientist writes them. NumPy, Numba and `fm.jit` get the same source.

Each has a function that makes its arguments, at a `scale` of 1 for timing and less for tests.
"""

import math

import numpy as np

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register


def _count(full, scale, power=1.0):
    return max(int(full * scale**power), 12)


def _signal(rng, scale, full=1_000_000):
    return rng.standard_normal(_count(full, scale))


def _dominant(rng, n):
    a = rng.standard_normal((n, n))
    return a @ a.T / n + 2 * np.eye(n)


def _sparse(rng, n, per_row):
    starts = np.r_[0, np.cumsum(rng.integers(0, 2 * per_row, n))]
    return rng.standard_normal(starts[-1]), rng.integers(0, n, starts[-1]), starts


@program(lambda rng, scale: (_signal(rng, scale), 0.1))
def moving_average(x, alpha):
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = alpha * x[i] + (1 - alpha) * y[i - 1]
    return y


@program(
    lambda rng, scale: (np.array([0.2, 0.4, 0.2]), np.array([1, -0.4, 0.2]), _signal(rng, scale))
)
def biquad(b, a, x):
    y = np.zeros(len(x))
    z1 = z2 = 0.0
    for i, sample in enumerate(x):
        out = b[0] * sample + z1
        z1 = b[1] * sample - a[1] * out + z2
        z2 = b[2] * sample - a[2] * out
        y[i] = out
    return y


@program(lambda rng, scale: (_signal(rng, scale, 500_000), 1e-3, 0.1))
def kalman(readings, drift, noise):
    estimate, variance = 0.0, 1.0
    estimates = np.zeros_like(readings)
    for k in range(readings.size):
        variance += drift
        gain = variance / (variance + noise)
        estimate += gain * (readings[k] - estimate)
        variance *= 1 - gain
        estimates[k] = estimate
    return estimates


@program(lambda rng, scale: tuple(rng.integers(0, 4, (2, _count(1000, scale, 0.5)))))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


@program(lambda rng, scale: (rng.integers(1, 60, 200), rng.random(200), _count(5000, scale)))
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for item in range(len(weights)):
        for room in range(capacity, weights[item] - 1, -1):
            best[room] = max(best[room], best[room - weights[item]] + values[item])
    return best[capacity]


@program(lambda rng, scale: (rng.random((_count(150, scale, 1 / 3),) * 2),))
def shortest_paths(lengths):
    distance = lengths.copy()
    n = len(distance)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                through = distance[i, k] + distance[k, j]
                if through < distance[i, j]:
                    distance[i, j] = through
    return distance


@program(lambda rng, scale: (rng.random((32, 32)), rng.random((_count(2000, scale), 32))))
def viterbi(transitions, emissions):
    steps, states = emissions.shape
    score = emissions[0].copy()
    back = np.zeros((steps, states), np.int64)
    for t in range(1, steps):
        new = np.empty(states)
        for state in range(states):
            candidates = score + transitions[:, state]
            back[t, state] = np.argmax(candidates)
            new[state] = candidates[back[t, state]] + emissions[t, state]
        score = new
    path = np.zeros(steps, np.int64)
    path[-1] = np.argmax(score)
    for t in range(steps - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path


@program(lambda rng, scale: (_dominant(rng, _count(300, scale, 1 / 3)),))
def cholesky(a):
    n = len(a)
    lower = np.zeros_like(a)
    for i in range(n):
        for j in range(i):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
        lower[i, i] = np.sqrt(a[i, i] - np.dot(lower[i, :i], lower[i, :i]))
    return lower


@program(lambda rng, scale: (rng.standard_normal((_count(300, scale, 1 / 3),) * 2),))
def lu_with_pivots(matrix):
    a = matrix.copy()
    n = a.shape[0]
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            row = a[k].copy()
            a[k] = a[pivot]
            a[pivot] = row
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a


@program(lambda rng, scale: (_dominant(rng, n := _count(1500, scale, 0.5)), rng.random(n)))
def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@program(lambda rng, scale: tuple(rng.random((4, _count(500_000, scale))) + np.c_[[0, 3, 0, 0]]))
def tridiagonal_solve(below, diagonal, above, b):
    n = len(b)
    c, d = np.empty(n), np.empty(n)
    c[0], d[0] = above[0] / diagonal[0], b[0] / diagonal[0]
    for i in range(1, n):
        scale = diagonal[i] - below[i] * c[i - 1]
        c[i] = above[i] / scale
        d[i] = (b[i] - below[i] * d[i - 1]) / scale
    for i in range(n - 2, -1, -1):
        d[i] -= c[i] * d[i + 1]
    return d


@program(lambda rng, scale: (*_sparse(rng, n := _count(50_000, scale), 20), rng.random(n)))
def sparse_product(values, columns, starts, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y


@program(lambda rng, scale: (*_sparse(rng, n := _count(20_000, scale), 50), rng.random(n)))
def sparse_product_by_rows(values, columns, starts, x):
    y = np.empty(starts.size - 1)
    for row in range(starts.size - 1):
        first, end = starts[row], starts[row + 1]
        y[row] = values[first:end] @ x[columns[first:end]]
    return y


@program(lambda rng, scale: (rng.random((_count(200, scale, 0.5),) * 2), 20))
def gauss_seidel(grid, sweeps):
    u = grid.copy()
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@program(lambda rng, scale: (rng.random((_count(300, scale, 0.5),) * 2), 21))
def jacobi_by_elements(grid, sweeps):
    old, new = grid.copy(), grid.copy()
    for _ in range(sweeps):
        for i in range(1, old.shape[0] - 1):
            for j in range(1, old.shape[1] - 1):
                new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])
        old, new = new, old
    return old


@program(lambda rng, scale: (rng.random(_count(2000, scale)), 2000))
def wave(start, steps):
    u, before = start.copy(), start.copy()
    for _ in range(steps):
        after = np.zeros_like(u)
        after[1:-1] = 2 * u[1:-1] - before[1:-1] + 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        before, u = u, after
    return u


@program(lambda rng, scale: (_dominant(rng, n := _count(400, scale, 0.5)), rng.random(n), 1e-10))
def conjugate_gradients(a, b, tolerance):
    x = np.zeros_like(b)
    r = b - a @ x
    p = r.copy()
    squared = r @ r
    for _ in range(10 * len(b)):
        q = a @ p
        step = squared / (p @ q)
        x += step * p
        r -= step * q
        new = r @ r
        if np.sqrt(new) < tolerance:
            break
        p = r + (new / squared) * p
        squared = new
    return x


@program(lambda rng, scale: (rng.random((_count(64, scale, 0.25),) * 2), 1e-5))
def poisson(source, tolerance):
    u = np.zeros_like(source)
    change, sweeps = 1.0, 0
    while change > tolerance:
        old = u.copy()
        around = old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]
        u[1:-1, 1:-1] = 0.25 * (around + 1e-3 * source[1:-1, 1:-1])
        change = np.abs(u - old).max()
        sweeps += 1
    return u, sweeps


@program(lambda rng, scale: (rng.random(n := _count(200_000, scale)) * 6, rng.random(n) * 0.8))
def kepler(mean_anomaly, eccentricity):
    anomaly = np.empty_like(mean_anomaly)
    for i in range(len(anomaly)):
        m, e = mean_anomaly[i], eccentricity[i]
        guess, step = m + 0.0, 1.0
        while abs(step) > 1e-12:
            step = (guess - e * math.sin(guess) - m) / (1 - e * math.cos(guess))
            guess -= step
        anomaly[i] = guess
    return anomaly


@program(lambda rng, scale: (np.array([1.0, 0.0]), 1e-3, _count(50_000, scale)))
def runge_kutta(start, dt, steps):
    def slope(y):
        return np.array([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]])

    path = np.empty((steps + 1, 2))
    path[0] = y = start
    for i in range(steps):
        k1 = slope(y)
        k2 = slope(y + 0.5 * dt * k1)
        k3 = slope(y + 0.5 * dt * k2)
        k4 = slope(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[i + 1] = y
    return path


@program(lambda rng, scale: (1.0, 1e-4, _count(1_000_000, scale)))
def pendulum(angle, dt, steps):
    speed = 0.0
    for _ in range(steps):
        speed -= dt * math.sin(angle)
        angle += dt * speed
    return angle, speed


@program(lambda rng, scale: (np.array([10.0, 5.0]), 2000 * scale, 1e-5))
def adaptive_steps(start, end, tolerance):
    prey, hunters = start[0], start[1]
    t, dt, taken = 0.0, 0.01, 0
    while t < end:
        dt = min(dt, end - t)
        a, b = prey * (1.1 - 0.4 * hunters), hunters * (0.1 * prey - 0.4)
        p, h = prey + dt * a, hunters + dt * b
        c, d = p * (1.1 - 0.4 * h), h * (0.1 * p - 0.4)
        error = 0.5 * dt * max(abs(c - a), abs(d - b))
        if error <= tolerance:
            t += dt
            prey += 0.5 * dt * (a + c)
            hunters += 0.5 * dt * (b + d)
            taken += 1
        dt *= min(2.0, max(0.2, 0.9 * math.sqrt(tolerance / (error + 1e-30))))
    return prey, hunters, taken


@program(lambda rng, scale: (np.random.default_rng(1), _count(500_000, scale)))
def monte_carlo(rng, samples):
    inside = 0
    for _ in range(samples):
        x, y = rng.random(), rng.random()
        if x * x + y * y <= 1:
            inside += 1
    return 4 * inside / samples


@program(lambda rng, scale: (rng.random((_count(50, scale), 64, 64)), 0.4))
def ising(noise, beta):
    sweeps, n, _ = noise.shape
    spins = np.ones((n, n))
    for sweep in range(sweeps):
        for i in range(n):
            for j in range(n):
                around = (
                    spins[(i + 1) % n, j]
                    + spins[i - 1, j]
                    + spins[i, (j + 1) % n]
                    + spins[i, j - 1]
                )
                energy = 2 * spins[i, j] * around
                if energy <= 0 or noise[sweep, i, j] < np.exp(-beta * energy):
                    spins[i, j] *= -1
    return spins


@program(
    lambda rng, scale: (
        np.linspace(-2, 1, n := _count(300, scale, 0.5)),
        np.linspace(-1, 1, n),
        100,
    )
)
def mandelbrot(xs, ys, limit):
    escape = np.zeros((len(ys), len(xs)), np.int32)
    for i, cy in enumerate(ys):
        for j, cx in enumerate(xs):
            x = y = 0.0
            for n in range(limit):
                if x * x + y * y > 4:
                    escape[i, j] = n
                    break
                x, y = x * x - y * y + cx, 2 * x * y + cy
    return escape


@program(lambda rng, scale: (rng.random((_count(500, scale, 0.5), 3)),))
def pair_forces(positions):
    forces = np.zeros_like(positions)
    for i in range(len(positions)):
        for j in range(i + 1, len(positions)):
            apart = positions[i] - positions[j]
            pull = apart / (np.sum(apart**2) + 0.01) ** 1.5
            forces[i] -= pull
            forces[j] += pull
    return forces
