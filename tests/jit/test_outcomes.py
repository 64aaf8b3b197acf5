"""The closed list: a call is compiled, or runs as plain Python after a warning, or is refused."""

import itertools
import textwrap

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.api.jit import MOST_UNUSED_TRACES
from tests.jit import generator
from tests.jit.helpers import Both, X, assert_same, tracing_exactly
from tests.jit.interpreter import interpreting
from tests.jit.observing import compare

PROGRAM = """
import abc, argparse, bisect, collections, contextlib, copy, dataclasses, enum, functools, heapq
import io, itertools, json, logging, math, numbers, operator, os, random, sys, time, types, typing
G, N, LOG, D, W = 2.0, 0, [], dict(a=1.0, b=2.0), np.ones(4)
RNG = np.random.default_rng(0)
class Box:
    def __init__(self, v=1.0): self.v = v
BOX = Box()
{setup}
@jit
def f(x, k):
    global G, N
{body}
def run():
    global G
    for n, k in enumerate([1.0, 2.0, 2.0, -0.5]):
        x = np.arange(1.0, 5.0) * (n + 1)
        yield call(f, x, k), x
        G, D["a"], BOX.v = G + 1, D["a"] + 1, BOX.v * 2
        W[0] += 1
        {between}
"""


def program(body, setup="", between="pass"):
    return PROGRAM.format(setup=setup, body=textwrap.indent(body, "    "), between=between)


