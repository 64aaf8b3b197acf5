"""The three tiers of tests.

Unmarked tests are quick, and hold a check of every feature. `thorough` ones run in CI as well.
`exhaustive` ones repeat a check of the other tiers with more dtypes, sizes or targets.
"""

import pytest

thorough = pytest.mark.thorough
exhaustive = pytest.mark.exhaustive


def tiered(quick=(), thorough=(), exhaustive=()):
    """Cases for `parametrize`, each in the first tier that lists it. A tuple is several values."""
    tiers = (quick, ()), (thorough, pytest.mark.thorough), (exhaustive, pytest.mark.exhaustive)
    seen, parameters = [], []
    for cases, marks in tiers:
        for case in cases:
            if case not in seen:
                seen.append(case)
                values = case if isinstance(case, tuple) else [case]
                parameters.append(pytest.param(*values, marks=marks))
    return parameters
