"""Maps, stencils, reductions, scans, sorts, gathers and scatters."""

import numpy
from numba import prange

from benchmarks import workloads
from benchmarks.sweep.cases import Array, Case


def bias_gelu(draw):
    shape, dtype = draw.matrix(), draw.floats()
    return Case(
        [Array(shape, dtype), Array(shape[1:], dtype)],
        lambda np, x, bias: workloads.gelu(np, x + bias),
        lambda torch, x, bias: torch.nn.functional.gelu(x + bias),
        is_symbolic=draw.is_symbolic(),
    )


def damped_wave(draw):
    def loops(t, phase):
        return numpy.exp(-t * t) * numpy.sin(t * 3 + phase)

    return Case(
        [Array((draw.elements(),), draw.wide_floats())] * 2,
        lambda np, t, phase: np.exp(-t * t) * np.sin(t * 3 + phase),
        numba=loops,
    )


def integer_hash(draw):
    def loops(x):
        result = numpy.empty_like(x)
        for i in prange(len(x)):
            result[i] = (x[i] ^ (x[i] >> 3)) * 31 + (x[i] & 7)
        return result

    return Case(
        [Array((draw.elements(),), draw.choice(["uint8", "int32", "int64"]), high=100)],
        lambda _, x: (x ^ (x >> 3)) * 31 + (x & 7),
        numba=loops,
        is_symbolic=draw.is_symbolic(),
    )


def transposed_add(draw):
    shape, dtype = draw.matrix(), draw.floats()
    return Case([Array(shape, dtype), Array(shape[::-1], dtype)], lambda _, x, y: x + y.T)


def five_points(draw):
    def loops(u):
        result = numpy.empty((u.shape[0] - 2, u.shape[1] - 2), u.dtype)
        for i in prange(result.shape[0]):
            for j in range(result.shape[1]):
                around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
                result[i, j] = 0.2 * (u[i + 1, j + 1] + around)
        return result

    arrays = [Array(draw.matrix(16), draw.floats())]
    return Case(arrays, workloads.stencil, numba=loops, is_symbolic=draw.is_symbolic())


def weighted_window(draw):
    side, dtype = draw.choice([3, 3, 5]), draw.wide_floats()

    def formula(_, u, weights):
        height, width = (n - side + 1 for n in u.shape)
        taps = [(i, j) for i in range(side) for j in range(side)]
        return sum(u[i : i + height, j : j + width] * weights[i, j] for i, j in taps)

    return Case([Array(draw.matrix(16), dtype), Array((side, side), dtype)], formula)