# The body of `f`; then what it needs defined, and what changes between calls.
COMPILED = {
    "asking for types": (
        "return (x.__class__ is np.ndarray, type(k).__name__, k.__class__.__name__,\n"
        "  isinstance(x[0], np.floating), isinstance(x[0], float), isinstance(k, numbers.Real),\n"
        "  isinstance(x, collections.abc.Iterable), np.isscalar(x[0]), np.iterable(x[0]),\n"
        "  type(D) is dict, LOG.__class__ is list, type(BOX) is Box, callable(BOX), callable(f),\n"
        "  hasattr(x, 'numpy'), hasattr(x, 'flags'), hasattr(x[0], '__len__'), type(x), type(k),\n"
        "  getattr(k, 'shape', 7), isinstance(k, int | float), type(x[0]) == np.float64)",
    ),
    "the scalar type of a dtype": ("return x.dtype.type is np.float64, x.dtype == float",),
    "class patterns": (
        "def kind(v):\n  match v:\n    case np.ndarray(): return 'array'\n"
        "    case np.floating(): return 'scalar'\n    case float(w): return w\n"
        "    case Box(v=w): return w\n    case {'a': w}: return w\n    case []: return 'empty'\n"
        "return [kind(v) for v in (x, x[0], k, BOX, D, LOG)]",
    ),
    "identities": (
        "return (np.asarray(x) is x, x.astype(float, copy=False) is x, np.array(x) is x,\n"
        "  x[:] is x, id(x) == id(np.atleast_1d(x)), k is DEFAULT, x.ravel() is x,\n"
        "  np.diff(x, 0) is x)",
        "DEFAULT = 1.0",
    ),
    "views of arguments": (
        "m = x.reshape(2, 2)\n"
        "return (m.T, m[1], x[::-2], m[x.argmin()], x[None], x[...], x.view(np.int64), W[1:],\n"
        "  np.broadcast_to(x, (2, 4)), m.diagonal(), x[4:],\n"
        "  np.lib.stride_tricks.sliding_window_view(x, 2))",
    ),
    "views of results": ("y = x * k\nBOX.view = y[1:]\nreturn y, y[::2], y, y[0], np.zeros(())",),
    "a new shape": ("y = x * k\ny.shape = (2, 2)\nreturn y",),
    "Python numbers from arrays": (
        "BOX.v += float(x[0]) * 2\nLOG.append(x[1].item())\n"
        "return (round(x[0] * 1e20), int(x[2]) + 1, x.tolist(), x / float(x[0]),\n"
        "  round(float(x[0]), 1), x[int(x.argmax())], x * round(x[0] / 3), x * (1 / -float(x[1])))",
    ),
    "sums of Python's floats": (
        "return (sum([k, 0.1, 1e17, -1e17]), sum([0.1 * float(x[0])] * 10), sum([k, x], start=N),\n"
        "  x * sum(float(v) for v in x), sum([N, 1]), sum([[k]], []))",
    ),
    "an error in such a number": ("N += 1\nreturn 1 / float(x[0] - 2)",),
    "text": (
        "print('a ' + str(x[0]), repr(x), f'{x=}', '{:.2f}'.format(x[1]), '%d %s' % (x[2], k))\n"
        "print([x[0], k], D, sep='|', file=sys.stdout)\nx[0] = 9\nprint(x)\n"
        "return f'total={x.sum()}'",
    ),
    "text that is looked at": (
        "print('%.1f' % k)\nreturn len(f'{k}'), D.get(f'{k}'), getattr(BOX, f'v{k}', 0)",
    ),
    "a generator that is kept": ("BOX.rng = np.random.default_rng(3)\nreturn BOX.rng.random(2)",),
    "text from helpers and objects": (
        "R.loss = x.sum()\nprint(short(x[0]), R, f'{R}')\nprint(f'{x[1]}' if k else '')\n"
        "R.loss = 0\ntry:\n  1 / (k - 2)\nexcept ZeroDivisionError as error:\n  print(error)",
        "def short(v): return f'{v:.1f}'\n@dataclasses.dataclass\nclass C: loss: float\nR = C(1.0)",
    ),
    "logging": (
        "logging.getLogger('program').warning('%s at %.1f', x * k, k)\nlog.log(30, f'{x[0]}')",
    ),
    "a dataclass": (
        "s = dataclasses.replace(STATE, w=STATE.w * k)\n"
        "return s, s == s, dataclasses.asdict(S(x)), S(x).more",
        "@dataclasses.dataclass(frozen=True)\nclass S:\n  w: object\n"
        "  more: list = dataclasses.field(default_factory=list)\nSTATE = S(3.0)",
    ),
    "an attrs class": (
        "return attrs.evolve(STATE, w=x * STATE.w).w",
        "import attrs\n@attrs.define\nclass S:\n  w: object\n  n: int = 3\nSTATE = S(3.0)",
    ),
    "abstract and generic bases": (
        "return LAYER(x), isinstance(LAYER, Base), Layer.made",
        "class Base(abc.ABC, typing.Generic[typing.TypeVar('T')]):\n  made = 0\n"
        "  def __init_subclass__(cls): Base.made += 1\n"
        "  @abc.abstractmethod\n  def gain(self): ...\n"
        "  def __call__(self, x): return x * self.gain()\n"
        "class Layer(Base):\n  @classmethod\n  def gain(cls): return G\nLAYER = Layer()",
    ),
    "a descriptor and a decorator class": (
        "return C().gain * scale(x)",
        "class Gain:\n  def __get__(self, obj, owner): return G\nclass C: gain = Gain()\n"
        "class Counted:\n  def __init__(self, f): self.f, self.n = f, 0\n"
        "  def __get__(self, obj, owner): return self\n"
        "  def __call__(self, x): self.n += 1; return self.f(x) * self.n\nscale = Counted(abs)",
    ),
    "attributes that are items": (
        "S.w = S.w * k\nreturn S['w'] * x",
        "class A(dict):\n  def __init__(self, **k): super().__init__(**k); self.__dict__ = self\n"
        "S = A(w=1.0)",
    ),
    "hooks that are bypassed": (
        "list.append(LOG, dict.get(D, 'a'))\nreturn object.__getattribute__(BOX, 'v') * x",
    ),
    "class attributes": (
        "type(BOX).count = getattr(Box, 'count', 0) + 1\n"
        "return BOX.count, {n: v for n, v in vars(C).items() if n[0] != '_'}",
        "class C: a = 1.0",
        "C.a += 1",
    ),
    "a method that is replaced": (
        "return x * bool(BOX) * LAYER.gain()",
        "class A:\n  def gain(self): return 2\nclass B(A): pass\nLAYER = B()",
        "B.gain = lambda self, n=n: n; Box.__bool__ = lambda self: n != 1",
    ),
    "a cached property": (
        "C0.w = C0.w * k\nreturn C0.total * x",
        "class C:\n  w = 2.0\n  @functools.cached_property\n  def total(self): return self.w + G\n"
        "C0 = C()",
    ),
    "enums": (
        "return x * E.A.gain() * P.B.value, E(1), [e.name for e in E], P['A'], I.A + 1",
        "class E(enum.Enum):\n  A = 1\n  def gain(self): return G\n"
        "P = enum.Enum('P', 'A B')\nclass I(enum.IntEnum):\n  A = 1\n  def f(self): ...",
    ),
    "subclasses of numbers and tuples": (
        "return x * Q0 * Q0.unit, T(1, 2)._replace(a=k), T0.a * T0.gain",
        "class Q(float): unit = 2.0\nclass T(collections.namedtuple('T', 'a b')): gain = 2.0\n"
        "Q0, T0 = Q(3), T(1.0, 2)",
        "Q0.unit = T.gain = G",
    ),
    "objects as keys and members": (
        "for box in SET:\n  x = x + box.v\n"
        "return x * KEYS[BOX], [key * 1 for key in TYPED], [*SET] == order",
        "SET, KEYS, TYPED = {BOX, Box(3), Box(5)}, {BOX: 2.0}, {2: 0}\norder = [*SET]",
        "TYPED.clear(); TYPED[2.0 if n % 2 else 2] = 0",
    ),
    "classes that name another module": (
        "return x * scope['C'].gain * Made().w, type(OUT).__module__, type(OUT).__name__",
        "scope, OUT = {}, io.StringIO(); exec('class C: gain = 2.0', scope)\n"
        "Made = dataclasses.make_dataclass('Made', [], namespace={'w': 1.0})",
        "scope['C'].gain = Made.w = G",
    ),
    "a class made inside": ("class C:\n  g = G\n  def f(self): return self.g\nreturn x * C().f()",),
    "context managers and decorators": (
        "with scaled(k), contextlib.suppress(KeyError), np.errstate(all='ignore'):\n"
        "  x = quiet(x) * BOX.v\n  D['missing']\nreturn x",
        "@contextlib.contextmanager\ndef scaled(k):\n  BOX.v *= k\n  yield\n  BOX.v += 1\n"
        "@np.errstate(divide='ignore')\ndef quiet(x): return x * G",
    ),
    "single dispatch": (
        "return x * gain(x) * gain(k)",
        "gain = functools.singledispatch(lambda v: 2.0)\ngain.register(np.ndarray, lambda v: G)",
    ),
    "a cache that is cleared": (
        "return x * gain()",
        "gain = functools.cache(lambda: G)",
        "n % 2 and gain.cache_clear()",
    ),
    "a cache after an effect": (
        "N += 1\nreturn x * ramp(len(x))",
        "ramp = functools.cache(lambda n: np.arange(n))",
    ),
    "the standard library on captured containers": (
        "heapq.heappush(HEAP, k)\nbisect.insort(LOG, k)\n"
        "return (functools.reduce(operator.add, HEAP), list(itertools.chain(LOG, D)),\n"
        "  copy.deepcopy(D), dict(D), ','.join(D), (lambda a, b: a)(**D), D | {'c': 1})",
        "HEAP = [0.0, 4.0]",
    ),
    "bound methods and imports": (
        "import math as m\nfrom numpy.linalg import norm\nadd(m.floor(k))\n"
        "return get('a') * x, norm(x[:1]), ARGS.rate",
        "add, get, ARGS = LOG.append, D.get, argparse.Namespace(rate=0.5)",
    ),
    "names that come and go": (
        "try:\n  return x * LATER * abs(k)\nexcept NameError:\n  return x",
        "",
        "globals().update(LATER=2.0) if n == 0 else globals().update(abs=lambda v: 7)",
    ),
    "a schedule read by a counter": (
        "N += 1\nreturn x * RATES[N]",
        "RATES = [1.0, 0.5, 0.25, 0.125]",
    ),
    "draws": (
        "np.random.seed(N)\nN += 1\nlocal = np.random.default_rng(N)\n"
        "m = x.reshape(2, 2)\nRNG.shuffle(m)\nnp.random.shuffle(m)\n"
        "return (x + RNG.normal(W, abs(k)), local.integers(9), RNG.choice(W, 2),\n"
        "  RNG.choice(['a', 'b']),\n"
        "  np.random.default_rng(0).random(2).tolist(), x[RNG.integers(4)], np.random.sample())",
    ),
    "attributes of the jitted function": (
        "f.calls = getattr(f, 'calls', 0) + 1\nbox.f = f\nreturn f.calls, f.__name__",
        "box = Box()",
        "assert box.f is f and f.calls == n + 1",
    ),
    "a format that is captured": ("print(FORMAT % x[0])", "FORMAT = '%.2f'"),
    "a subclass compared with a dict": ("return collections.defaultdict(int, a=2.0, b=2.0) == D",),
    "special names on an instance": (
        "return getattr(BOX, '__version__', 0), Box.__count__",
        "Box.__count__ = 0",
        "BOX.__version__ = Box.__count__ = n",
    ),
    "an unused index": ("N += 1\nW[(x * k).astype(int) // 4]\nreturn x",),
    "a row of a structured array": (
        "return x * ROW['s']",
        "ROWS = np.array([(2.0, 1)], dtype=[('s', 'f8'), ('n', 'i4')]); ROW = ROWS[0]",
        "ROWS['s'] += 1",
    ),
    "a library's object that is only passed on": (
        "BOX.file = OUT\nreturn OUT, OUT is None, isinstance(OUT, io.StringIO)",
        "OUT = io.StringIO()",
    ),
    "a change that is undone, in objects that become one": (
        "old = A['v']\nA['v'] = 5.0\nseen = B['v']\nA['v'] = old\nreturn x * seen",
        "A, B = dict(v=1.0), dict(v=1.0)",
        "globals().update(B=A)",
    ),
    "functions that give back what they wrote to": (
        "y = x / (x - 2) * 0\nnp.float64(x)[0] = 5\n"
        "return (np.nan_to_num(y, copy=False) is y, y, np.nan_to_num(y[1], copy=None),\n"
        "  np.nan_to_num([k, x[0]], copy=None))",
    ),
    "a scalar that cannot be written": ("return np.nan_to_num(x[0], copy=False)",),
    "a seeded generator that draws from the caller's data": (
        "r = np.random.default_rng(0)\nreturn r.normal(W), r.choice([BOX, BOX]).v * x",
    ),
    "a constant that a library has finished with": (
        "a = np.arange(4.0)\nb = np.unique(a)\na += k\nb += 1\nreturn a + b",
    ),
    "a constant that is read-only": ("np.broadcast_to(1.0, (4,))[0] = k",),
    "an array-like that is given a dtype": (
        "return np.asarray(A(), np.float32), np.asanyarray(ITEMS) * x",
        "class A:\n  def __array__(self, dtype): return W.astype(dtype)\n"
        "import array\nITEMS = array.array('d', [2])",
        "ITEMS[0] += 1",
    ),
    "containers that C code reads": (
        "return np.dtype(FIELDS).names, type('C', (), D).a, pow(3, N, 5)",
        "FIELDS = [('a', 'f8')]",
        "FIELDS.append((f'b{n}', 'f4'))",
    ),
    "a class that is registered later": (
        "return isinstance(BOX, A)",
        "class A(abc.ABC): pass",
        "n == 1 and A.register(Box)",
    ),
    "bases that are replaced": (
        "return A().gain",
        "class P: gain = 1\nclass Q: gain = 2\nclass A(P): pass",
        "A.__bases__ = (Q,)",
    ),
    "attributes of an enum": (
        "return x * E.A.gain * F.gain",
        "E, F = enum.Enum('E', 'A'), enum.Enum('F', 'A')\nE.A.gain = F.gain = 1.0",
        "E.A.gain = F.gain = G",
    ),
    "a frozen dataclass as a key": (
        "return x * TABLE[C(1.0)], {C(k): 1}",
        "@dataclasses.dataclass(frozen=True)\nclass C: v: float\nTABLE = {C(1.0): 2.0}",
        "TABLE[C(1.0)] += 1",
    ),
    "messages from a caller's line": (
        "def say():\n  for level in (1, 2, 3, 4): log.warning('a', stacklevel=level)\nsay()",
    ),
    "a warning that becomes an error": (
        "N += 1\ntry:\n  warnings.warn('a', E)\n  x[0] = 50\nexcept E:\n  print('caught')\n"
        "warnings.warn(E('b'))\nx[1] = 60",
        "import warnings\nclass E(Warning): pass\nwarnings.simplefilter('ignore', E)",
        "warnings.simplefilter('error', E)",
    ),
    "an array-like that is asked for a copy": (
        "a = A()\n"
        "return (np.array(a), np.asarray(a), np.array(a, np.float32), np.asarray(a, copy=True),\n"
        "  np.array(a, copy=False), np.array([a, a]), np.array(a, ndmin=2), np.array(Shared()))",
        "class A:\n  def __array__(self, dtype=None, **options):\n"
        "    LOG.append(options); return np.array(W, dtype, copy=options.get('copy'))\n"
        "class Shared:\n  def __array__(self, dtype=None, copy=None): return W",
    ),
    "an array-like that takes no copy": (
        "return np.array(A())",
        "class A:\n  def __array__(self, dtype=None): return W\n"
        "import warnings; warnings.filterwarnings('ignore', '__array__')",
    ),
    "results that are read-only": (
        "rows = np.broadcast_to(x * k, (2, 4))\n"
        "return (np.broadcast_to(1.0, (4,)), rows, rows[0, 0], np.frombuffer(b'12345678'),\n"
        "  np.outer(x, x).diagonal(), np.broadcast_to(1j, (2,)))",
    ),
    "a comparison as the result": ("return float(x.sum()) < 12 * k",),
    "an attribute that an enum gains": (
        "return x * getattr(E.A, 'gain', 1) * getattr(E, 'rate', 1), ~F.A | F.A",
        "E, F = enum.Enum('E', 'A'), enum.Flag('F', 'A B')",
        "setattr(E.A if n else E, 'gain' if n else 'rate', G)",
    ),
    "errors of Python's that are only caught": (
        "try:\n  n = len(k)\nexcept TypeError:\n  n = 1\n"
        "try:\n  return x.values\nexcept AttributeError:\n  return x * n",
    ),
    "a TypeError of the function's own": (
        "try:\n  raise TypeError('a')\nexcept TypeError as e:\n  return str(e)",
    ),
    "cached functions with state of their own": (
        "N += 1\nprint(D['a'])\nreturn x * fib(9) * ramp(len(x)) * counted(k)",
        "@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "CALLS, MISSES = [], 0\n"
        "ramp = functools.cache(lambda n: (CALLS.append(n), np.arange(n))[1])\n"
        "@functools.cache\ndef counted(k):\n  global MISSES\n  MISSES += 1\n  return k",
    ),
    "cached results that were made beforehand": (
        "return D['b'] * BOX.v * a(1) * a(2.0) * a() * a(1, b=2) * b(1) * b(b='c') * BOX.m(3)",
        "a = functools.cache(lambda a=0, b=0: D['a'])\n"
        "b = functools.lru_cache(4, typed=True)(a.__wrapped__)\nBox.m = a\n"
        "a(1), a(2.0), a(), a(1, b=2), b(1), b(b='c'), BOX.m(3)",
    ),
    "a handler with state of its own": (
        "N += 1\nx += 1\nlog.warning('%s', x[0])",
        "class H(logging.Handler):\n  def emit(self, record): SEEN.append(record.getMessage())\n"
        "SEEN = []\nlog.addHandler(H())",
    ),
    "a print with a bad keyword": ("N += 1\nprint('a', sep=3)\nx += 1",),
    "the counts of a cache": (
        "y = x * ramp(4) * ramp(4) * ramp(1)\nreturn y if k > 1 else -y",
        "ramp = functools.lru_cache(8)(lambda n: np.arange(n))",
        "LOG.append(tuple(ramp.cache_info()))",
    ),
    "a cache that keeps nothing": (
        "return x * tick() + tick()",
        "tick = functools.lru_cache(0)(lambda count=itertools.count(): next(count))",
    ),
    "cached functions that only read a shared object": (
        "return M0.step(x) * ramp(C0.n, C0) + M0.w",
        "class M:\n  def __init__(self): self.w, self.rate, self.calls = np.ones(4), 2.0, 0\n"
        "  @functools.cache\n  def table(self, n): return np.arange(n) * self.rate\n"
        "  def step(self, x): return x * self.w * self.rate * self.table(len(x))\n"
        "  def reset(self): self.rate = 1.0\n"
        "@dataclasses.dataclass(frozen=True)\nclass C: n: int\nM0, C0 = M(), C(4)\n"
        "ramp = functools.cache(lambda n, config: np.arange(config.n))",
    ),
}

