"""Derives every constant of the maths functions and of the special functions.

python tools/derive_coefficients.py           rewrites their two modules of coefficients
python tools/derive_coefficients.py --check   fails if a module is not current
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mpmath import mp, mpf
from remez import Function, minimax, rounded

PACKAGE = Path(__file__).parents[1] / "fusion_mlir"
PRECISIONS = {"FLOAT32": 24, "FLOAT64": 53}

mp.prec = 200


@dataclass(frozen=True)
class Fit:
    """A polynomial near `function`. `weight` turns its error into the result's relative error."""

    name: str
    summary: str
    function: Function
    weight: Function
    interval: tuple[float, float]
    degree: int
    leading: tuple[float, ...] = ()


def of_root(function: Function) -> Function:
    """An even function of x as a function of z = x*x."""
    return lambda z: function(mp.sqrt(z))


def odd(name: str, summary: str, function: Function, limit: float, degree: int) -> Fit:
    """Fits what `function`, which is odd with slope 1, has beyond x."""
    return Fit(
        name,
        f"{summary} = x + x z P(z), z = x*x",
        of_root(lambda x: (function(x) - x) / x**3),
        of_root(lambda x: x**3 / function(x)),
        (0, limit * limit),
        degree,
    )


def fits(bits: int) -> Iterator[Fit]:
    def by_precision(single: int, double: int) -> int:
        return single if bits == 24 else double

    half_ln2 = 0.3467  # Each interval leaves a little room for an inexact reduction.
    around_zero = (-half_ln2, half_ln2)
    yield Fit(
        "EXP", "exp(r) = P(r)", mp.exp, lambda r: mp.exp(-r), around_zero, by_precision(5, 10), (1,)
    )
    yield Fit(
        "EXP2",
        "2**r = P(r)",
        lambda r: 2**r,
        lambda r: 2**-r,
        (-0.5, 0.5),
        by_precision(5, 10),
        (1,),
    )
    yield Fit(
        "EXPM1",
        "expm1(r) = r + r*r P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        around_zero,
        by_precision(4, 9),
    )
    yield Fit(
        "COTH",
        "r coth(r) = 1 + z P(z), z = r*r",
        of_root(lambda r: (r * mp.coth(r) - 1) / r**2),
        lambda z: z,
        (0, (half_ln2 / 2) ** 2),
        by_precision(1, 4),
    )

    yield Fit(
        "LOG1P",
        "log1p(f) = f + f*f P(f)",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
        (-0.2929, 0.4143),
        by_precision(7, 0),
    )
    largest_ratio = 0.1716  # Of f / (2 + f).
    yield Fit(
        "ATANH",
        "2 atanh(s) = 2s + s z P(z), z = s*s",
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        (0, largest_ratio**2),
        by_precision(0, 6),
    )
    yield Fit(
        "ATANH_TAIL",
        "2 atanh(s) = 2s + s z (2/3 + z P(z)), z = s*s",
        of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z**2 / 2,
        (0, largest_ratio**2),
        by_precision(2, 6),
    )

    root = by_precision(8, 4)
    yield Fit(
        "ERF",
        f"erfc(x) = (1 - (x + x P(x)) / {root})**{root}",
        lambda x: root * (1 - mp.root(mp.erfc(x), root)) / x - 1,
        # The floor keeps erfc roughly right where it no longer counts, so that erf does reach 1.
        lambda x: x * max(mp.erfc(x), 2.0 ** (1 - bits)) / mp.root(mp.erfc(x), root) / mp.erf(x),
        (0, by_precision(4, 6)),
        by_precision(7, 24),
    )
    yield Fit(
        "CBRT",
        "cbrt(x) = P(x)",
        mp.cbrt,
        lambda x: 1 / mp.cbrt(x),
        (0.35, 2.83),
        by_precision(3, 6),
    )

    eighth_turn = 0.8
    yield odd("SIN", "sin(x)", mp.sin, eighth_turn, by_precision(2, 5))
    yield Fit(
        "COS",
        "cos(x) = P(x*x)",
        of_root(mp.cos),
        of_root(mp.sec),
        (0, eighth_turn**2),
        by_precision(4, 7),
        (1, -0.5),
    )
    yield odd("ASIN", "asin(x)", mp.asin, 0.5, by_precision(4, 11))
    yield odd("ATAN", "atan(x)", mp.atan, 1, by_precision(7, 19))


