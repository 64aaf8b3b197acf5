"""Generates Python programs that hold, read, change and alias state, inside and between calls.

    python -m tests.jit.generator --count 20000 [--first SEED] [--compile]

Every number is a small multiple of a power of two, so that results compare exactly.
"""

import argparse
import contextlib
import random
import textwrap
from typing import NamedTuple

from tests.jit.interpreter import interpreting
from tests.jit.observing import compare

PRELUDE = """
import collections, copy, functools, heapq, itertools, math, types
settings = types.ModuleType("settings")
TICKS = itertools.count()
class Plain:
    def __init__(self, v): self.v = v
class Failure(Exception): pass
def helper(): pass
"""

# What a program gets only if it uses the name, as making classes is most of its cost.
DEFINITIONS = {
    "Slotted": "class Slotted:\n    __slots__ = ('v',)\n    def __init__(self, v): self.v = v",
    "Record": "import dataclasses\n@dataclasses.dataclass\nclass Record:\n    v: object\n"
    "    extra: int = 0",
    "Pair": "class Pair(collections.namedtuple('Pair', 'v other')):\n"
    "    def first(self): return self.v",
    "Guarded": "class Guarded:\n    def __init__(self, v): self._v, self.writes = v, 0\n"
    "    @property\n    def v(self): return self._v\n"
    "    @v.setter\n    def v(self, v): self._v = v; self.writes += 1",
    "Dotted": "class Dotted(dict):\n    __setattr__ = dict.__setitem__\n"
    "    def __getattr__(self, name):\n        if name in self: return self[name]\n"
    "        raise AttributeError(name)",
    "Derived": "class Derived(Plain):\n    def __init__(self, v): super().__init__(v)\n"
    "    def __getitem__(self, key): return getattr(self, key)\n"
    "    def __setitem__(self, key, v): setattr(self, key, v)",
    "Wrapped": "class Wrapped:\n    def __init__(self, data): self.data = data\n"
    "    def __array__(self, dtype=None, copy=None): return self.data",
    "Mode": "import enum\nclass Mode(enum.Enum):\n    UP, DOWN = 1, -1\n"
    "    def sign(self): return self.value * GAIN",
    "array.array": "import array",
}


class Holder(NamedTuple):
    make: str
    path: str
    writable: bool = True


HOLDERS = [
    Holder("[{}]", "{}[0]"),
    Holder("[0.5, {}]", "{}[-1]"),
    Holder("({}, 1)", "{}[0]", writable=False),
    Holder("dict(v={}, other=2)", "{}['v']"),
    Holder("dict(v={})", "{}.get('v')", writable=False),
    Holder("dict([((1, 'k'), {})])", "{}[1, 'k']"),
    Holder("collections.OrderedDict(v={})", "{}['v']"),
    Holder("collections.defaultdict(int, v={})", "{}['v']"),
    Holder("collections.deque([{}], 3)", "{}[0]"),
    Holder("collections.UserDict(v={})", "{}['v']"),
    Holder("types.SimpleNamespace(v={})", "{}.v"),
    Holder("Plain({})", "{}.v"),
    Holder("Plain({})", "vars({})['v']"),
    Holder("type('Made', (), dict(v={}))", "{}.v"),
    Holder("Slotted({})", "{}.v"),
    Holder("Record({})", "{}.v"),
    Holder("Pair({}, 0)", "{}.first()", writable=False),
    Holder("Guarded({})", "{}.v"),
    Holder("Dotted(v={})", "{}.v"),
    Holder("Derived({})", "{}['v']"),
    Holder("functools.partial(lambda v: v, {})", "{}()", writable=False),
    Holder("(lambda v: lambda: v)({})", "{}()", writable=False),
]