PLAIN = {
    "an iterator": ("N += 1\nreturn x * next(TICKS)", "TICKS = itertools.count()"),
    "the environment": ("return x * len(os.environ.get('NO_SUCH_NAME', 'ab'))",),
    "the clock": ("x += 1\nreturn x * (time.time() > 0)",),
    "Python's random": ("print(k)\nreturn x * R.random()", "R = random.Random(0)"),
    "a file": ("with open(os.devnull) as file:\n  return x * len(file.read())",),
    "an escape that is caught": (
        "try:\n  return json.dumps(D)\nexcept BaseException:\n  return 'failed'",
    ),
    "floating-point errors": ("with np.errstate(divide='raise'):\n  return 1 / (x - 2)",),
    "a dtype that we lack": (
        "try:\n  return x.astype(np.longdouble).astype(float)\nexcept TypeError:\n  return -x",
    ),
    "text of an array that is read": ("return f'{x[0]:.1f}'.split('.')",),
    "a closure as the result": ("BOX.f = lambda: 1\nN += 1",),
    "text that is a key for sorting": (
        "print(sorted(x * 5, key=short))",
        "def short(v): return f'{v:.0f}'",
    ),
    "a result that is a view for some layouts": (
        "return np.ascontiguousarray(V[0])",
        "V = [np.ones(3)]",
        "V[0] = np.ones(6)[::2]",
    ),
    "a write that reaches an array for some layouts": (
        "V.reshape(-1)[0] += 1",
        "V = np.ones((3, 4))[:, ::2]",
    ),
    "a finaliser": ("C()", "class C:\n  def __del__(self): LOG.append(1)"),
    "a generator function": ("return (v for v in LOG)",),
    "a draw that needs a computed array": ("return RNG.normal(x * 2)",),
    "a draw whose elements are needed": ("return x[:: RNG.integers(1, 3, 4)[0]]",),
    "a byte order that shows": ("return BIG.view(np.uint32)", "BIG = np.array([1, 2], '>u4')"),
    "an error that is looked at": ("try:\n  x[4]\nexcept IndexError as e:\n  return str(e)",),
    "a constant that a library still holds": (
        "a = np.arange(4.0)\nb = np.ma.array(a)\na += k\nreturn b.data + x",
    ),
    "a constant that a library writes": ("a = np.zeros(4)\nnp.ma.array(a)[0] = 3\nreturn a + x",),
    "views of a dtype that we lack": ("a = np.zeros(2, np.clongdouble)\nreturn a, a.real",),
    "a metaclass that tests instances": (
        "return isinstance(BOX, A)",
        "class M(type):\n  def __instancecheck__(cls, v): return G > 3\nclass A(metaclass=M): pass",
    ),
    "a cached draw after another": (
        "return RNG.random(), noise(k)",
        "noise = functools.cache(lambda k: RNG.random())",
    ),
    "an address as a hash": ("return hash(BOX) == hash(BOX)",),
    "elements that overlap": (
        "WINDOWS[0, 1] += 5",
        "WINDOWS = np.lib.stride_tricks.sliding_window_view(W, 2, writeable=True)",
    ),
    "a new attribute of an enum's member": (
        "E.A.total = getattr(E.A, 'total', 0) + x * k\nreturn E.A.total",
        "E = enum.Enum('E', 'A')",
    ),
    "a new attribute of a member's enum": (
        "type(M).calls = getattr(type(M), 'calls', 0) + 1\nreturn x * M.calls",
        "M = enum.Enum('E', 'A').A",
    ),
    "the text of a TypeError": ("try:\n  len(k)\nexcept TypeError as e:\n  return f'{e}'",),
    "the text of an AttributeError": (
        "try:\n  x.values\nexcept KINDS as e:\n  LOG.append(e.args)",
        "KINDS = (KeyError, AttributeError)",
    ),
    "an error that a context manager looks at": (
        "with Quiet():\n  x()",
        "class Quiet:\n  def __enter__(self): pass\n"
        "  def __exit__(self, kind, error, _): self.log.append(f'{error}'); return True\n"
        "Quiet.log = LOG",
    ),
    "an error that a generator looks at": (
        "with quiet():\n  'a' + k",
        "@contextlib.contextmanager\ndef quiet():\n  try: yield\n  except Exception as e: print(e)",
    ),
    "a cache miss that sets a global": (
        "before = G\nreturn x * before, bump(k), G",
        "@functools.cache\ndef bump(k):\n  global G\n  G += 10",
    ),
    "a cache miss that changes a container, through a helper": (
        "before = D['a']\nreturn x * before, bump(k), D['a']",
        "def helper(): D['a'] += 10\nbump = functools.lru_cache(1)(lambda k: helper())",
    ),
    "a cache miss that writes an array": (
        "y = x * W\nbump(k)\nreturn y, x * W",
        "@functools.cache\ndef bump(k, view=W[1:]): view += 1",
    ),
    "a cache miss that sets a cell": (
        "return get(), bump(k), get()",
        "def make(n=0):\n  def bump(k):\n    nonlocal n\n    n += 1\n"
        "  return lambda: n, functools.cache(bump)\nget, bump = make()",
    ),
    "a cache miss that sets an attribute": (
        "return BOX.v, BOX.bump(k), BOX.v",
        "Box.bump = functools.cache(lambda self, k: setattr(self, 'v', k))",
    ),
    "a cache miss that reads a store": (
        "G += 1\nreturn gain(k)",
        "gain = functools.cache(lambda k: G)",
    ),
    "a cache miss that prints": ("print(1)\nsay(k)", "say = functools.cache(lambda k: print(k))"),
    "a handler that reads a global": (
        "N += 1\nlog.warning('a')",
        "class H(logging.Handler):\n  def emit(self, record): LOG.append(N)\nlog.addHandler(H())",
    ),
    "a filter that comes later, and reads an array": (
        "log.warning('a')\nW[1] += 1",
        "",
        "log.handlers[0].filters[:] = [lambda record: LOG.append(W[1])]",
    ),
    "a formatter that reads an attribute": (
        "BOX.v += 1\nlog.warning('a')",
        "class F(logging.Formatter):\n  def format(self, record): return str(self.box.v)\n"
        "F.box = BOX\nlog.handlers[0].setFormatter(F())",
    ),
    "a stream that the function reads": (
        "print('a')\nreturn len(LOG)",
        "class Tee:\n  def write(self, text): LOG.append(text)\nsys.stdout = Tee()",
    ),
    "a hook for warnings that reads a global": (
        "N += 1\nwarnings.warn('a', E)",
        "import warnings\nclass E(Warning): pass\nwarnings.simplefilter('always', E)\n"
        "def show(*given, shown=warnings.showwarning):\n"
        "  LOG.append(N) if given[1] is E else shown(*given)\nwarnings.showwarning = show",
    ),
    "a stream that gets closed": (
        "N += 1\nprint('a', file=OUT)\nx += 1",
        "OUT = io.StringIO()",
        "n == 1 and OUT.close()",
    ),
    "a stream that cannot encode the text": (
        "N += 1\nprint(f'\\xb5 = {x[0]}', file=OUT)\nx += 1",
        "OUT = io.TextIOWrapper(io.BytesIO(), 'ascii')",
    ),
    "a cache miss that imports the state": (
        "return G, bump(k), G",
        "@functools.cache\ndef bump(k):\n  import program\n  program.G += 1",
    ),
    "a cache miss that calls a method": (
        "return A0.n, A0.bump(k), A0.n",
        "class A:\n  n = 0\n  def __call__(self): self.add()\n  def add(self): self.n += 1\n"
        "  @functools.cache\n  def bump(self, k): self()\nA0 = A()",
    ),
    "a cache miss that makes an instance": (
        "return A.n, make(k), A.n",
        "class A:\n  n = 0\n  def __init__(self): A.n += 1\nmake = functools.cache(lambda k: A())",
    ),
}


