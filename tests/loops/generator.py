"""Generated programs with loops and branches: `python -m tests.loops.generator --count 2000`.

Each runs as plain Python, rolled, and unrolled where it has no condition on data. By default the
graphs are interpreted, which tests the tracer; `--device` compiles them.
"""

import argparse
import contextlib
import copy
import linecache
import random
import textwrap
import warnings

import numpy as np

import fusion_mlir as fm
from fusion_mlir.ir import pytree
from tests.jit.interpreter import interpreting

VECTORS, FLOATS, INTEGERS = ("x", "y", "u", "v"), ("s", "t"), ("m", "c")
_START = """\
def program(x, y, a, k, n, r):
    u, v = x * 0.5, np.zeros_like(y)
    s, t, m, c = 0.0, x[0], 0, k[0]
    found, state = [], {"sum": y[0]}
"""
_END = "x + 0, y + 0, u + 0, v + 0, s, t, m, c, len(found), np.array(found).sum(), state['sum']"

# The generator gives arrays second names and writes to them, which a trace may refuse to follow.
_FAIR_CAUSES = ("whether this array is another", "whether a write reaches")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has_conditions = self.random.random() < 0.7
        self.indices, self.loops = [], 0

    def pick(self, *choices):
        chosen = self.random.choice(choices)
        return chosen() if callable(chosen) else chosen

    def vector(self):
        return self.pick(*VECTORS)

    def index(self):
        """Valid for any axis, which all have `len(x)` elements."""
        i = self.pick(*self.indices, *self.indices, "0", "3")
        others = f"{i} - 1", f"-{i}", f"k[{i}]", f"({i} + 2) % len(x)", "m % 5", f"{i} // 2"
        return self.pick(i, i, i, i, self.pick(*others))

    def element(self):
        return self.pick(
            lambda: f"{self.vector()}[{self.index()}]",
            lambda: f"{self.vector()}[{self.index()}]",
            lambda: f"a[{self.index()}, {self.index()}]",
            lambda: f"a[{self.index()}][{self.index()}]",
        )

    def integer(self):
        first, second = (self.pick(*INTEGERS, *self.indices, "n", "2") for _ in range(2))
        forms = f"({first} + {second}) % 7", f"k[{self.index()}]", f"({first} * 3 - {second}) % 11"
        return self.pick(first, *forms)

    def number(self, depth=2):
        if depth == 0 or self.random.random() < 0.3:
            return self.pick(self.element, self.element, *FLOATS, "r", "0.25", self.integer)
        one, other = self.number(depth - 1), self.number(depth - 1)
        i = self.pick(*self.indices, "2")
        forms = [f"({one} + {other}) / 2", f"({one} - {other}) / 2", f"{one} * 0.5"]
        forms += [f"{self.vector()}[:{i}].sum() / 16", f"a[{self.index()}].max()"]
        if self.has_conditions:
            forms += [f"max({one} * 1.0, {other} * 1.0)"]
            forms += [f"({one} * 1.0 if {self.condition()} else {other} * 1.0)"]
        return self.pick(*forms)

    def array(self):
        one, other = self.vector(), self.vector()
        return self.pick(
            f"({one} + {other}) / 2",
            f"{one}[::-1] * 0.5",
            f"{one}.copy()",
            lambda: f"a[{self.index()}] - {one} / 2",
            lambda: f"a[:, {self.index()}] * 0.5",
            lambda: f"{one} / 2 + {self.number(1)}",
        )

    def condition(self):
        simple = (
            lambda: f"{self.element()} > {self.pick('0.3', '-0.6', *FLOATS)}",
            lambda: f"{self.integer()} % 3 == {self.pick(0, 1)}",
            lambda: (
                f"{self.pick(*self.indices, 'n')} {self.pick('<', '>=')} {self.pick(1, 4, 'c')}"
            ),
        )
        first, second = self.pick(*simple), self.pick(*simple)
        return self.pick(first, first, f"{first} and {second}", f"not ({first} or {second})")

    def simple(self):
        one, other = self.random.sample(VECTORS, 2)
        i = self.pick(*self.indices, "1")
        return self.pick(
            *[lambda: f"{self.element()} = {self.number()}"] * 5,
            lambda: f"{self.element()} += {self.number(1)} / 4",
            lambda: f"{self.pick(*FLOATS)} = {self.number()} * 1.0",
            lambda: f"{self.pick(*FLOATS)} += {self.number(1)} / 8",
            lambda: f"{self.pick(*INTEGERS)} = {self.integer()}",
            "m += 1",
            lambda: f"{one} = {self.array()}",
            lambda: f"{one}[:] = {self.array()}",
            lambda: f"a[{self.index()}] = {self.array()}",
            f"{one}[1:-1] = ({other}[:-2] + {one}[2:]) / 2",
            f"{one}[{i}:] -= {other}[{i}:] / 4",
            f"a[{i}, {i}:] = a[0, {i}:] / 2 - a[{i}, 0]",
            f"{one}[{one} > 0.5] *= 0.5",
            self.pick(f"{one}, {other} = {other}, {one}", f"{one} = {other}", "s, t = t, s"),
            lambda: f"found.append({self.element()})",
            lambda: f"state['sum'] += {self.element()}",
        )

    def jump(self):
        jumps = ["break", "continue"] * 3 * bool(self.loops) + [f"return {_END}"]
        return f"if {self.condition()}:\n    {self.pick(*jumps)}"

    def block(self, depth):
        count = self.random.randint(1, 3)
        return textwrap.indent("\n".join(self.statement(depth) for _ in range(count)), "    ")

    def branch(self, depth):
        text = f"if {self.condition()}:\n{self.block(depth)}"
        return self.pick(text, lambda: f"{text}\nelse:\n{self.block(depth)}")

    def loop(self, depth):
        i, outer = f"i{self.loops}", self.pick(*self.indices, "1")
        ranges = [
            "len(x)",
            "len(x)",
            "1, len(x) - 1",
            "len(x) - 1, 0, -1",
            "n",
            "3",
            "0, len(x), 2",
        ]
        ranges += [outer, f"{outer}, len(x)", *[f"k[{outer}]"] * self.has_conditions]
        headers = [f"for {i} in range({each}):" for each in ranges]
        headers += [f"for {i}, t in enumerate({self.vector()}):"]
        if self.has_conditions:
            headers += [f"{i} = -1\nwhile {i} < 8 and ({self.condition()}):\n    {i} += 1"] * 2
        self.indices.append(i)
        self.loops += 1
        text = f"{self.pick(*headers)}\n{self.block(depth)}"
        self.indices.pop()
        self.loops -= 1
        return text

    def statement(self, depth):
        choices = [self.simple] * 4 + [lambda: self.loop(depth - 1)] * 2 * (
            depth > 0 < 2 - self.loops
        )
        if self.has_conditions:
            choices += [lambda: self.branch(depth - 1)] * (depth > 0) + [self.jump] * (
                self.loops > 0
            )
        return self.pick(*choices)

    def program(self):
        parts = [self.loop(2), *(self.statement(2) for _ in range(self.random.randint(0, 2)))]
        return _START + textwrap.indent("\n".join([*parts, f"return {_END}"]), "    ") + "\n"


