"""Random NumPy programs whose results do not depend on how they are compiled.

Whatever is summed is first rounded to small whole numbers, so that any order gives the same bits.
Maths functions come only at the end of a program, where their error cannot grow.
"""

import math
import warnings

import ml_dtypes
import numpy as np

from fusion_mlir.ir import dtypes

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100, 129, 257)
LARGE = ((1 << 20,), (1_000_003,), (1024, 1000), (3, 333_337), (250_001, 4), (101, 100, 99))
DTYPES = [*(d.name for d in dtypes.ALL), *["float32"] * 8, *["float64"] * 3, "int32"]
MOST_ELEMENTS = 1 << 21


def small(x):
    """Whole numbers from -3 to 3, in a dtype that holds their sums exactly."""
    if x.dtype.kind in "iu":
        return x
    if x.dtype == bool:
        return x.astype("int32")
    x = x if x.dtype.itemsize > 2 else x.astype("float32")
    return np.rint(np.fmin(np.fmax(x, -3), 3))


def index(x, length):
    return small(x).astype("int64") % (2 * length) - length


def updated(x, key, update):
    x = x.copy()
    x[key] = update
    return x


def combined(ufunc, x, key, update):
    x = x.copy()
    ufunc.at(x, key, update)
    return x


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def standardised(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis, keepdims=True) + 1)


HELPERS = {f.__name__: f for f in (small, index, updated, combined, softmax, standardised)}
HELPERS |= {"np": np, "windows": np.lib.stride_tricks.sliding_window_view}


