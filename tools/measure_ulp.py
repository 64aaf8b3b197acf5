"""Measures the largest error of each maths function, through `fm.compile`, as a Markdown table.

Run it from the root of the checkout, with the test dependencies:

    python -m tools.measure_ulp                          every function, on samples
    python -m tools.measure_ulp --every 1e-4 4 erf       every float32 of those magnitudes
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64, DType
from fusion_mlir.ir.primitives import MATHS
from fusion_mlir.ir.values import elementwise
from tests.numerics.accuracy import arguments, true_values, ulp_errors
from tests.numerics.variants import VARIANTS, Cases, Variant, any_subnormal

BATCH = 2**17


def samples(name: str, dtype: DType, batches: int) -> Iterator[list[np.ndarray]]:
    if (name, dtype) == ("erf", FLOAT64):  # Its oracle, mpmath, is slow.
        batches = max(batches // 4, 1)
    return (arguments(name, dtype, BATCH, seed) for seed in range(batches))


def every_float32(low: float, high: float) -> Iterator[list[np.ndarray]]:
    first, last = np.array([low, high], np.float32).view(np.uint32).tolist()
    for start in range(first, last + 1, BATCH):
        sizes = np.minimum(np.arange(start, start + BATCH, dtype=np.uint32), last).view(np.float32)
        yield from ([sizes], [-sizes])


def largest_errors(
    name: str, batches: Iterable[list[np.ndarray]], variants: list[Variant]
) -> list[float]:
    compiled, largest = {}, dict.fromkeys(variants, 0.0)
    for operands in batches:
        cases, true = Cases(), true_values(name, operands)
        cases.add(name, functools.partial(elementwise, name), *operands)
        for variant in variants:
            if variant not in compiled:
                compiled[variant] = variant.compile(cases.graph)
            found = compiled[variant].run(cases.inputs)[name]
            errors = ulp_errors(found, true)
            if variant.may_flush:
                errors[any_subnormal(found.dtype, true, *operands)] = 0
            largest[variant] = max(largest[variant], float(errors.max()))
    return list(largest.values())


def main() -> None:
    present = {str(variant): variant for variant in VARIANTS if variant.is_present}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=MATHS)
    parser.add_argument("--variant", action="append", choices=present, help="default: all")
    parser.add_argument("--batches", type=int, default=4, help=f"of {BATCH} samples each")
    parser.add_argument("--every", nargs=2, type=float, metavar=("LOW", "HIGH"))
    options = parser.parse_args()
    variants = [present[name] for name in options.variant or present]

    print("| Function |", " | ".join(map(str, variants)), "|")
    print("|---" * (len(variants) + 1) + "|")
    for name in options.functions:
        if options.every:
            sources = [every_float32(*options.every)]
        else:
            sources = [samples(name, dtype, options.batches) for dtype in (FLOAT32, FLOAT64)]
        columns = zip(*(largest_errors(name, source, variants) for source in sources), strict=True)
        cells = (" / ".join(f"{error:.2f}" for error in column) for column in columns)
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
