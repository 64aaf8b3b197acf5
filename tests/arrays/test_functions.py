"""NumPy's functions, indexing and writes on Tensors, against NumPy itself."""

import pytest

import fusion_mlir as fm
from tests.arrays import harness
from tests.arrays.cases import CLOSE, EXACT, FIXED_SIZES, LAYOUTS, MISTAKES
from tests.tiers import thorough

FAMILIES = {**EXACT, **CLOSE}
CASES = [(family, case) for family, cases in FAMILIES.items() for case in cases]


def tolerance(family):
    # Sums of a few dozen terms near 1 may cancel, so the error counts from 1 at least.
    return {"ulps": 32, "floor": 1.0} if family in CLOSE else {}


@pytest.mark.parametrize(("family", "case"), CASES)
def test_the_recording_means_what_numpy_does(family, case):
    for sizes in ("static", "examples"):
        harness.check([case], sizes=sizes, **tolerance(family))


@pytest.mark.parametrize(("family", "case"), CASES)
def test_sizes_may_be_symbolic_with_no_example(family, case):
    harness.check([case], sizes="symbolic", **tolerance(family))


@pytest.mark.parametrize("case", FIXED_SIZES + LAYOUTS)
def test_functions_that_need_fixed_sizes(case):
    for sizes in ("static", "examples"):
        harness.check([case], sizes=sizes)
    with pytest.raises(fm.TraceError, match=r"symbolic size|layout in memory"):
        harness.record([case], sizes="symbolic")


@thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(family):
    harness.check(FAMILIES[family], harness.compiled, **tolerance(family))


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_raises_what_numpy_raises(case):
    kinds = (ValueError, TypeError, IndexError, OverflowError)
    with pytest.raises(kinds) as theirs:
        harness.expected(case)
    with pytest.raises(fm.FusionError) as ours:
        harness.record([case])
    assert all(isinstance(ours.value, kind) for kind in kinds if isinstance(theirs.value, kind))