class Program:
    """`lines` assign to names; `exact` and `close` list the names that are results."""

    def __init__(self, random, length, *, large=False):
        self.random, self.lines, self.values = random, {}, {}
        rank = random.choice((1, 2, 2, 2, 3, 3, 4))
        shape = tuple(random.choice(SIZES[: (21, 21, 14, 7)[rank - 1]]) for _ in range(rank))
        shape = random.choice(LARGE) if large else shape
        shapes = [shape, shape, shape[::-1], shape[-1:], (*shape[:-1], 1)]
        self.inputs = {f"a{n}": self.array(each) for n, each in enumerate(shapes)}
        self.values |= self.inputs
        kinds = [self.elementwise] * 4 + [self.view] * 3 + [self.reduction] * 2
        kinds += [self.movement, self.lookup, self.ordered, self.product]
        while len(self.lines) < length:
            self.attempt(random.choice(kinds)(self.pick()))
        used = " ".join(self.lines.values())
        self.exact = [name for name in self.lines if name not in used or random.random() < 0.15]
        self.close = []
        for text in [self.ending(self.pick()) for _ in range(2)]:
            self.close += self.attempt(text)

    def array(self, shape):
        generator = np.random.default_rng(self.random.getrandbits(32))
        dtype = np.dtype(self.random.choice(DTYPES))
        if dtype.kind in "biu":
            limits = (0, 2) if dtype.kind == "b" else (-99, 99)
            return generator.integers(*limits, shape).astype(dtype)
        x = generator.normal(0, 2, shape)
        if self.random.random() < 0.3:
            x.flat[generator.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
        return x.astype(dtype)

    def pick(self):
        return self.random.choice([*self.values, *list(self.values)[-3:] * 3])

    def attempt(self, text):
        """Keeps the line if NumPy accepts it."""
        try:
            with warnings.catch_warnings(action="ignore"):
                value = np.asarray(eval(text, {**HELPERS, **self.values}))
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError):
            return []
        if value.size > MOST_ELEMENTS or value.ndim > 5:
            return []
        name = f"t{len(self.lines):02}"
        self.lines[name], self.values[name] = text, value
        return [name]

    def partner(self, x):
        """Something that broadcasts with `x`, to a result that is not too large."""
        for y in (self.pick() for _ in range(8)):
            first, second = self.values[x], self.values[y]
            pairs = list(zip(first.shape[::-1], second.shape[::-1], strict=False))
            fits = all(m == n or 1 in (m, n) for m, n in pairs)
            if fits and math.prod(np.broadcast_shapes(first.shape, second.shape)) <= MOST_ELEMENTS:
                return y
        return x

    def axis(self, x):
        return self.random.randrange(max(self.values[x].ndim, 1))

    def key(self, x):
        items = (":", ":", "1:", ":-1", "::2", "::-1", "1::3", "2:-1", "-2::-2", "0", "-1")
        return ", ".join(self.random.choice(items) for _ in self.values[x].shape) or "..."

    def elementwise(self, x):
        choice, y = self.random.choice, self.partner(x)
        wanted = np.dtype(choice(DTYPES))
        to_integer = wanted.kind in "iu" and self.values[x].dtype in dtypes.FLOATS
        source = f"abs(small({x}))" if to_integer else x
        return choice([
            *[f"{x} {choice('+-*')} {y}"] * 4,
            f"{x} {choice('+-*')} {choice(('2', '0.3', '1'))}",
            f"{x} {choice(('/', '//', '%'))} np.where({y} == 0, np.ones_like({y}), {y})",
            f"{x} {choice(('<', '>=', '==', '!=', '&', '|', '^', '<<', '>>'))} {y}",
            f"np.{choice(('maximum', 'minimum', 'fmax'))}({x}, {y})",
            f"np.{choice(('abs', 'negative', 'floor', 'sqrt', 'sign', 'isnan', 'square'))}({x})",
            f"np.where({x} > {y}, {x}, {self.partner(x)})",
            f"{source}.astype({wanted.name!r})",
        ])  # fmt: skip

    def view(self, x):
        ndim, axis = self.values[x].ndim, self.axis(x)
        return self.random.choice([
            f"{x}[{self.key(x)}]",
            f"{x}[{self.key(x)}]",
            f"{x}.transpose({self.random.sample(range(ndim), ndim)})",
            f"{x}.T",
            f"{x}.reshape(-1)",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.reshape(-1, {self.random.choice((2, 3, 4, 8))})",
            f"np.expand_dims({x}, {axis})",
            f"np.broadcast_to({x}, (3, *{x}.shape))",
            f"windows({x}, {self.random.choice((2, 3))}, {axis})",
        ])  # fmt: skip

    def movement(self, x):
        axis, y, key = self.axis(x), self.partner(x), self.key(x)
        widths = [tuple(self.random.choices(range(3), k=2)) for _ in self.values[x].shape] or 0
        return self.random.choice([
            f"np.pad({x}, {widths}, constant_values=1)",
            f"np.pad({x}, {widths}, {self.random.choice(('edge', 'reflect', 'wrap'))!r})",
            f"np.concatenate([{x}, {y}, {x}], {axis})",
            f"np.stack([{x}, {y}], {self.random.choice((axis, -1))})",
            f"np.roll({x}, {self.random.randint(-3, 3)}, {axis})",
            f"np.repeat({x}, 2, {axis})",
            f"updated({x}, np.s_[{key}], {x}[{key}] * {x}[{key}])",
            f"updated({x}, np.s_[{key}], 1)",
            f"updated({x}, {x} > {y}, 0)",
        ])  # fmt: skip

    def lookup(self, x):
        axis, y = self.axis(x), self.pick()
        count = self.random.choice(SIZES if self.values[x].size < 1 << 16 else SIZES[:4])
        places = f"index({y}.reshape(-1)[:{count}], {x}.shape[{axis}])"
        key = f"({'slice(None), ' * axis}{places},)"
        ufunc = self.random.choice(("add", "add", "maximum"))
        return self.random.choice([
            f"{x}[{key}]",
            f"np.take_along_axis({x}, index({x}, {x}.shape[{axis}]), {axis})",
            f"updated({x}, {key}, np.flip({x}[{key}]))",
            f"combined(np.{ufunc}, small({x}), {key}, np.flip(small({x})[{key}]))",
        ])  # fmt: skip

    def reduction(self, x):
        choice, ndim = self.random.choice, self.values[x].ndim
        axes = tuple(
            sorted(self.random.sample(range(ndim), self.random.randint(min(ndim, 1), ndim)))
        )
        options = f"{choice((-1, -1, 0, None, axes))}, keepdims={choice((True, True, False))}"
        return choice([
            f"small({x}).sum({options})",
            f"small({x}).sum({options})",
            f"{x}.{choice(('max', 'min', 'any', 'all'))}({options})",
            f"{x} - {x}.max({options})",
            f"{x}.{choice(('argmax', 'argmin'))}({options})",
            f"small({x} * 1.0).mean({options})",
        ])  # fmt: skip

    def ordered(self, x):
        axis, whole = self.axis(x), self.values[x].dtype != ml_dtypes.bfloat16
        return self.random.choice([
            f"small({x}).cumsum({axis})",
            f"np.maximum.accumulate({x}, {axis})",
            f"np.sort({x if whole else f'small({x})'}, {axis})",  # ml_dtypes misplaces NaN.
            f"np.argsort({x if whole else f'small({x})'}, {axis}, stable=True)",
        ])  # fmt: skip

    def product(self, x):
        y, shape = self.pick(), self.values[x].shape
        form = self.random.choice(
            ("small({} * 1.0)", "small({} * 1.0)", "({} > 0).astype('int32')")
        )
        left, right = form.format(x), form.format(y)
        options = [f"{left} @ {left}[{'0, ' * (len(shape) - 1)}:]"]
        if len(shape) > 1 and max(shape) <= 1024:
            options += [f"{left}.mT @ {left}", f"{left} @ {left}.mT"]
        if self.values[y].ndim > 1 and math.prod(shape) * self.values[y].size < 1 << 24:
            options += [f"{left} @ {right}", f"{left} @ {right}.mT"] * 2
        return self.random.choice(options)

    def ending(self, x):
        function = self.random.choice(("np.tanh({})", "softmax({}, {})", "standardised({}, {})"))
        bounded = f"np.fmin(np.fmax({x}.astype('float32'), -3), 3)"
        # Summed along its last axis, where NumPy is accurate, and then turned back.
        axis = self.axis(x)
        turned = function.format(f"np.moveaxis({bounded}, {axis}, -1).copy()", -1)
        return f"np.moveaxis({turned}, -1, {axis})"

    def run(self, inputs):
        names = {**HELPERS, **inputs}
        for name, text in self.lines.items():
            names[name] = eval(text, names)
        return {name: names[name] for name in (*self.exact, *self.close)}

    def __repr__(self):
        inputs = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.inputs.items())
        lines = (f"{name} = {text}" for name, text in self.lines.items())
        return "\n".join((*inputs, *lines, f"return {self.exact + self.close}"))
