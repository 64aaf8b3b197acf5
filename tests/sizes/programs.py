"""Functions whose sizes depend on the data, and inputs for them.

Each takes floats `x`, a mask `m`, small integers `k` and a matrix `a`, all of one length.
"""

import numpy as np

import fusion_mlir as fm

SPECS = [("n",), "f8"], [("n",), "?"], [("n",), "i8"], [("n", 3), "f8"]


def recorded(program):
    return fm.record(program, *(fm.TensorSpec(*spec) for spec in SPECS))


def samples(length=9):
    """Masks that select some, none, all and one, with integers that vary as much."""
    rng = np.random.default_rng(length)
    masks = [rng.random(length) < share for share in (0.5, 0, 1, 0.7)]
    for mask, high in zip([*masks, np.arange(length) == 2], (5, 1, length, 3, 4), strict=True):
        x = rng.integers(-8, 9, length) / 2
        yield x, mask, rng.integers(0, high, length), rng.integers(-2, 3, (length, 3)) / 2


def masks(x, m, k, a):
    return x[m], k[m] * x[m], a[m], a.T[:, m], a[a > 0], np.compress(m, k), np.extract(a < 0, a)


def positions(x, m, k, a):
    return np.flatnonzero(m), np.nonzero(a), np.where(m), np.argwhere(a > 0), a[np.ix_(m, [2, 0])]


def further_work(x, m, k, a):
    kept = x[m]
    ranked = np.sort(kept) * np.arange(len(kept))
    joined = np.concatenate([kept, x[~m], [1.0]])
    return (
        ranked,
        np.diff(kept),
        kept.cumsum()[::-2],
        joined,
        a[m].T @ a[m],
        kept[:2],
        kept[k[m] * 0],
    )


def two_axes(x, m, k, a):
    return (
        x[m][:, None] - x[x > 0],
        a[m] @ a[m].T,
        x[m][x[m] > 0],
        np.delete(x, k),
        np.roll(x[m], 2),
    )


def lengths(x, m, k, a):
    count = len(x[m])
    return (
        count,
        a[m].shape,
        a[m].size + 1,
        count / len(x),
        x * count,
        x[: count - 1],
        np.ones(count),
    )


def distinct(x, m, k, a):
    with_nans = np.where(m, x, np.nan)
    return np.unique(k, True, True, True), np.unique(with_nans), np.unique(a, return_inverse=True)


def distinct_rows(x, m, k, a):
    return np.unique(a > 0, True, True, True, axis=0), np.unique_counts(k[m]), np.unique(k).sum()


def set_operations(x, m, k, a):
    other = k[:4] + 2
    shared = np.intersect1d(k, other, return_indices=True)
    return np.union1d(k, other), shared, np.setdiff1d(k, other), np.setxor1d(k, other)


def unbounded(x, m, k, a):
    return np.bincount(k), np.bincount(k, x), np.bincount(k[m]), np.repeat(a, k, 0), x.repeat(k[0])


def segments(x, m, k, a):
    starts = np.flatnonzero(m)
    totals = np.add.reduceat(k, starts), np.maximum.reduceat(a, starts[::-1])
    return totals, np.insert(x, starts, x[m] * 2), np.arange(m.any())


def repeated_values(x, m, k, a):
    """There may be none, and then nothing is written."""
    np.putmask(x, k > 1, x[m] + 1)
    np.put(k, np.arange(len(k))[::2], k[m])
    a.flat[a.ravel() > 0] = x[m]
    return x, k, a


def folds(x, m, k, a):
    halved, z = x.copy(), (x + 1j * k)[m]
    np.divide.at(halved, k[m], 2.0 ** k[m])
    running = np.subtract.accumulate(a[m]), np.maximum.accumulate(z)
    return halved, running, np.gcd.reduce(k[m]), np.subtract.reduce(x[m], initial=1)


def shapes(x, m, k, a):
    filled = np.zeros(m.sum())
    filled[:] = x[m]
    ranges = np.arange(k.argmax()), np.arange(k[0], k[1] * 3, 2), np.arange(x[0], x[1], 0.75)
    return filled, *ranges, np.full((k[2], k[3]), 2), np.tile(x[:2], k[4])


def slices(x, m, k, a):
    start, stop = k[0], k[1] + 3
    product = x[start:stop] * x[k[start:stop]]
    return (
        product,
        x[: m.sum()] + 1,
        a[start - 4 :, ::-1] * 2,
        x[stop:start:-2] + 0,
        -np.trim_zeros(k),
    )


def writes(x, m, k, a):
    x[m] = np.sort(x[m])
    x[k[0] : k[1] + 2] += 1
    a[1][: k[2]] = 7
    a[m, 0] = np.arange(len(k[m]))
    k[: m.sum()] = np.flatnonzero(m)
    return x.sum()


def writes_before_growing(x, m, k, a):
    x += 1
    a[0] *= 2
    repeated = np.repeat(x, k * 9)
    k += 1
    return repeated


def sparse_rows(x, m, k, a):
    starts, y = np.sort(k), np.zeros(len(k) - 1)
    for i in range(len(y)):
        y[i] = (x[starts[i] : starts[i + 1]] * a[k[starts[i] : starts[i + 1]], 0]).sum()
        x[starts[i] : starts[i + 1]] += 1
    return y


def packed(x, m, k, a):
    out, count = np.empty(len(x)), 0
    for i in range(len(x)):
        if m[i]:
            out[count] = x[i]
            count += 1
    return out[:count], np.arange(count)


def selections_in_loops(x, m, k, a):
    kept, total = x[m], 0.0
    for i in range(len(x)):
        kept[:1] += 1
        total += np.repeat(x[i : i + 1], k[i] * 3).sum() + (np.flatnonzero(k == i) * 2)[::2].sum()
    for each in k[m]:
        total += each
    return kept, total


PROGRAMS = [
    masks, positions, further_work, two_axes, lengths, distinct, distinct_rows, set_operations,
    unbounded, shapes, slices, writes, writes_before_growing, sparse_rows, packed,
    selections_in_loops, folds, segments, repeated_values,
]  # fmt: skip