VALUES = {
    "array": ["np.arange(3.0)", "np.ones(3)", "np.full(3, -2.0)", "np.arange(6.0)[::2]"],
    "float": ["0.5", "2.0", "-1.0", "0.0", "3", "np.float64(1.5)"],
    "count": ["0", "1", "2", "5"],
    "flag": ["True", "False", "None", "'on'", "''"],
    "log": ["[]", "[1.0]", "[2.0, 4.0]", "collections.deque([1.0], 2)"],
    "table": ["dict()", "dict(a=1.0)", "dict(b=2.0, a=0.5)", "collections.Counter(a=2)"],
    "members": ["set()", "set('a')", "set('ab')"],
    "object": ["Plain(1.0)", "Plain(2.0)", "types.SimpleNamespace(v=0.5, w=2.0)"],
    "generator": ["np.random.default_rng(1)", "np.random.default_rng(2)"],
    "arraylike": ["Wrapped(np.ones(3))", "array.array('d', [1, 2, 4])", "[1.0, 2.0, 0.5]"],
    "function": ["abs", "np.negative", "(lambda v: v * GAIN)", "(lambda v, k=2.0: v + k)"],
    "mode": ["Mode.UP", "Mode.DOWN"],
}

# `@` is a place of that kind and `$` another. `y` is an array and `k` a number.
READS = {
    "array": [
        "y = y + @", "y = y - @[::-1]", "y = np.maximum(y, @.max())", "out.append(@)",
        "out.append(@[1:])", "out.append(@.reshape(3, 1).T)", "out.append(np.asarray(@) is @)",
        "out.append(@ is $)", "@[0] = k", "@[...] = y", "np.add(@, 1, out=@)", "print(@)",
        "out.append((type(@) is np.ndarray, isinstance(@, list), hasattr(@, 'shape')))",
        'print(f"largest {@.max():.2f} of {k}")', "log.info('%s and %s', @, k)",
        "out.append(float(@[0]) + k)", "print('%5.1f' % @[1])", "y = y + @[index]",
        "try:\n    y = y + @[index]\nexcept IndexError:\n    y = -y", "@[index]",
        "try:\n    y = y + @.reshape(2, -1).max()\nexcept ValueError:\n    k += 1",
    ],
    "float": [
        "y = y * @", "k = k + @", "if @ > 0:\n    y = y + 1", "out.append(@)", "print(@, k)",
        "out.append(type(@).__name__)", "k = max(k, @)", 'out.append(f"{@:.1f}")',
        "try:\n    out.append(1 / @)\nexcept ZeroDivisionError:\n    k = 0.25",
        "out.append(math.sqrt(@))",
    ],
    "count": [
        "y = y + @", "for _ in range(@ % 3):\n    y = y + 1", "y = y + y[@ % 3]", "k = k + @ // 2",
        "if @ % 2:\n    print('odd', @)", "if @ == 2:\n    raise Failure(@)",
        'text = f"step {@}"\nlog.warning(text)', "out.append([1, 2, 4][@])",
    ],
    "flag": ["if @:\n    y = -y", "out.append(@ is None)", "out.append(@)", "k += bool(@)"],
    "log": [
        "@.append(k)", "@.append(0.5)", "y = y + len(@)", "k = k + sum(@)", "k = k + @[-1]",
        "if @:\n    k = k + @.pop()", "@.extend([k, 1.0])", "@.clear()", "out.append(@)",
        "out.append(list(@))", "out.append(@ == $)", "print(@)", "@.reverse()",
        "out.append(copy.copy(@))", "out.append(@ is $)", "@[0] = k", "out.append([0, *@])",
    ],
    "table": [
        "k = k + @.get('a', 2)", "@['a'] = k", "@['c'] = 1.0", "k = k + @['b']", "@.pop('a', None)",
        "@.update(b=k)", "k = k + sum(@.values())", "out.append('c' in @)", "out.append(list(@))",
        "@.setdefault('b', k)", "out.append({**@, 'z': y})", "del @['a']", "print(@)",
        "try:\n    k = k + @['c']\nexcept KeyError:\n    k = 4.0", "out.append(len(@))",
    ],
    "members": ["@.add('c')", "@.discard('a')", "k += 'a' in @", "out.append(sorted(@ | $))"],
    "object": [
        "k = k + getattr(@, 'w', 1.0)", "@.w = k", "y = y * @.v", "out.append(hasattr(@, 'w'))",
        "del @.w", "out.append(@)", "out.append(@ is $)", "out.append(copy.copy(@))",
        "out.append(sorted(vars(@)))", "out.append(isinstance(@, Plain))", "@.last = y * 2",
        "out.append(copy.deepcopy(@))", "out.append(@ in [$])",
    ],
    "generator": [
        "y = y + @.integers(4, size=3)", "k = k + math.floor(@.random() * 8)",
        "y = @.permutation(y)",
        "if @.random() < 0.5:\n    y = y + 1", "y = y + np.floor(@.normal(size=y.shape) * 4)",
        "y = y + 0\n@.shuffle(y)",
    ],
    "arraylike": ["y = y + np.asarray(@)", "y = y * np.array(@, dtype=float)[0]"],
    "function": ["y = @(y)", "y = y + sum(map(@, [y, y]))"],
    "mode": ["y = y * @.sign()", "if @ is Mode.UP:\n    y = y + 1", "out.append(@)"],
}  # fmt: skip
WRITES = {
    "array": ["@ = y * 0.5", "@ += 1", "@ = $", "@, $ = $, @", "@ = @ + y", "@ = np.zeros(3)"],
    "float": ["@ = k", "@ *= 0.5", "@ = $ + 1"],
    "count": ["@ += 1", "@ = 0", "@ = len(x)"],
    "flag": ["@ = not @", "@ = True", "@ = None"],
    "log": ["@ = [k]", "@ = $", "@ += [k]"],
    "table": ["@ = dict(a=k)", "@ = $"],
    "members": ["@ = set('c')"],
    "object": ["@ = Plain(k)", "@ = $"],
    "generator": ["@ = $", "@ = np.random.default_rng(3)"],
    "arraylike": ["@ = $"],
    "function": ["@ = $"],
    "mode": ["@ = Mode(-@.value)"],
}
STATELESS = [
    "y = y + np.random.randint(4, size=3)", "k = k + math.floor(np.random.rand() * 4)",
    "y = y + x.max() * len(x)", "out.append(x[::2])", "x += 1", "out.append(x)",
    "out.append(y[:2])", "out.append(Plain(y))", "y = y * GAIN", "print(len(x), end='!')",
    "out.append(collections.OrderedDict(y=y, k=k))", "log.debug('hidden %s', y)",
    "y[index]", "out.append(getattr(Plain, 'shared', None))", "out.append(log.isEnabledFor(10))",
]  # fmt: skip
# Each of these makes a call run as plain Python.
ESCAPES = ["k = k + next(TICKS)", "with np.errstate(divide='raise'):\n    out.append(1 / y)"]
BETWEEN = [
    "GAIN = -GAIN", "Plain.shared = 2.0", "log.setLevel(10)", "np.random.seed(1)", "k = 0.25",
    "x = np.arange(4.0)", "x = np.ones(5)", "x = np.ones(1)", "index = np.array([0, 5, 1])",
    "index = np.array([-1, 0, 0])", "k = 2",
]  # fmt: skip
BLOCKS = [
    "for _ in range(2):\n{}",
    "try:\n{}\nexcept LookupError:\n    k = 1.0",
    "try:\n{}\nfinally:\n    print('done')",
    "if GAIN > 0:\n{}",
]
# Where a place starts: its name, and the declaration that lets a function rebind it.
ROOTS = [
    ("G{}", "global"), ("cell{}", "nonlocal"), ("self.a{}", None), ("argument[{}]", None),
    ("settings.s{}", None), ("helper.h{}", None), ("Model.c{}", None),
]  # fmt: skip