def convolve(draw):
    dtype, taps = draw.wide_floats(), draw.size(3, 64) | 1

    def with_torch(torch, x, kernel):
        return torch.conv1d(x[None], kernel.flip(0)[None, None], padding=taps // 2)[0]

    arrays = [Array((draw.elements() // 2,), dtype), Array((taps,), dtype)]
    return Case(arrays, lambda np, x, kernel: np.convolve(x, kernel, "same"), with_torch)


def softmax(draw):
    return Case(
        [Array(draw.matrix(), draw.floats())],
        workloads.softmax,
        lambda _, x: x.softmax(-1),
        is_symbolic=draw.is_symbolic(),
    )


def layer_norm(draw):
    shape, dtype = draw.matrix(16), draw.floats()
    arrays = [Array(shape, dtype), *[Array(shape[1:], dtype)] * 2]
    return Case(arrays, workloads.layer_norm, workloads.torch_layer_norm)


def column_moments(draw):
    return Case(
        [Array(draw.matrix(), draw.wide_floats(), high=9)],
        lambda _, x: (x.mean(axis=0), x.var(axis=0)),
        lambda torch, x: torch.var_mean(x, 0, correction=0)[::-1],
        is_symbolic=draw.is_symbolic(),
    )


def squared_error(draw):
    def loops(x, y):
        total = 0.0
        for i in prange(len(x)):
            total += (x[i] - y[i]) ** 2
        return total

    arrays = [Array((draw.elements(),), draw.wide_floats())] * 2
    return Case(arrays, lambda _, x, y: ((x - y) ** 2).sum(), numba=loops)


def middle_axis(draw):
    rows, inner = draw.matrix(2, 1024)
    middle = draw.size(2, min(rows, 1024))
    return Case(
        [Array((rows // middle, middle, inner), draw.floats())],
        lambda np, x: np.amax(x * x, 1),
        is_symbolic=draw.is_symbolic(),
    )


def argmax(draw):
    axis = draw.randrange(2)
    arrays = [Array(draw.matrix(), draw.choice(["float32", "int32"]), high=1 << 20)]
    return Case(arrays, lambda _, x: x.argmax(axis), is_exact=True)


def correlation(draw):
    def formula(np, x, y):
        x, y = x - x.mean(), x + y - (x + y).mean()
        return (x * y).sum() / np.sqrt((x * x).sum() * (y * y).sum())

    return Case([Array((draw.elements(),), draw.wide_floats())] * 2, formula)


def nearest_centre(draw):
    def loops(points, centres):
        labels = numpy.zeros(len(points), numpy.int64)
        for i in prange(len(points)):
            least = numpy.inf
            for j in range(len(centres)):
                distance = 0.0
                for k in range(points.shape[1]):
                    distance += (points[i, k] - centres[j, k]) ** 2
                if distance < least:
                    labels[i], least = j, distance
        return labels

    features, centres = draw.size(2, 64), draw.size(3, 64)
    shapes = (draw.elements() // 4 // features, features), (centres, features)
    return Case(
        [Array(shape, "float32", high=64) for shape in shapes],
        lambda _, points, centres: ((points[:, None] - centres) ** 2).sum(-1).argmin(1),
        numba=loops,
        is_exact=True,
    )


def cumsum(axis):
    def make(draw):
        shape = (draw.elements(),) if axis is None else draw.matrix()
        arrays = [Array(shape, draw.choice(["float32", "float64", "int64"]), high=3)]
        return Case(arrays, lambda _, x: x.cumsum(axis or 0), is_symbolic=draw.is_symbolic())

    return make


def _keys(draw, shape):
    dtype = draw.choice(["float32", "float32", "float64", "int32"])
    return [Array(shape, dtype, high=1 << 30 if dtype == "int32" else None)]


def _sorted(draw, shape):
    return Case(
        _keys(draw, shape),
        lambda np, x: np.sort(x, axis=-1),
        lambda _, x: x.sort().values,
        is_symbolic=draw.is_symbolic(),
        is_exact=True,
    )


def argsort(draw):
    rows, length = draw.matrix(8, 1 << 20)
    return Case(
        _keys(draw, (rows // 4, length)),
        lambda np, x: np.argsort(x, axis=-1, stable=True),
        lambda _, x: x.argsort(stable=True),
        is_exact=True,
    )


def median(draw):
    rows, length = draw.matrix(8)
    return Case(
        [Array((rows // 4, length | 1), draw.wide_floats())],
        lambda np, x: np.median(x, axis=1),
        lambda _, x: x.median(1).values,
    )


def embedding_sum(draw):
    width, bag, words = draw.size(8, 512), draw.size(2, 64), draw.size(1000, 100_000)
    bags = max(draw.elements() // (width * bag), 1)
    return Case(
        [Array((words, width), draw.floats()), Array((bags, bag), "int64", high=words)],
        lambda _, table, ids: table[ids].sum(axis=1),
        lambda torch, table, ids: torch.nn.functional.embedding_bag(ids, table, mode="sum"),
    )


def lookup(draw):
    def loops(table, places):
        return table[places] * 2

    length = draw.size(256, 1 << 22)
    arrays = [Array((length,), draw.floats()), Array((draw.elements() // 2,), "int64", high=length)]
    return Case(arrays, lambda _, table, places: table[places] * 2, numba=loops)


def segment_sum(draw):
    (rows, width), segments, dtype = draw.matrix(2, 256), draw.size(16, 50_000), draw.wide_floats()

    def loops(start, places, x):
        totals = start.copy()
        for i in range(len(x)):
            for j in range(x.shape[1]):
                totals[places[i], j] += x[i, j]
        return totals

    return Case(
        [
            Array((segments, width), dtype),
            Array((rows,), "int64", high=segments),
            Array((rows, width), dtype),
        ],
        lambda np, start, places, x: np.added_at(start, places, x),
        lambda _, start, places, x: start.index_add(0, places, x),
        numba=loops,
    )


def histogram(draw):
    bins = draw.size(4, 1 << 16)
    return Case(
        [Array((draw.elements(),), "int32", high=bins)],
        lambda np, x: np.bincount(x, minlength=bins),
        lambda torch, x: torch.bincount(x, minlength=bins),
    )


FAMILIES = {
    "map": {
        "bias + GELU": bias_gelu,
        "damped wave": damped_wave,
        "integer hash": integer_hash,
        "transposed add": transposed_add,
    },
    "stencil": {"5 points": five_points, "weighted window": weighted_window, "convolve": convolve},
    "reduction": {
        "softmax": softmax,
        "layer norm": layer_norm,
        "column moments": column_moments,
        "squared error": squared_error,
        "middle axis": middle_axis,
        "argmax": argmax,
        "correlation": correlation,
        "nearest centre": nearest_centre,
    },
    "scan": {"whole cumsum": cumsum(None), "column cumsum": cumsum(0), "row cumsum": cumsum(1)},
    "indexing": {
        "embedding + sum": embedding_sum,
        "lookup": lookup,
        "segment sum": segment_sum,
        "histogram": histogram,
    },
    "sort": {
        "whole sort": lambda draw: _sorted(draw, (draw.elements() // 4,)),
        "row sort": lambda draw: _sorted(draw, draw.matrix(8, 4096)),
        "argsort": argsort,
        "median": median,
    },
}
