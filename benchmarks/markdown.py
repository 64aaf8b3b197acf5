"""The tables that the benchmarks print."""

import statistics

import numpy as np


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def header(*names, labels=1):
    """The first `labels` columns hold text, and the others numbers."""
    return f"{row(*names)}\n|{'---|' * labels}{'--:|' * (len(names) - labels)}"


def milliseconds(seconds):
    """To three significant digits."""
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")


def shape(sizes):
    return " \N{MULTIPLICATION SIGN} ".join(map(str, sizes))


def summary(ratios):
    return f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}; lowest {min(ratios):.2f}."
