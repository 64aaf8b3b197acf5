"""Maps that stack several values, whose short axis is unrolled and whose stores interleave."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests.codegen.graphs import whole_numbers
from tests.codegen.test_schedules import fenced
from tests.tiers import tiered


def stacked(x, count, axis):
    leaves, shared = [], x * x + 3
    for number in tuple(range(count)):  # Unrolled, unlike a range.
        leaves.append(shared := shared * x + number)
    return np.stack(leaves, axis)


@pytest.mark.parametrize(
    ("dtype", "counts", "length"),
    tiered(
        [(np.int32, (2, 3), "n")],
        [(np.float64, (2, 5, 8, 12), "n"), (np.int8, (2, 7, 16), 67), (np.float16, (2, 3), 5)],
    ),
)
def test_stacks_of_any_length_stay_within_their_buffers(dtype, counts, length):
    def stacks(x, pairs):
        parts = pairs[:, 0] - pairs[::-1, 1], pairs.ravel()[1:-1:2].sum()
        return [*(stacked(x + n, n, axis) for n in counts for axis in (0, -1)), *parts]

    specs = fm.TensorSpec((length,), dtype), fm.TensorSpec((length, 2), dtype)
    compiled = fm.compile(fm.record(stacks, *specs))
    for n in (1, 7, 16, 33, 1000) if length == "n" else (length,):
        arrays = [whole_numbers(shape, dtype, low=-3, high=1) for shape in ((n,), (n, 2))]
        for at_end in (False, True):
            found = compiled(*(fenced(x, at_end=at_end) for x in arrays))
            for ours, theirs in zip(found, stacks(*arrays), strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_shared_work_is_neither_repeated_nor_stored():
    x = np.ones(1 << 16)
    [kernel] = fm.explain(lambda x: stacked(np.exp(x), 12, -1), x).kernels
    assert kernel.bytes_moved == 13 * x.nbytes


@pytest.mark.parametrize("target", tiered(["cpu"], ["cuda", "vulkan"]))
def test_each_pass_of_a_transform_is_one_kernel(target):
    def power(z):
        return np.fft.fft(z * 2).real ** 2

    report = fm.explain(power, np.ones((4, 4096), complex), target=target)
    assert len(report.kernels) == 3


def test_a_stack_reads_an_argument_before_it_is_overwritten():
    def update(x):
        rows = stacked(x[0], 6, 0)
        x[0] = 1
        late = np.stack([*(row * row + 1 for row in x[1:]), x[0]])
        x[2] = 5
        return rows + late

    x = whole_numbers((6, 40), np.int64)
    copy = x.copy()
    np.testing.assert_array_equal(fm.jit(update)(x), update(copy))
    np.testing.assert_array_equal(x, copy)


def test_a_stack_of_many_arrays_keeps_to_the_limit_on_buffers():
    arrays = [np.full(8, float(n)) for n in range(40)]
    report = fm.explain(lambda *xs: np.stack([np.exp(x) for x in xs]), *arrays, target="cuda")
    assert len(report.kernels) > 2