class Place(NamedTuple):
    kind: str
    path: str
    writable: bool


class ProgramWriter:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.places, self.setup, self.aliases = [], [], []
        self.declared = {"global": ["GAIN"], "nonlocal": ["unused"]}
        kinds = self.random.choices(list(VALUES), [4, 2, 2, 1, 3, 3, 1, 3, 1, 1, 1, 1], k=3)
        for number in range(self.random.randint(2, 5)):
            self.add_place(number, self.random.choice(kinds))

    def add_place(self, number, kind):
        """Two places of the same form may later be made to share any of their containers."""
        holders = self.random.choices(HOLDERS, k=self.random.choice([0, 1, 1, 2]))
        roots = []
        for twin in range(self.random.choice([1, 2, 2])):
            root, declaration = self.random.choice(ROOTS)
            path, value = root.format(2 * number + twin), self.random.choice(VALUES[kind])
            if kind == "function" and root.startswith("Model") and not holders:
                continue  # It would become a method.
            if declaration:
                self.declared[declaration].append(path)
            roots.append(path)
            for holder in holders:
                value = holder.make.format(value)
            self.setup.append(f"{path} = {value}")
            for holder in reversed(holders):
                path = holder.path.format(path)
            self.places.append(Place(kind, path, not holders or holders[0].writable))
        if len(roots) == 2:
            self.aliases.append(" = ".join(roots))

    def statement(self, *, between=False):
        choose = self.random.choice
        if not self.places or self.random.random() < (0.4 if between else 0.2):
            return choose(BETWEEN + self.aliases * 8 if between else STATELESS)
        place = choose(self.places)
        others = [other for other in self.places if other.kind == place.kind]
        forms = READS[place.kind] + WRITES[place.kind] * 2 * place.writable
        if between and place.writable:
            forms += [f"@ = {value}" for value in VALUES[place.kind]] * 3
        form = choose(forms)
        other = choose([each for each in others if each.writable or "$ =" not in form])
        return form.replace("@", place.path).replace("$", other.path)

    def body(self):
        statements = []
        for number in range(self.random.randint(2, 7)):
            statement, chance = self.statement(), self.random.random()
            if chance < 0.15:
                statement = self.random.choice(BLOCKS).format(_indented(statement))
            elif chance < 0.25:
                inner = f"{self.declarations()}\n{statement}\nreturn x, y, k"
                statement = f"def inner{number}(x, y, k):\n{_indented(inner)}\n"
                statement += f"x, y, k = inner{number}(x, y, k)"
            statements.append(statement)
        if self.random.random() < 0.05:
            statements.insert(self.random.randint(0, 2), self.random.choice(ESCAPES))
        if any("[index]" in statement for statement in statements):
            # Without an effect, a bad index prevents the writes before it too, as the manual says.
            statements.insert(0, "print('step')")
        return "\n".join(statements)

    def declarations(self):
        return "; ".join(f"{word} {', '.join(names)}" for word, names in self.declared.items())

    def source(self):
        step = f"{self.declarations()}\ny, out = np.arange(3.0) * x[0], []\n{self.body()}"
        lines = [
            f"global {', '.join(self.declared['global'])}",
            "unused, argument, x, k, index = 0, {}, np.arange(3.0), 1.0, np.array([2, 0, 1])",
            "class Model:\n    @jit\n    def step(self, argument, x, k, index):",
            _indented(f"{step}\nreturn y, k, out", 2),
            "self, y, out = Model(), np.ones(3), []",
            *self.setup,
        ]
        state = f"[self, Model, argument, helper, x, {', '.join(self.declared['nonlocal'])}]"
        for _ in range(self.random.randint(3, 6)):
            lines.append(f"yield call(self.step, argument, x, k, index), {state}")
            for _ in range(self.random.choice([0, 1, 1, 2])):
                change = _indented(self.statement(between=True))
                lines.append(f"try:\n{change}\nexcept Exception:\n    pass")
        run = "GAIN = 2.0\ndef run():\n" + _indented("\n".join(lines))
        return "\n".join([PRELUDE, *(text for k, text in DEFINITIONS.items() if k in run), run])


def _indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)


def check(seed):
    """Whether the program was compiled. Fails if it differs, or runs plain without a reason."""
    source = ProgramWriter(seed).source()
    warned = compare(source)
    escapes = any(escape.partition("\n")[0] in source for escape in ESCAPES)
    unexplained = [text for text in warned if not escapes and "shares memory" not in text]
    assert not unexplained, f"{unexplained[0]} in\n{source}"
    return not warned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--compile", action="store_true", help="do not interpret the graphs")
    options = parser.parse_args()
    compiled, failed = 0, []
    with contextlib.nullcontext() if options.compile else interpreting():
        for seed in range(options.first, options.first + options.count):
            try:
                compiled += check(seed)
            except Exception as error:
                failed.append(seed)
                text = f"seed {seed}: {type(error).__name__}: {error}"
                print(text if options.count == 1 else text.partition("\n")[0])
    print(f"{options.count} programs: {compiled} never ran plain, {len(failed)} failed")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
