"""The element-wise primitives that must give NumPy's bits, in every dtype."""

import functools
import itertools

import numpy as np
import pytest
from ml_dtypes import finfo

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import BOOL, FLOATS
from fusion_mlir.ir.primitives import MATHS, REAL_PRIMITIVES, Family
from fusion_mlir.ir.values import Value, elementwise
from tests.numerics.accuracy import random_bits, special_values
from tests.numerics.variants import HOST, VARIANTS, Cases, Variant, any_subnormal, each_variant
from tests.reference import evaluate
from tests.tiers import tiered

COUNT = 2**16 + 5  # Every 16-bit value and every pair of 8-bit ones, and no whole vector.


@functools.cache
def operands(dtype):
    rng = np.random.default_rng(1)
    if dtype == BOOL:
        return rng.random(COUNT) < 0.5, rng.random(COUNT) < 0.5
    every = np.arange(COUNT).astype(np.uint16)
    if dtype.itemsize == 1:
        return tuple(part.astype(dtype) for part in (every, every >> 8))
    edges = edge_values(dtype)
    x, y = np.array(list(itertools.product(edges, edges)), dtype).T
    with np.errstate(all="ignore"):
        if dtype.itemsize == 2:
            x = np.concatenate([x, rng.permutation(every[: 2**16]).view(dtype)])
        else:
            x = np.concatenate([x, mixed_values(rng, dtype, 2**16)])
        return x, np.concatenate([y, mixed_values(rng, dtype, 2**16)])


def edge_values(dtype):
    if dtype in FLOATS:
        limits = [2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64)] + [65504, 65520, 2.0**-25]
        with np.errstate(all="ignore"):
            at = np.array([*limits, *(-limit for limit in limits)]).astype(dtype)
        near = [(at.view(dtypes.signed_like(dtype)) + step).view(dtype) for step in (-1, 0, 1)]
        return np.concatenate([special_values(dtype), *near])
    info = np.iinfo(dtype)
    numbers = [*range(-3, 4), info.bits - 1, info.bits, info.bits + 1, -info.bits, 256]
    numbers += [info.min, info.min + 1, info.max - 1, info.max]
    return np.array([n for n in numbers if info.min <= n <= info.max], dtype)


def mixed_values(rng, dtype, count):
    """Random bits, ordinary numbers, and ties for each narrower float with their neighbours."""
    bits, signed = 8 * dtype.itemsize, dtypes.signed_like(dtype)
    if dtype in FLOATS:
        ordinary = (rng.standard_normal(count) * 2.0 ** rng.integers(-26, 26, count)).astype(dtype)
        length = finfo(dtype).nmant
        cut = np.maximum(length - rng.choice([3, 8, 11, 24], count), 0).astype(signed)
        ties = (ordinary.view(signed) >> cut | 1) << cut
    else:
        ordinary = random_bits(rng, dtype, count) >> rng.integers(0, bits, count).astype(dtype)
        length = rng.choice([8, 11, 24], count)
        odd = rng.integers(1 << length, 2 << length) | 1
        ties = (odd << rng.integers(0, np.maximum(bits - length, 1))).astype(signed)
    ties = (ties + rng.integers(-1, 2, count).astype(signed)).view(dtype)
    sources = np.stack([random_bits(rng, dtype, count), ordinary, ties])
    return sources[rng.integers(3, size=count), np.arange(count)]


def add_primitives(cases, dtype):
    x, y = operands(dtype)
    for name, primitive in REAL_PRIMITIVES.items():
        if primitive.family is not Family.ELEMENTWISE or primitive.attributes or name == "select":
            continue
        if dtype in primitive.operands["x"].allowed and not (dtype in FLOATS and name in MATHS):
            arrays = (x, y)[: len(primitive.operands)]
            cases.add(f"{name} {dtype}", functools.partial(elementwise, name), *arrays)
    cases.add(f"select {dtype}", lambda x, y: elementwise("select", x <= y, y, x), x, y)


def add_conversions(cases, dtype):
    x, _ = operands(dtype)
    for other in (other for other in dtypes.ALL if other != dtype):
        cases.add(f"cast {dtype} {other}", functools.partial(Value.astype, dtype=other), x)
        if BOOL not in (dtype, other) and dtype.itemsize == other.itemsize:
            cases.add(f"bitcast {dtype} {other}", functools.partial(Value.bitcast, dtype=other), x)


def add_constants(cases, dtype):
    """A constant operand gets code of its own."""
    x, _ = operands(dtype)
    if dtype in FLOATS:
        choices = {"max": (0, np.nan), "min": (1.5,), "div": (0.5, 3), "rem": (3,)}
    else:
        top = dtypes.highest(dtype)
        divisors = (0, 7, top, *((-1, -7) if dtype in dtypes.SIGNED else ()))
        choices = {"div": divisors, "rem": divisors, "pow": (0, 5, divisors[-1])}
        choices |= {"shl": (3, 64), "shr": (3, 64)}
    for name, numbers in choices.items():
        for n in dict.fromkeys(numbers):
            cases.add(f"{name} {dtype} by {n}", lambda x, f=name, n=n: elementwise(f, x, n), x)


