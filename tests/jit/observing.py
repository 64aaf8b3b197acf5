"""Runs one Python program with and without `fm.jit`, and compares all that can be observed."""

import collections
import contextlib
import enum
import functools
import io
import logging
import sys
import types
import warnings

import numpy as np

import fusion_mlir as fm
from fusion_mlir.api.jit import Jitted

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)


def describe(root):
    """Everything that `root` reaches as plain data, with which objects and memory are shared."""
    seen, arrays = {}, []

    def walk(value):
        value = value.__wrapped__ if isinstance(value, Jitted) else value
        kind = type(value)
        if isinstance(value, enum.Enum) or (isinstance(value, PLAIN) and not _has_dict(value)):
            return kind.__name__, repr(value)
        if kind is not tuple:
            if id(value) in seen:
                return "the same as", seen[id(value)][0]
            seen[id(value)] = len(seen), value
        return kind.__name__, contents(value), attributes(value)

    def contents(value):
        if isinstance(value, np.ndarray):
            shared = [n for n, other in enumerate(arrays) if np.shares_memory(value, other)]
            arrays.append(value)
            return str(value.dtype), repr(value.tolist()), value.flags.writeable, shared
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        if isinstance(value, dict):
            return [(walk(key), walk(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | collections.deque):
            return [walk(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, map(describe, value)))
        return repr(value) if isinstance(value, PLAIN) else None

    def attributes(value):
        owner = value if isinstance(value, type | types.FunctionType) else type(value)
        if owner.__module__ not in ("program", "types", "builtins"):
            return None
        if isinstance(value, types.ModuleType) and value.__name__ != "settings":
            return None
        slots = {
            name: getattr(value, name, None) for name in vars(type(value)).get("__slots__", ())
        }
        named = {**slots, **getattr(value, "__dict__", {})}
        return [(name, walk(held)) for name, held in named.items() if not name.startswith("__")]

    return walk(root)


def _has_dict(value):
    return hasattr(value, "__dict__")


def observe(source, decorator):
    """What each step of the program's generator `run()` gives, changes and prints."""
    module, output, steps = types.ModuleType("program"), io.StringIO(), []
    logger, handler = logging.getLogger("program"), logging.StreamHandler(output)
    handler.setFormatter(logging.Formatter("%(levelname)s %(funcName)s:%(lineno)d %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    np.random.seed(0)

    def call(function, *args, **kwargs):
        try:
            return function(*args, **kwargs)
        except fm.TraceError:
            raise
        except Exception as error:
            kinds = (kind for kind in type(error).__mro__ if not issubclass(kind, fm.FusionError))
            return f"raises {next(kinds).__name__}"

    vars(module).update(np=np, jit=decorator, call=call, log=logger)
    sys.modules["program"] = module
    with contextlib.redirect_stdout(output), np.errstate(all="ignore"):
        exec(_compiled(source), vars(module))
        for result in module.run():
            state = {k: v for k, v in vars(module).items() if k.isupper() or k == "settings"}
            steps.append((describe((result, state)), output.getvalue(), np.random.get_state()[2]))
    return steps


@functools.lru_cache(1)
def _compiled(source):
    return compile(source, "program.py", "exec")


def compare(source):
    """Fails at the first difference. Gives the messages of the NotCompiledWarnings."""
    expected = observe(source, lambda function: function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fm.NotCompiledWarning)
        found = observe(source, fm.jit)
    assert expected, "the program observes nothing"
    for number, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert got == wanted, f"step {number} {_first_difference(got, wanted)} in\n{source}"
    return [str(each.message) for each in caught if each.category is fm.NotCompiledWarning]


def _first_difference(got, wanted):
    if isinstance(got, list | tuple) and type(got) is type(wanted) and len(got) == len(wanted):
        pair = next(pair for pair in zip(got, wanted, strict=True) if pair[0] != pair[1])
        if not isinstance(pair[0], int):
            return _first_difference(*pair)
    return f"gives {got!r}, not {wanted!r},"