def erfcx(x: mpf) -> mpf:
    return mp.exp(x * x) * mp.erfc(x)


@functools.cache
def erfinv_over_y(w: mpf) -> mpf:
    """erfinv(y) / y, where w = -log(1 - y*y)."""
    y = mp.sqrt(-mp.expm1(-w))
    log_rest, x = -w - mp.log1p(y), mp.sqrt(w)
    for _ in range(9):  # Newton's method on log(erfc(x)), which is concave.
        scaled = erfcx(x)
        x += (mp.log(scaled) - x * x - log_rest) * scaled * mp.sqrt(mp.pi) / 2
    return x / y


def relative(name: str, summary: str, f: Function, ends: tuple[float, float], degree: int) -> Fit:
    return Fit(name, summary, f, lambda x: 1 / f(x), ends, degree)


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def special_fits() -> Iterator[Fit]:
    """For float64 alone."""

    def beyond_one(t: mpf) -> mpf:
        x = 4 * (1 + t) / (1 - t)
        return ((1 + 2 * x) * erfcx(x) - 1) / (x / (x + 4))

    summary = "(1 + 2x) erfcx(x) = 1 + u P(2u - 1), u = x / (x + 4)"
    yield Fit("ERFCX", summary, beyond_one, lambda t: (1 + t) / 2, (-1, 1), 22)
    yield relative(
        "ERFINV_CENTRE",
        "erfinv(y) = y P(w - 3), w = -log(1 - y*y)",
        lambda v: erfinv_over_y(v + 3),
        (-3, 3),
        23,
    )
    for name, middle, radius, degree in (("TAIL", 2.5, 0.71, 22), ("FAR", 4.9, 1.72, 27)):
        yield relative(
            f"ERFINV_{name}",
            f"erfinv(y) = y sqrt(w) P(log(w) - {middle})",
            lambda v, m=middle: erfinv_over_y(w := mp.exp(v + m)) / mp.sqrt(w),
            (-radius, radius),
            degree,
        )
    half = (-0.5, 0.5)
    summary = "1 / gamma(1 + f) = 1 + f P(f)"
    yield Fit("GAMMA", summary, lambda f: (mp.rgamma(1 + f) - 1) / f, lambda f: 1, half, 14)
    yield relative(
        "LOG_GAMMA", "log gamma(2 + f) = f P(f)", lambda f: mp.loggamma(2 + f) / f, half, 17
    )
    yield Fit(
        "STIRLING",
        "log gamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / (x*x)) / x",
        of_root(
            lambda r: (
                (mp.loggamma(x := 1 / r) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x
            )
        ),
        mp.sqrt,
        (0, 7.5**-2),
        6,
    )
    yield relative(
        "DIGAMMA",
        "digamma(x) = (x - root) P(x - 3/2)",
        lambda f: mp.digamma(f + 1.5) / (f + 1.5 - DIGAMMA_ROOT),
        half,
        21,
    )
    yield Fit(
        "DIGAMMA_TAIL",
        "digamma(x) = log(x) - 1 / 2x - z P(z), z = 1 / (x*x)",
        of_root(lambda r: (-mp.log(r) - r / 2 - mp.digamma(1 / r)) / r**2),
        lambda z: z,
        (0, 8.0**-2),
        5,
    )
    yield Fit(
        "TRIGAMMA_TAIL",
        "trigamma(x) = 1 / x + z / 2 + z P(z) / x, z = 1 / (x*x)",
        of_root(lambda r: (mp.psi(1, 1 / r) - r - r**2 / 2) / r**3),
        lambda z: z,
        (0, 8.0**-2),
        6,
    )
    for order in (0, 1):
        series = of_root(lambda x, n=order: mp.besseli(n, x) / x**n)
        summary = f"i{order}(x) = {'x ' * order}P(x*x)"
        yield Fit(
            f"I{order}", summary, series, lambda z, f=series: 1 / f(z), (0, 64), 14, (0.5**order,)
        )
        yield relative(
            f"I{order}_TAIL",
            f"i{order}(x) = exp(x) P(16 / x - 1) / sqrt(x)",
            lambda t, n=order: mp.besseli(n, x := 16 / (t + 1)) * mp.exp(-x) * mp.sqrt(x),
            (-1, 1),
            24,
        )


def pieces(number: mpf, *lengths: int) -> list[float]:
    """Floats with so many significant bits each, whose sum is nearest to `number`."""
    result = []
    for length in lengths:
        result.append(float(rounded(number, length)))
        number -= result[-1]
    return result


def two_over_pi_words(bits: int) -> list[int]:
    size, count = (32, 8) if bits == 24 else (64, 20)
    with mp.workprec(size * count + 64):
        digits = int(mp.ldexp(2 / mp.pi, size * (count - 1)))
    return [(digits >> size * i) % (1 << size) for i in reversed(range(count))]


CONSTANTS: dict[str, tuple[str, Callable[[int], list[float] | list[int]]]] = {
    "LN2": (
        "log(2) as a sum. The first term is short, so that its product with an exponent is exact",
        lambda bits: pieces(+mp.ln2, bits - (8 if bits == 24 else 11), bits),
    ),
    "LOG10_E": ("log10(e) as a sum", lambda bits: pieces(1 / mp.ln10, bits, bits)),
    "TWO_THIRDS": ("2/3 as a sum", lambda bits: pieces(mpf(2) / 3, bits, bits)),
    "HALF_PI": ("pi/2 as a sum", lambda bits: pieces(mp.pi / 2, bits, bits, bits)),
    "TWO_OVER_PI": ("The bits of 2/pi in words; the point is after the first", two_over_pi_words),
}


def render_maths() -> str:
    lines = [
        '"""Generated by tools/derive_coefficients.py; do not edit.',
        "",
        "Polynomials start with the constant term. Beside each is the largest relative error that",
        "it would cause in exact arithmetic, in units of 2**-24 or 2**-53.",
        '"""',
        "",
        "from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64",
    ]

    def table(name: str, summary: str, rows: dict[str, tuple[list[str], str]]) -> None:
        lines.extend(["", f"# {summary}.", f"{name} = {{"])
        for dtype, (numbers, note) in rows.items():
            lines.extend([f"    {dtype}: ({note}", *(f"        {n}," for n in numbers), "    ),"])
        lines.append("}")

    for name, (summary, derive) in CONSTANTS.items():
        rows = {
            dtype: ([f"0x{n:X}" if isinstance(n, int) else repr(n) for n in derive(bits)], "")
            for dtype, bits in PRECISIONS.items()
        }
        table(name, summary, rows)
    for pair in zip(*map(fits, PRECISIONS.values()), strict=True):
        rows = {}
        for (dtype, bits), fit in zip(PRECISIONS.items(), pair, strict=True):
            if fit.degree:  # Degree 0 marks a form that this precision does not use.
                found, error = minimax(
                    fit.function, fit.weight, fit.interval, fit.degree, bits, fit.leading
                )
                rows[dtype] = ([repr(c) for c in found], f"  # {error * 2**bits:.2g}")
        table(pair[0].name, "; ".join(dict.fromkeys(fit.summary for fit in pair)), rows)
    return "\n".join([*lines, ""])


def render_special() -> str:
    lines = [
        '"""Generated by tools/derive_coefficients.py; do not edit.',
        "",
        "Polynomials start with the constant term. Beside each is the largest error that it would",
        "cause in exact arithmetic, in units of 2**-53.",
        '"""',
        "",
        "# The positive root of digamma, as a sum.",
        f"DIGAMMA_ROOT = {tuple(pieces(DIGAMMA_ROOT, 53, 53))}",
    ]
    for fit in special_fits():
        found, error = minimax(
            fit.function, fit.weight, fit.interval, fit.degree, 53, fit.leading, refit=False
        )
        lines += ["", f"# {fit.summary}.", f"{fit.name} = (  # {error * 2**53:.2g}"]
        lines += [*(f"    {number!r}," for number in found), ")"]
    return "\n".join([*lines, ""])


MODULES = {
    PACKAGE / "codegen/maths/coefficients.py": render_maths,
    PACKAGE / "ops/special_coefficients.py": render_special,
}

if __name__ == "__main__":
    for module, render in MODULES.items():
        if sys.argv[1:] != ["--check"]:
            module.write_text(render())
        elif module.read_text() != render():
            sys.exit(f"{module} is not current; run {sys.argv[0]}")