def add_chains(cases, dtype):
    """Each step must be rounded in its own type, whatever comes next."""
    x, y = operands(dtype)
    cases.add(f"multiply, add {dtype}", lambda x, y: x * y + y, x, y)
    cases.add(f"multiply, negate, subtract {dtype}", lambda x, y: y - -(x * x), x, y)
    cases.add(f"add, subtract {dtype}", lambda x, y: (x + y) - y, x, y)
    cases.add(f"add constants {dtype}", lambda x: (x + 100) + 27, x)
    if dtype in FLOATS:
        cases.add(f"double, subtract {dtype}", lambda x, y: x / 0.5 - y, x, y)
        for half in (half for half in dtypes.HALVES if half != dtype):
            cases.add(f"via {half} {dtype}", lambda x, h=half: x.astype(h).astype(dtype), x)


def all_cases(kinds):
    cases = Cases()
    for dtype in kinds:
        add_primitives(cases, dtype)
        add_conversions(cases, dtype)
        if dtype != BOOL:
            add_constants(cases, dtype)
            add_chains(cases, dtype)
    return cases


def mismatches(label, found, expected, arrays, variant):
    unsigned = dtypes.unsigned_like(expected.dtype)
    wrong = found.view(unsigned) != expected.view(unsigned)
    with np.errstate(all="ignore"):
        if expected.dtype in FLOATS:
            wrong &= ~(np.isnan(found) & np.isnan(expected))
        if label.startswith(("max", "min")):  # NumPy's choice between 0.0 and -0.0 varies.
            wrong &= found != expected
        if label.startswith("bitcast") and arrays[0].dtype in dtypes.HALVES:
            wrong &= ~np.isnan(arrays[0])
        if variant.may_flush:
            floats = [x for x in (*arrays, expected) if x.dtype in FLOATS]
            if label.startswith("multiply"):
                floats += [arrays[0] * x for x in arrays if x.dtype in FLOATS]
            for array in floats:
                wrong &= ~any_subnormal(dtypes.BFLOAT16 if "via b" in label else array.dtype, array)
    return np.flatnonzero(wrong)


GROUPS = {
    "float32": [dtypes.FLOAT32],
    "narrow": [dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT8],
    "wide": [dtypes.FLOAT64, dtypes.INT64],
    "signed": [dtypes.INT16, dtypes.INT32],
    "unsigned": [BOOL, *dtypes.UNSIGNED],
}


@pytest.mark.parametrize(
    ("variant", "group"),
    tiered(
        [(HOST, "float32")],
        [*itertools.product([HOST], GROUPS), *itertools.product(VARIANTS, ["float32", "narrow"])],
        itertools.product(VARIANTS, GROUPS),
    ),
    ids=str,
)
def test_results_are_numpys_bits(variant, group):
    cases = all_cases(GROUPS[group])
    results = variant.run(cases.graph, cases.inputs)
    faults = []
    for label, expected in evaluate(cases.graph, cases.inputs).items():
        found, arrays = results[label], cases.operands[label]
        assert found.dtype == expected.dtype, label
        wrong = mismatches(label, found, expected, arrays, variant)
        for i in wrong[:1]:
            given = [x[i] for x in arrays]
            faults.append(
                f"{label}: {len(wrong)} wrong; {given} gave {found[i]}, not {expected[i]}"
            )
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("variant", tiered([HOST], [Variant(HOST.target, portable=True)]), ids=str)
def test_results_with_equal_bits_stay_apart(variant):
    x = np.arange(5, dtype=np.int32)
    cases = Cases()
    cases.add("before", lambda x: x + 7, x)
    cases.add("signed", lambda x: x * x, x)
    cases.add("unsigned", lambda x: (x * x).astype(dtypes.UINT32), x)
    cases.add("zero", lambda x: x / 0, x)
    cases.add("zero again", lambda x: elementwise("rem", x, 0), x)
    cases.add("after", lambda x: x - 1, x)
    results = variant.run(cases.graph, cases.inputs)
    np.testing.assert_array_equal(
        list(results.values()), [x + 7, x * x, x * x, 0 * x, 0 * x, x - 1]
    )


@each_variant
def test_any_nonzero_byte_is_true(variant):
    stored = np.arange(256, dtype=np.uint8)
    x, y = stored.view(BOOL), stored[::-1].copy().view(BOOL)
    cases = Cases()
    cases.add("cast", lambda x: x.astype(dtypes.UINT8), x)
    cases.add("not", lambda x: ~x, x)
    cases.add("and", lambda x, y: x & y, x, y)
    results = variant.run(cases.graph, cases.inputs)
    found = {name: result.view(np.uint8).tolist() for name, result in results.items()}
    assert found == {"cast": [0] + [1] * 255, "not": [1] + [0] * 255, "and": [0] + [1] * 254 + [0]}
