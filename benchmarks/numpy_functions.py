"""Times every function of docs/numpy.md under `jit` against NumPy, and prints the worst first.

The arrays' shape and dtype come from the seed. A call that takes NumPy under a millisecond, as a
view does, is left out.
"""

import argparse
import functools
import inspect
import multiprocessing
import pkgutil
import random
import statistics
import sys
import timeit

import numpy as np

import fusion_mlir as fm
from benchmarks import timing
from fusion_mlir.frontends.numpy import FUNCTIONS, UFUNCS

_MIN_SECONDS = 1e-3

# A parameter's name says which array it gets: see `_arrays`. These suit most functions.
_USUAL_CALLS = (
    lambda f, x: f(x),
    lambda f, x, y: f(x, y),
    lambda f, i: f(i),
    lambda f, i, j: f(i, j),
    lambda f, x, j: f(x, j),
)
_CALLS = {
    "concatenate stack vstack hstack column_stack dstack block": lambda f, x, y: f([x, y]),
    "matmul dot": lambda f, x, y: f(x, y.T),
    "multi_dot": lambda f, x, y: f([x, y.T, x]),
    "matrix_power": lambda f, x: f(x[: min(x.shape), : min(x.shape)] / len(x), 3),
    "einsum": lambda f, x, y: f("ij,ij->i", x, y),
    "matvec": lambda f, x, row: f(x, row),
    "vecmat": lambda f, x, row: f(row, x.T),
    "outer meshgrid": lambda f, row: f(row, row),
    "kron": lambda f, x: f(x, x[:2, :2]),
    "cross": lambda f, x, y: f(*(a.ravel()[: a.size // 3 * 3].reshape(-1, 3) for a in (x, y))),
    "diag diagflat": lambda f, row: f(row),
    "asfortranarray": lambda f, x: f(x).copy(order="F"),
    "vander": lambda f, v: f(v, 4),
    "zeros ones": lambda f, x: f(x.shape, x.dtype) + x,
    "full": lambda f, x: f(x.shape, 2, x.dtype) + x,
    "full_like": lambda f, x: f(x, 2),
    "arange": lambda f, v: f(v.size) + v,
    "linspace logspace": lambda f, v: f(0, 1, v.size) + v,
    "eye tri": lambda f, x: f(*x.shape) + x,
    "identity": lambda f, row: f(row.size) + row,
    "indices": lambda f, x: f(x.shape) + x,
    "astype": lambda f, x: f(x * 100, np.int32),
    "where": lambda f, mask, x, y: f(mask, x, y),
    "select": lambda f, mask, x, y: f([mask, x < y], [x, y]),
    "choose": lambda f, j, x, y: f(j % 2, [x, y]),
    "clip": lambda f, x: f(x, 0.25, 0.75),
    "polyval": lambda f, x, row: f(row[:6], x),
    "insert": lambda f, x: f(x, 3, 0.0, axis=1),
    "delete": lambda f, x: f(x, 3, axis=1),
    "tile repeat roll pad": lambda f, x: f(x, 2),
    "resize": lambda f, x: f(x, (len(x) + 5, x.shape[1] + 3)),
    "take": lambda f, row, i: f(row, i),
    "take_along_axis": lambda f, x, i: f(x, i, 1),
    "put": lambda f, x, i, y: (f(z := x.copy(), i, y), z)[1],
    "put_along_axis": lambda f, x, i, y: (f(z := x.copy(), i, y, 1), z)[1],
    "copyto": lambda f, x, y, mask: (f(z := x.copy(), y, where=mask), z)[1],
    "putmask place": lambda f, x, mask: (f(z := x.copy(), mask, 2.0), z)[1],
    "fill_diagonal": lambda f, x: (f(z := x.copy(), 2.0), z)[1],
    "unravel_index": lambda f, i: f(i, (1000, 1000)),
    "ravel_multi_index": lambda f, i, j: f((i, j), (1 << 20, 32)),
    "nonzero argwhere flatnonzero": lambda f, mask: f(mask),
    "compress extract": lambda f, mask, v: f(mask.ravel(), v).sum(),
    "any all": lambda f, x: f(x > 0, axis=0),
    "diag_indices_from": lambda f, x: f(x[: min(x.shape), : min(x.shape)]),
    "cumulative_sum cumulative_prod": lambda f, x: f(x, axis=1),
    "partition": lambda f, x: f(x, 5)[:, 5],
    "argpartition": lambda f, x: np.take_along_axis(x, f(x, 5)[:, 5:6], 1),
    "argsort": lambda f, x: np.take_along_axis(x, f(x), 1),
    "lexsort": lambda f, i, j: f((i.ravel(), j.ravel())),
    "searchsorted": lambda f, row, x: f(np.sort(row), x),
    "digitize": lambda f, x, row: f(x, np.sort(row)),
    "interp": lambda f, x, row: f(x, np.sort(row), row),
    "isin": lambda f, i, j: f(i, j[0]),
    "quantile nanquantile percentile nanpercentile": lambda f, x: f(x, 0.3, axis=1),
    "convolve correlate": lambda f, v, row: f(v, row[:15], "same"),
    "bincount": lambda f, j: f(j.ravel(), minlength=32),
    "fftfreq rfftfreq": lambda f, v: f(v.size) + v[0],
    "cholesky cond det eigvalsh inv matrix_rank pinv slogdet svdvals": lambda f, square: f(square),
    "solve": lambda f, square: f(square, square[:, :8]),
    "lstsq": lambda f, square: f(square[:, ::2], square[:, 1])[0],
    "tensorinv": lambda f, square: f(square, 1),
    "tensorsolve": lambda f, square: f(square, square[0]),
    # The signs of these factors are arbitrary.
    "qr eigh svd": lambda f, square: [abs(factor).sum() for factor in f(square)],
    "polyfit": lambda f, x, y: f(x[:100].ravel(), y[:100].ravel(), 3),
    "histogram2d": lambda f, x, y: f(x.ravel(), y.ravel()),
}
_CALL_OF = {name: call for names, call in _CALLS.items() for name in names.split()}


@functools.cache
def _arrays(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    shape = rows, columns = draw.randrange(500, 2500), draw.randrange(500, 2500)
    x, y = rng.uniform(0.01, 1, (2, rows, columns)).astype(draw.choice(["float32", "float64"]))
    i, j = rng.integers(columns, size=shape), rng.integers(1, 32, shape)
    side = draw.randrange(150, 400)
    square = (np.cov(x[:side]) + np.diag(np.linspace(0.5, 1.5, side))).astype(x.dtype)
    found = {"x": x, "y": y, "i": i, "j": j, "v": x.ravel(), "row": y[0], "mask": x < y}
    return found | {"square": square}


def _bound(call, function, arrays):
    """The call as a function of its arrays alone, and those."""
    _, *names = inspect.signature(call).parameters
    return functools.partial(call, function), [arrays[name] for name in names]


def _numpy_call(name, arrays):
    """The first call that NumPy accepts, if there is one."""
    function = pkgutil.resolve_name(name.replace("np.", "numpy.", 1))
    if (call := _CALL_OF.get(name.rpartition(".")[2])) is not None:
        return _bound(call, function, arrays)
    small = {key: array[:2, :2] if array.ndim == 2 else array for key, array in arrays.items()}
    for call in _USUAL_CALLS:
        try:
            bound, arguments = _bound(call, function, small)
            # An ufunc would take a spare array for its output.
            if len(arguments) == getattr(function, "nin", len(arguments)):
                bound(*arguments)
                return _bound(call, function, arrays)
        except (TypeError, ValueError, IndexError):
            continue
    return None


def _check(got, wanted):
    if not np.array_equal(got, wanted):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3 * scale)


def _calls(name, seed):
    """Ours and NumPy's, or None if NumPy needs no large array."""
    if (found := _numpy_call(name, _arrays(seed))) is None:
        return None
    function, arguments = found
    return [functools.partial(each, *arguments) for each in (fm.jit(function), function)]


@np.errstate(all="ignore")
def prepare(name, seed):
    """Compiles into the disk cache. Gives whether the call is worth timing, or why it is wrong."""
    calls = _calls(name, seed)
    if not calls or min(timeit.repeat(calls[1], number=1, repeat=2)) < _MIN_SECONDS:
        return False
    try:
        for got, wanted in zip(*(timing.arrays_of(call()) for call in calls), strict=True):
            _check(got, wanted)
    except (fm.FusionError, fm.NotCompiledWarning, AssertionError) as error:
        return " ".join(str(error).split())[:200]
    return True


@np.errstate(all="ignore")
def measure(name, seed):
    """Our seconds and NumPy's."""
    ours, theirs = _calls(name, seed)
    ours()
    return tuple(timing.race({"ours": ours, "theirs": theirs}, timing.BRIEF).values())


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.numpy_functions", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of functions' names")
    options = parser.parse_args()
    names = sorted({*UFUNCS, *(entry.name for entry in FUNCTIONS.values())})
    names = [name for name in names if any(part in name for part in options.only)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        outcomes = pool.starmap(prepare, [(name, options.seed) for name in names], chunksize=1)
    failures = {name: x for name, x in zip(names, outcomes, strict=True) if isinstance(x, str)}
    checked = [name for name, outcome in zip(names, outcomes, strict=True) if outcome is True]
    times = {name: measure(name, options.seed) for name in checked}
    speeds = {name: pair[1] / pair[0] for name, pair in times.items() if pair[1] >= _MIN_SECONDS}
    left_out = [name for name in names if name not in speeds and name not in failures]
    x = _arrays(options.seed)["x"]
    print(f"{x.dtype} arrays of shape {x.shape}\n")
    print("| Function | Ours, ms | NumPy, ms | Speed |\n|---|--:|--:|--:|")
    for name in sorted(speeds, key=speeds.get):
        ours, theirs = (f"{seconds * 1e3:#.3g}" for seconds in times[name])
        print(f"| `{name}` | {ours} | {theirs} | {speeds[name]:.2f} |")
    if speeds:
        print(f"\nGeometric mean {statistics.geometric_mean(speeds.values()):.2f}.")
    print(f"\nLeft out: {', '.join(left_out) or 'none'}.")
    for name, reason in failures.items():
        print(f"\n{name} failed: {reason}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
