"""Each CPU schedule against NumPy, at sizes around its vector and tile widths.

Inputs are small whole numbers wherever that makes every order of summation exact, and they lie
against unmapped pages, so that a read outside one ends the process.
"""

import ctypes
import mmap
import warnings

import attrs
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.compiler.driver import build_program
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.targets import Options
from tests.codegen.graphs import whole_numbers
from tests.tiers import exhaustive, thorough, tiered

HOST = targets.host_cpu()
# AVX-512's and NEON's widths and tiles, in instructions that this processor has.
WIDE = attrs.evolve(HOST, vector_bytes=64, vector_registers=32)
NARROW = attrs.evolve(HOST, vector_bytes=16, vector_registers=32)


def fenced(array, *, at_end):
    """A copy of `array` whose first or last byte is next to a page that cannot be read."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def maps(x, bias, other):
    return x * bias + 1, x[::-1, ::-1] - x, x[:, ::2] * 2, x + other.T, other.T.astype(np.int8)


def movements(x, y):
    joined = np.concatenate([x, y * 2, x[:, ::-1]], axis=1)
    stacked = np.stack([x, y, x + y], axis=-1) * x[0, 0]
    return np.pad(x, ((1, 2), (3, 1)), constant_values=7), joined, stacked, np.roll(x, 1, 0) + y


def reductions(x):
    return x.sum(1), x.max(0), (x * x).sum(), x.argmin(1), x.argmax(0), x.argmax(), (x > 3).any(1)


def dependent_reductions(x):
    return softmax(x), softmax(x * 2, 0), x.var(), x - x.mean(1, keepdims=True), x.var(0)


def scans(x):
    return x.cumsum(1), x.cumsum(0), np.maximum.accumulate(x.reshape(-1))


def contractions(x, y, z, bias):
    distances = ((x[:, None, :] - z[None, :, :]) ** 2).sum(-1)
    return np.maximum(x @ y + bias, 0), x @ z.T, (y.T * 2) @ x.T, x[:1] @ y, x @ y[:, :1], distances


def symmetric_products(x):
    twice, halves = x * 2, x[: len(x) // 2 * 2].reshape(2, len(x) // 2, x.shape[1])
    lopsided = (x + 1) @ (x + 1).T + x[:, 0]
    return x @ x.T * 3, twice.T @ twice, halves @ halves.mT, lopsided, x @ x[::-1].T


def attention(query, key, value, mask):
    return softmax(query @ key.swapaxes(1, 2) * 0.125 + mask) @ value


def indexing(x, y):
    rows, columns = (np.abs(y[:, 0]).astype(int) % n for n in x.shape)
    added, assigned = x * 2, x + 1
    np.add.at(added, rows, y)
    assigned[:, columns] = y[:, 0]
    return x[rows], x[:, columns], x[rows].sum(0), added, assigned


def counts(x):
    places = np.abs(x * 7 + x[::-1]).astype(np.int32).ravel()
    largest = np.full(40, -9)
    np.maximum.at(largest, places, np.arange(x.size) % 1001 - 500)
    return np.bincount(places, minlength=33), largest, np.count_nonzero(x > 0, axis=1)


def masks(x):
    rows = x[:, 0] > 2
    kept = x[rows]
    return kept.sum(0), kept.sum(), (x * 2)[x > 3], np.flatnonzero(x < 4), x[rows]


def updates(x):
    grid = x * 2
    grid[0] = 5
    grid[-1] = grid[0] + grid[-1, ::-1]
    before = grid + 0
    grid[:, 0] = grid[:, -1]
    return grid, before


def reshaped_products(x, w):
    shapes = (-1,), (len(x), -1), (-1, w.shape[-1])
    products = [((x + n) @ w).reshape(shape) for n, shape in enumerate(shapes)]
    return tuple(y + np.arange(y.shape[-1], dtype=y.dtype) for y in products)


def windows(x):
    padded = np.pad(x, 1, constant_values=-9)
    cells = sliding_window_view(padded, (3, 3))
    return cells.max((2, 3)), cells[::2, ::2].sum((2, 3))


# For each function, its arguments' shapes by the names of their sizes, and the sizes to try.
MATRICES = [
    (67, 131),
    (1, 1),
    (3, 2),
    (2, 33),
    (16, 64),
    (17, 7),
    (1030, 3),
    (5, 70_001),
    (1031, 1029),
]
PROGRAMS = {
    maps: (["mn", "n", "nm"], MATRICES),
    movements: (["mn", "mn"], MATRICES),
    reductions: (["mn"], MATRICES),
    dependent_reductions: (["mn"], MATRICES),
    scans: (["mn"], [*MATRICES, (40_001, 70)]),
    indexing: (["mn", "mn"], MATRICES),
    counts: (["mn"], MATRICES),
    masks: (["mn"], MATRICES),
    updates: (["mn"], [(300, 301), (2, 2), (1031, 129)]),
    windows: (["mn"], MATRICES),
    contractions: (
        ["mk", "kn", "nk", "n"],
        [
            (67, 1300, 83),
            (1, 1, 1),
            (6, 16, 16),
            (7, 3, 17),
            (5, 65, 4),
            (130, 257, 300),
            (4, 1500, 1030),
            (41, 5003, 39),
            (17, 1100, 1301),
            (300, 20, 1100),
            (1, 2050, 4100),
        ],
    ),
    reshaped_products: (["bmk", "bkn"], [(3, 37, 20, 45), (1, 1, 1, 1), (2, 3, 70, 300)]),
    symmetric_products: (["mk"], [(301, 140), (2, 3), (140, 1300), (1100, 131)]),
    attention: (
        ["bmd", "bnd", "bne", "n"],
        [(3, 37, 20, 45, 24), (1, 1, 1, 1, 1), (2, 6, 8, 530, 5)],
    ),
}


def letters(function):
    return dict.fromkeys("".join(PROGRAMS[function][0]))


def arguments(function, sizes, dtype):
    by_letter = dict(zip(letters(function), sizes, strict=True))
    shapes = [[by_letter[letter] for letter in shape] for shape in PROGRAMS[function][0]]
    return [whole_numbers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def compiled(graph, target):
    executable = Executable(build_program(graph, Options(target)), get_device("cpu"))
    return bind(executable, graph.constants, ["an index is out of range"] * len(graph.operations))


def check(function, bound, arrays):
    inexact = function in (dependent_reductions, attention)
    expected = function(*(array.astype(np.float64) if inexact else array for array in arrays))
    expected = expected if isinstance(expected, tuple) else [expected]
    for at_end in (False, True):
        results = bound.arrays([fenced(array, at_end=at_end) for array in arrays], {})
        for result, wanted in zip(results, expected, strict=True):
            if inexact:
                np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)
            else:
                np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("function", tiered([reductions], PROGRAMS))
@pytest.mark.parametrize(
    "target", [pytest.param(HOST, id="host"), pytest.param(WIDE, id="wide", marks=exhaustive)]
)
def test_symbolic_sizes(function, target):
    shapes, cases = PROGRAMS[function]
    graph = fm.record(function, *(fm.TensorSpec(tuple(shape), "float32") for shape in shapes))
    bound = compiled(graph, target)
    for sizes in cases:
        check(function, bound, arguments(function, sizes, np.float32))


def static_cases():
    def case(function, sizes, target, dtype, marks):
        name = f"{function.__name__}-{sizes}"
        return pytest.param(function, sizes, target, dtype, id=name, marks=marks)

    slow = contractions, symmetric_products, masks
    others = [(WIDE, np.float32), (NARROW, np.float64), (HOST, np.float32), (HOST, np.float64)]
    if targets.runs_here(targets.X86_64):
        others += [(targets.X86_64, np.float32)]
    if targets.runs_here(targets.AVX2):
        others[2] = (targets.AVX2, np.float32)
    for offset, (function, (_, [first, *rest])) in enumerate(PROGRAMS.items()):
        # `reshaped_products` is the quick check of the contraction schedule.
        yield case(function, first, HOST, np.float32, thorough if function in slow else ())
        in_ci = rest[-1], rest[offset % len(rest)]
        for number, sizes in enumerate(rest, offset):
            target, dtype = others[number % len(others)]
            yield case(function, sizes, target, dtype, thorough if sizes in in_ci else exhaustive)


@pytest.mark.parametrize(("function", "sizes", "target", "dtype"), list(static_cases()))
def test_static_sizes(function, sizes, target, dtype):
    arrays = arguments(function, sizes, dtype)
    check(function, compiled(fm.record(function, *arrays), target), arrays)


@pytest.mark.parametrize(
    "target",
    tiered(thorough=[targets.NEON], exhaustive=[targets.AVX512]),
    ids=lambda target: target.name,
)
def test_every_schedule_compiles_for_other_processors(target):
    def everything(*arrays):
        left = iter(arrays)
        return [f(*(next(left) for _ in shapes)) for f, (shapes, _) in PROGRAMS.items()]

    arrays = [a for f, (_, cases) in PROGRAMS.items() for a in arguments(f, cases[0], np.float32)]
    graph = fm.record(everything, *arrays)
    schedules = {kernel.schedule for kernel in fm.explain(graph, target=target.name).kernels}
    assert {"map", "transpose", "row_reduction", "scan", "scatter", "attention"} <= schedules
    assert build_program(graph, Options(target)).code


@pytest.mark.parametrize(
    "dtype", tiered(thorough=[np.int8, np.int64, np.float16], exhaustive=[np.int32])
)
def test_matmul_in_other_dtypes_with_packed_weights(dtype):
    x, weight = whole_numbers((13, 70), dtype, 0), whole_numbers((45, 70), dtype, 1)
    held = fm.asarray(weight)
    results = fm.jit(lambda x: (x @ held.T, x[:1] @ held.T, x @ x.T))(x)
    for result, wanted in zip(results, (x @ weight.T, x[:1] @ weight.T, x @ x.T), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@thorough
@pytest.mark.parametrize("rows", [49, 101, "rows"])
def test_few_rows_meet_large_packed_weights(rows):
    weight = whole_numbers((1100, 301), np.float32, 1)
    held = fm.asarray(weight)
    bound = compiled(
        fm.record(lambda x: x @ held + 1, fm.TensorSpec((rows, 1100), "float32")), HOST
    )
    for count in (1, 7, 96, 97, 200) if rows == "rows" else [rows]:
        x = whole_numbers((count, 1100), np.float32, 0)
        [result] = bound.arrays([fenced(x, at_end=True)], {})
        np.testing.assert_array_equal(result, x @ weight + 1, strict=True)


@thorough
@pytest.mark.parametrize(("shape", "stride"), [((2, 35, 9, 7), 1), ((1, 6, 11, 40), 2)])
def test_depthwise_convolutions_in_either_layout(shape, stride):
    channels = shape[1]
    x = whole_numbers(shape, np.float32, 0)
    mixing = whole_numbers((channels, channels, 3, 3), np.float32, 1)
    filters = whole_numbers((2 * channels, 1, 3, 5), np.float32, 2)

    def ours(x, mixing, filters):
        inputs = x, fm.ops.conv2d(x, mixing, padding=1)
        return [
            fm.ops.conv2d(y, filters, stride=stride, padding=2, groups=channels) for y in inputs
        ]

    def cells(x, padding, kernel):
        padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        return sliding_window_view(padded, kernel, axis=(2, 3))

    mixed = np.einsum("nchwij,ocij->nohw", cells(x, 1, (3, 3)), mixing)
    for result, y in zip(fm.jit(ours)(x, mixing, filters), (x, mixed), strict=True):
        patches = cells(y.repeat(2, axis=1), 2, (3, 5))[:, :, ::stride, ::stride]
        np.testing.assert_array_equal(result, np.einsum("nchwij,cij->nchw", patches, filters[:, 0]))


@thorough
def test_long_sums_lose_no_precision():
    x = np.full(10_000_000, 0.1, np.float32)

    def sums(x):
        columns = x.reshape(-1, 8)
        return x.sum(), x.reshape(100, -1).sum(1), columns.sum(0), x.reshape(-1, 500).sum(0)

    for result, wanted in zip(fm.jit(sums)(x), sums(x.astype(np.float64)), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6)


@thorough
@pytest.mark.parametrize("shape", [(301, 5, 203), ("a", "b", "c")], ids=str)
def test_long_variances_over_axes_that_do_not_merge(shape):
    def spreads(x):
        odd = x[:, ::2, 1:]
        return ((odd - odd.mean()) ** 2).sum(), x.transpose(2, 0, 1).var(axis=(0, 1))

    bound = compiled(fm.record(spreads, fm.TensorSpec(shape, "float64")), HOST)
    for sizes in [shape] if shape[0] != "a" else [(301, 5, 203), (2, 3, 40_001), (900, 3, 1)]:
        x = np.random.default_rng(0).normal(1000, 1, sizes)
        with warnings.catch_warnings(action="ignore"):
            expected = spreads(x)
        for result, wanted in zip(bound.arrays([x], {}), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-11)


@thorough
@pytest.mark.parametrize(("rows", "width"), [(5, 1001), (700, 83), (30_000, 70), (3, 9001)])
def test_scattered_rows_are_added_in_order(rows, width):
    def added(start, places, x):
        totals = start.copy()
        np.add.at(totals, places, x)
        return totals

    rng = np.random.default_rng(0)
    start, x = (rng.standard_normal((n, width), np.float32) for n in (rows, 2003))
    places = rng.integers(-rows, rows, len(x))
    np.testing.assert_array_equal(fm.jit(added)(start, places, x), added(start, places, x))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (softmax, (20, 300_000)),
        (lambda x: x.cumsum(1), (8, 1_000_000)),
        (lambda x: x.cumsum(0), (300_000, 24)),
        (lambda x: x.sum(0), (1_000_000, 5)),
        (lambda x: np.sin(np.exp(np.tanh(x)) ** x) ** np.arctan(x), (600_000,)),
        (np.sort, (400_000,)),
        (lambda x: np.bincount(x.astype(int), minlength=100), (2_000_000,)),
    ],
)
def test_a_millisecond_of_work_has_32_workgroups(function, shape):
    kernels = fm.explain(fm.record(function, fm.TensorSpec(shape, "float32"))).kernels
    assert min(k.workgroups for k in kernels if k.bytes_moved > 1 << 20) >= 32


def test_sums_overflow_and_extrema_find_the_first_nan_or_tie():
    x = np.zeros((4, 100_003), np.float32)
    x[0, [70_000, 99_999]] = np.nan
    x[1, [5, 100_002]] = 3e38
    x[2] = -np.inf
    x[3, [33_000, 66_000]] = -1

    def extrema(x):
        return x.sum(1), x.max(1), x.argmax(1), x.argmin(1), x.argmax(), x.argmax(0), x.min(0)

    with np.errstate(over="ignore", invalid="ignore"):
        expected = extrema(x)
    for result, wanted in zip(fm.jit(extrema)(x), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