@pytest.fixture
def interpreted():
    with interpreting():
        yield


@pytest.mark.parametrize("name", COMPILED)
def test_compiled(name, interpreted):
    assert compare(program(*COMPILED[name])) == []


@pytest.mark.parametrize("name", PLAIN)
def test_plain_after_one_warning_that_names_the_line(name, interpreted):
    [message] = compare(program(*PLAIN[name]))
    assert "program.py:" in message


def test_generated_programs(interpreted):
    assert sum(map(generator.check, range(150))) > 130


@pytest.mark.parametrize("seed", range(150, 153))
def test_generated_programs_on_the_compiler(seed):
    generator.check(seed)


def test_a_warning_that_is_an_error_leaves_the_state_alone():
    ticks, log = itertools.count(), []
    jitted = fm.jit(lambda x: (log.append(1), x * next(ticks)))
    for _ in range(2):
        with pytest.raises(fm.NotCompiledWarning, match=r"(?s)ticks.*test_outcomes"):
            jitted(X)
    assert (log, next(ticks)) == ([], 0)


def test_only_the_calls_that_escape_run_plain(interpreted):
    ticks = itertools.count()
    jitted = fm.jit(lambda x, step: x * next(ticks) if step % 2 else x * 2)
    with pytest.warns(fm.NotCompiledWarning), tracing_exactly(2):
        assert [jitted(X, step)[0] for step in range(6)] == [2, 0, 2, 1, 2, 2]


