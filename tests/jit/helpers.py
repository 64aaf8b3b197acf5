"""What the tests of `fm.jit` share. Most use the graph of `X * number`, which compiles once."""

import contextlib
import copy
from unittest import mock

import numpy as np

import fusion_mlir as fm
from fusion_mlir.tracing import running

X = np.array([1.0, 2.0])


def assert_same(found, expected):
    """Equal in nesting, types, dtypes and values."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert found == expected


class Both:
    """Calls a function with and without `jit`, and compares results and arguments afterwards."""

    def __init__(self, function):
        self.function, self.jitted = function, fm.jit(function)

    def __call__(self, *args, **kwargs):
        copies = copy.deepcopy((args, kwargs))
        with np.errstate(all="ignore"):
            expected = self.function(*copies[0], **copies[1])
        found = self.jitted(*args, **kwargs)
        assert_same(found, expected)
        for pair in zip(args, copies[0], strict=True):
            if isinstance(pair[0], np.ndarray | list | dict):
                assert_same(*pair)
        return found


@contextlib.contextmanager
def tracing_exactly(count):
    with mock.patch.object(running, "attempt", wraps=running.attempt) as attempt:
        yield
    assert attempt.call_count == count


@contextlib.contextmanager
def compiling_at_most(count):
    before = fm.stats()
    yield
    after = fm.stats()
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= count
