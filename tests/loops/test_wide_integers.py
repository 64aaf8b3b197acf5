"""Python's ints beyond 2**53, divided and compared with floats in compiled code."""

import numpy as np
import pytest

import fusion_mlir as fm

EDGES = [0, 1, -1, 3, 2**53, 2**53 + 1, -(2**53) - 1, 2**57 - 1, 2**57, 2**63 - 1, -(2**63)]


def integers(rng, count):
    return rng.integers(-(2**63), 2**63, count) >> rng.choice([0, 0, 1, 5, 8, 20, 40, 60], count)


def near_ties(rng, count):
    """Quotients that lie at, or just beside, the middle of two floats."""
    for _ in range(count):
        middle, divisor = 2 * int(rng.integers(2**52, 2**53)) + 1, int(abs(integers(rng, 1)[0])) + 1
        product = middle * divisor
        yield (product >> max(product.bit_length() - 62, 0)) + int(rng.integers(-1, 2)), divisor


def assert_same_bits(function, *arrays):
    assert fm.jit(function)(*arrays).tobytes() == function(*arrays).tobytes()


def test_a_quotient_is_rounded_once():
    def quotients(a, b):
        out = np.zeros((len(a), 3))
        for i in range(len(a)):
            n, d = int(a[i]), int(b[i])
            out[i, 0], out[i, 1], out[i, 2] = n / d, n / 10**9, n / 2**40
        return out

    rng = np.random.default_rng(0)
    pairs = [(n, d) for n in EDGES for d in EDGES]
    pairs += [*zip(integers(rng, 5000), integers(rng, 5000), strict=True), *near_ties(rng, 5000)]
    assert_same_bits(quotients, *np.array([(n, d) for n, d in pairs if d]).T)


@pytest.mark.thorough
def test_a_quotient_of_elements_outside_a_loop():
    a = np.array([2**53 + 1, 3])
    assert_same_bits(lambda a: np.ones(2) * (int(a[0]) / int(a[1])), a)


@pytest.mark.thorough
def test_an_int_is_compared_with_a_float_exactly():
    def orders(a, b):
        out = np.zeros((len(a), 7), bool)
        for i in range(len(a)):
            n, x = int(a[i]), float(b[i])
            out[i, 0], out[i, 1], out[i, 2], out[i, 3] = n < x, n == x, x <= n, n > 2.0**53
            out[i, 4], out[i, 5], out[i, 6] = x < 2**53 + 1, n != complex(x), n >= 0.5
        return out

    a = np.tile([*EDGES, *integers(np.random.default_rng(1), 1000)], 6).reshape(6, -1)
    b = a.astype(float)
    b[1], b[2] = np.nextafter(b[1], np.inf), np.nextafter(b[2], -np.inf)
    b[3:] = [[np.nan], [np.inf], [-np.inf]]
    assert_same_bits(orders, a.ravel(), b.ravel())


def test_an_int_that_shares_a_variable_with_a_float_is_not_rounded():
    def records(k):
        best, count = 0.0, 0
        for each in k:
            if int(each) > best:
                best, count = int(each), count + 1
        return count

    jitted = fm.jit(records)
    assert jitted(np.full(20, 2**60)) == 1
    with pytest.warns(fm.NotCompiledWarning, match="does not fit"):
        assert jitted(np.full(20, 2**53 + 1)) == 1
