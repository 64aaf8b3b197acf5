"""Scientific work against NumPy and SciPy, with JAX beside them.

`python -m benchmarks.scientific [PATTERN...]` prints Markdown for the cases whose group or name
matches, as `stacks` or `"eigh*"` do. Every result is checked against NumPy's.
"""

import argparse
import contextlib
import fnmatch
import functools
import itertools
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fusion_mlir as fm
from benchmarks import contestants, markdown, processes, spectral_programs, timing
from benchmarks.scientific_programs import FOR_JAX, PROGRAMS

_STACK_ELEMENTS = 1 << 18


class Case(NamedTuple):
    group: str
    name: str
    function: Callable
    arguments: Callable  # From a random generator.
    invariant: Callable = lambda result: result  # What correct results have in common.


def _square(rng, shape):
    return (rng.normal(size=shape),)


def _system(rng, shape):
    return rng.normal(size=shape), rng.normal(size=(*shape[:-1], 1))


def _definite(rng, shape):
    a = rng.normal(size=shape)
    return (a @ a.mT + np.eye(shape[-1]),)


def _from_eigh(result):
    values, vectors = timing.arrays_of(result)
    return values, vectors * values[..., None, :] @ vectors.mT


def _from_svd(result):
    u, values, vh = timing.arrays_of(result)
    return values, u * values[..., None, :] @ vh


_LINEAR_ALGEBRA = {
    "solve": (lambda a, b: np.linalg.solve(a, b), _system),
    "inv": (lambda a: np.linalg.inv(a), _square),
    "det": (lambda a: np.linalg.det(a), _square),
    "cholesky": (lambda a: np.linalg.cholesky(a), _definite),
    "qr": (lambda a: np.linalg.qr(a), _square),
    "eigh": (lambda a: np.linalg.eigh(a), _definite, _from_eigh),
    "svd": (lambda a: np.linalg.svd(a), _square, _from_svd),
}


def _matrix_case(group, name, shape):
    function, arguments, *invariant = _LINEAR_ALGEBRA[name]
    label = f"{name} {'x'.join(map(str, shape))}"
    return Case(group, label, function, functools.partial(arguments, shape=shape), *invariant)


def cases():
    for name, program in (PROGRAMS | spectral_programs.PROGRAMS).items():
        yield Case("programs", name, *program)
    for name, n in itertools.product(_LINEAR_ALGEBRA, (2, 3, 4, 8, 16)):
        yield _matrix_case("stacks", name, (_STACK_ELEMENTS // n**2, n, n))
    for n, name in itertools.product(
        (100, 1000), ("solve", "cholesky", "inv", "qr", "eigh", "svd")
    ):
        yield _matrix_case("matrices", name, (n, n))


def _on_jax(function, arguments):
    """A call of the same source, with JAX's modules under the names of NumPy's and SciPy's."""
    import jax

    scope = function.__globals__ | {"np": jax.numpy, "scipy": jax.scipy}

    def rebound(f):
        return types.FunctionType(f.__code__, scope, None, f.__defaults__, f.__closure__)

    functions = {name: f for name, f in scope.items() if isinstance(f, types.FunctionType)}
    scope |= {
        name: rebound(f) for name, f in functions.items() if f.__module__ == function.__module__
    }
    own_version = (FOR_JAX | spectral_programs.FOR_JAX).get(function)
    return contestants.jax_call(own_version or rebound(function), arguments)


def measure(case, with_jax):
    """Seconds for a warm call of each contestant, and for our first."""
    arguments = case.arguments(np.random.default_rng(0))
    calls = {"NumPy": case.function, "ours": fm.jit(case.function)}
    calls = {name: functools.partial(function, *arguments) for name, function in calls.items()}
    first = timing.seconds(calls["ours"])
    calls |= {"JAX": _on_jax(case.function, arguments)} if with_jax else {}
    results = {name: case.invariant(call()) for name, call in calls.items()}
    for name, result in results.items():
        timing.check(name, result, timing.arrays_of(results["NumPy"]), 1e-8)
    return timing.race(calls), first


def _report(group, chosen, with_jax):
    columns = "NumPy, ms", "JAX, ms", "Ours, ms", "Over NumPy", "First call, s"
    print(f"\n{markdown.header(group.capitalize(), *columns)}")
    ratios = []
    for case in chosen:
        warm, first = measure(case, with_jax)
        ratios.append(warm["NumPy"] / warm["ours"])
        times = (
            markdown.milliseconds(warm[x]) if x in warm else "" for x in ("NumPy", "JAX", "ours")
        )
        print(
            markdown.row(f"`{case.name}`", *times, f"{ratios[-1]:.2f}", f"{first:.1f}"), flush=True
        )
    print(markdown.summary(ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", default=["*"])
    parser.add_argument("--no-jax", action="store_true")
    parser.add_argument("--cached", action="store_true", help="let first calls use the disk cache")
    options = parser.parse_args()
    chosen = (
        case
        for case in cases()
        if any(fnmatch.filter([case.group, case.name], pattern) for pattern in options.patterns)
    )
    with contextlib.nullcontext() if options.cached else processes.empty_caches():
        for group, members in itertools.groupby(chosen, lambda case: case.group):
            _report(group, members, not options.no_jax)


if __name__ == "__main__":
    main()
