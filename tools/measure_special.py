"""Measures the largest error of each special function, and SciPy's, as a Markdown table.

Run `python -m tools.measure_special` from the root of the checkout, with the test dependencies.
"""

from __future__ import annotations

import argparse

import scipy.special

import fusion_mlir as fm
from tests.numerics.special import TRUE, arguments, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=TRUE)
    parser.add_argument("--samples", type=int, default=10_000)
    options = parser.parse_args()
    print("| Function | Ours | SciPy's |\n|---|--:|--:|")
    for name in options.functions:
        function, operands = getattr(scipy.special, name), arguments(name, options.samples)
        found = fm.jit(lambda *x, f=function: f(*x))(*operands), function(*operands)
        ours, theirs = errors(name, operands, *found).max(axis=1)
        print(f"| `{name}` | {ours:.1f} | {theirs:.3g} |", flush=True)


if __name__ == "__main__":
    main()