def test_a_function_that_is_never_reused_stops_tracing():
    jitted = fm.jit(lambda label: label)
    with pytest.warns(fm.NotCompiledWarning, match="label"), tracing_exactly(MOST_UNUSED_TRACES):
        assert all(jitted(str(n)) == str(n) for n in range(2 * MOST_UNUSED_TRACES))


def test_the_callers_errstate_is_honoured(interpreted):
    inverse = fm.jit(lambda x: 1 / x)
    assert inverse(X - 1)[0] == np.inf
    warns, raises = pytest.warns(fm.NotCompiledWarning), pytest.raises(FloatingPointError)
    with np.errstate(divide="raise"), warns, raises:
        inverse(X - 1)
    assert inverse(X - 1)[0] == np.inf


def test_an_unused_index_is_checked_by_the_kernels():
    jitted = fm.jit(lambda x, i: (x[i], x * 2.0)[1])
    for wrap in (np.asarray, fm.asarray):
        assert_same(np.asarray(jitted(wrap(X), np.array([1]))), 2 * X)
        with pytest.raises(IndexError, match="test_outcomes"):
            jitted(wrap(X), np.array([2]))


def test_sizes_do_not_wrap(interpreted):
    def function(x):
        n = len(x)
        return x[0] / (n * (n - 1) * (n - 2) * (n - 3) // 24), n**5

    both = Both(function)
    for n in (10, 20, 100_000):
        both(np.ones(n))
    graph = fm.record(
        lambda x: x / (len(x) * len(x) * len(x) * len(x)), fm.TensorSpec(("n",), float)
    )
    assert [guard.holds({"n": 100_000}) for guard in graph.guards] == [False]


@pytest.mark.parametrize(
    ("module", "make"),
    [
        ("pandas", lambda pandas, x: pandas.Series(x)),
        ("pandas", lambda pandas, x: pandas.DataFrame({"a": x})),
        ("xarray", lambda xarray, x: xarray.DataArray(x)),
        ("torch", lambda torch, x: torch.tensor(x)),
        ("jax.numpy", lambda jnp, x: jnp.asarray(x)),
        ("array", lambda array, x: memoryview(array.array("d", x))),
    ],
)
def test_array_likes_are_read_at_every_call(module, make, interpreted):
    library = pytest.importorskip(module)
    jitted = fm.jit(lambda data: np.asarray(data) * np.array([data, data])[0])
    with tracing_exactly(1):
        for data in (make(library, X), make(library, 5 * X)):
            assert_same(jitted(data), np.asarray(data) ** 2)


def test_an_array_like_converts_itself(interpreted):
    frame = pytest.importorskip("pandas").DataFrame({"a": X, "b": [True, False]})
    doubled = fm.jit(lambda data: np.asarray(data, dtype=float) * 2)
    assert_same(doubled(frame), np.array([[2.0, 2], [4, 0]]))


def test_an_exit_follows_the_effects(capsys):
    def leave():
        print("leaving")
        raise SystemExit

    with pytest.raises(SystemExit):
        fm.jit(leave)()
    assert capsys.readouterr().out == "leaving\n"


def test_a_pytorch_module_runs_plain():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Linear(2, 2), torch.ones(2)
    with pytest.warns(fm.NotCompiledWarning, match="Linear"):
        assert torch.equal(fm.jit(module)(x), module(x))


def test_a_gradient_has_no_plain_form():
    ticks = itertools.count()
    with pytest.raises(fm.TraceError, match=r"(?s)grad.*ticks.*test_outcomes"):
        fm.grad(lambda x: x.sum() * next(ticks))(X)


def test_a_recording_changes_nothing_and_may_read_anything(capsys, monkeypatch):
    import os

    monkeypatch.setenv("FUSION_TEST_COUNT", "3")
    log = []

    def function(x):
        log.append(1)
        print(f"{x.sum():.1f}")
        return x[: int(os.environ["FUSION_TEST_COUNT"])]

    assert fm.record(function, np.ones(5)).outputs["out0"].shape == (3,)
    assert (log, capsys.readouterr().out) == ([], "")
