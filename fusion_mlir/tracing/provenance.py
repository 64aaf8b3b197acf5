"""Tells the user's code, which is traced, from libraries, which are only called."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import types
from typing import Any

import numpy as np

_ARRAY_PACKAGES = ("numpy", "scipy", "ml_dtypes", "fusion_mlir")
# What these give follows from their arguments alone.
_PURE_PACKAGES = frozenset((
    *_ARRAY_PACKAGES, "_functools", "_operator", "abc", "attr", "attrs", "bisect", "builtins",
    "cmath", "collections", "copy", "dataclasses", "enum", "fractions", "functools", "itertools",
    "logging", "math", "numbers", "operator", "re", "string", "types", "typing", "warnings",
))  # fmt: skip
_FILE_READERS = (np.load, np.loadtxt, np.fromfile, np.genfromtxt, np.fromregex, open, input)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD_FOLDER = os.path.dirname(os.__file__)


def module_name(thing: Any) -> str:
    """The module that a function, class, module or instance comes from."""
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    if isinstance(thing, types.FunctionType):
        return str(thing.__globals__.get("__name__"))
    if isinstance(thing, types.MethodType | types.BuiltinMethodType):
        owner = thing.__self__
        return str(thing.__module__) if owner is None else module_name(owner)
    if isinstance(thing, type) or inspect.isroutine(thing):
        return str(getattr(thing, "__module__", "builtins"))
    return str(type(thing).__module__)


def package(thing: Any) -> str:
    return module_name(thing).partition(".")[0]


def _file(thing: Any) -> str:
    return getattr(sys.modules.get(module_name(thing)), "__file__", None) or ""


def is_third_party(thing: Any) -> bool:
    return package(thing) not in _ARRAY_PACKAGES and any(p in _file(thing) for p in _INSTALLED)


def is_library(thing: Any, own_package: str) -> bool:
    """Whether `thing` is defined outside the user's code, which may itself be installed."""
    name = package(thing)
    if name in _ARRAY_PACKAGES or name in sys.builtin_module_names:
        return True
    if is_third_party(thing):
        return name != own_package
    return _file(thing).startswith(_STANDARD_FOLDER)


def is_random(thing: Any) -> bool:
    return module_name(thing).startswith("numpy.random") or package(thing) in ("random", "secrets")


def is_pure(thing: Any) -> bool:
    """Whether a library's callable, class or module holds and reads no state that may change."""
    if isinstance(thing, types.MethodType | types.BuiltinMethodType) and thing.__self__ is not None:
        return is_pure(thing.__self__)
    if isinstance(thing, np.ufunc) or module_name(thing).startswith("numpy.lib._index_tricks"):
        return True
    stateless = types.ModuleType | types.FunctionType | types.BuiltinFunctionType | type
    if not isinstance(thing, stateless | type(np.sum) | types.MethodDescriptorType):
        return package(thing) in ("typing", "operator")
    reads_files = any(thing is reader for reader in _FILE_READERS)
    return package(thing) in _PURE_PACKAGES and not reads_files and not is_random(thing)


def compares_identity(code: types.CodeType) -> bool:
    """Whether the code uses `is`, other than to branch on None. No stand-in can intercept it."""
    return uses(code, "IS_OP")


@functools.lru_cache(1024)
def uses(code: types.CodeType, instruction: str) -> bool:
    nested = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return dis.opmap[instruction] in code.co_code[::2] or any(uses(c, instruction) for c in nested)


def is_at(frame: types.FrameType, *instructions: str) -> bool:
    """Whether the frame is running one of these, and not a C function that it called."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in instructions