def defined(source, name, *, with_source):
    scope = {"np": np}
    if with_source:
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope["program"]


def arguments(seed, size):
    rng = np.random.default_rng(seed)
    x, y, *a = rng.standard_normal((size + 2, size))
    return x.copy(), y.copy(), np.array(a), rng.integers(0, size, size), seed % size, rng.random()


def check(seed, device=None, **options):
    """Raises on a difference. Says whether the program was compiled or refused."""
    writer = Writer(seed)
    source = writer.program()
    plain = defined(source, f"<program {seed}>", with_source=True)
    forms = [fm.jit(plain, device=device, **options)]
    if not writer.has_conditions and device is None:
        forms.append(fm.jit(defined(source, f"<unrolled {seed}>", with_source=False)))
    with warnings.catch_warnings(), contextlib.nullcontext() if device else interpreting():
        warnings.simplefilter("error", fm.NotCompiledWarning)
        for number, size in enumerate((10, 10, 10, 13)[: 4 if seed % 4 == 0 else 3]):
            given = arguments(3 * seed + number, size)
            expected = plain(*(after := copy.deepcopy(given))), after
            for form in forms:
                try:
                    found = form(*(after := copy.deepcopy(given))), after
                except (fm.TraceError, fm.NotCompiledWarning) as error:
                    if not any(cause in str(error) for cause in _FAIR_CAUSES):
                        raise
                    return "refused"
                for pair in zip(*map(pytree.leaves, (found, expected)), strict=True):
                    np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-12, err_msg=source)
    return "compiled"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--device")
    options = parser.parse_args()
    outcomes = dict.fromkeys(("compiled", "refused", "wrong"), 0)
    for seed in range(options.first, options.first + options.count):
        try:
            outcomes[check(seed, options.device)] += 1
        except Exception as error:
            outcomes["wrong"] += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:1500]}", flush=True)
    print(outcomes)
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    raise SystemExit(main())
