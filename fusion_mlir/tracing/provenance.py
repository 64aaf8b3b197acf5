"""The closed list: which code a trace follows, and which libraries it may call.

Whatever is in neither group is opaque, and using it makes the function run as plain Python.
"""

from __future__ import annotations

import os
import sys
import types
from typing import Any

import numpy as np

NUMERIC_PACKAGES = ("numpy", "scipy", "ml_dtypes", "math", "cmath")
# What these modules and their submodules give follows from the arguments alone.
_PURE_MODULES = (
    "_abc", "_bisect", "_collections", "_functools", "_heapq", "_operator", "abc", "attr", "bisect",
    "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions",
    "functools", "heapq", "itertools", "math", "ml_dtypes", "numbers", "numpy", "operator", "re",
    "scipy.fft", "scipy.linalg", "scipy.ndimage", "scipy.signal", "scipy.spatial", "scipy.special",
    "string", "textwrap", "types", "typing",
    "fusion_mlir.api.grad", "fusion_mlir.api.jit", "fusion_mlir.api.random", "fusion_mlir.errors",
    "fusion_mlir.api.operations", "fusion_mlir.ir", "fusion_mlir.ops", "fusion_mlir.tensor",
)  # fmt: skip
_PURE_PREFIXES = tuple(f"{name}." for name in _PURE_MODULES)
_STATEFUL_MODULES = ("numpy.ctypeslib", "numpy.matlib", "numpy.random", "numpy.testing")
# The members of pure modules that read or change files, settings, the clock or addresses.
_STATEFUL_NAMES = frozenset((
    "__import__", "breakpoint", "chdir", "compile", "eval", "exec", "input", "memoryview",
    "open", "redirect_stderr", "redirect_stdout",
    "DataSource", "array2string", "array_repr", "array_str", "datetime64", "from_dlpack",
    "fromfile", "fromregex", "genfromtxt", "get_printoptions", "getbufsize", "geterr", "geterrcall",
    "info", "load", "loadtxt", "memmap", "open_memmap", "printoptions", "read_array", "save",
    "savetxt", "savez", "savez_compressed", "set_printoptions", "setbufsize", "seterr",
    "seterrcall", "show_config", "show_runtime", "sync", "write_array",
))  # fmt: skip
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD_FOLDER = os.path.dirname(os.__file__)


def module_name(thing: Any) -> str:
    """The module that a function, class, module or instance comes from."""
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    if isinstance(thing, types.FunctionType):
        home = str(thing.__globals__.get("__name__"))
        # SciPy wraps its functions in decorators of its own, which keep their `__module__`.
        is_wrapper = home.startswith("scipy._lib.") and str(thing.__module__).startswith("scipy.")
        return thing.__module__ if is_wrapper else home
    owner = getattr(thing, "__objclass__", None) if is_routine(thing) else None
    if isinstance(thing, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        owner = thing.__self__
    if owner is not None:
        return module_name(owner)
    if is_routine(thing) and not isinstance(thing, type):
        return str(getattr(thing, "__module__", None))
    kind = thing if isinstance(thing, type) else type(thing)
    # A class from `exec` or a factory names a module that it is not in, such as `builtins`.
    members = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    is_at_home = not is_python_class(kind) or kind.__qualname__.partition(".")[0] in members
    return str(kind.__module__) if is_at_home else "<dynamic>"


def is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_routine(thing: Any) -> bool:
    kind = type(thing)
    return callable(thing) and (kind.__module__ == "builtins" or hasattr(kind, "__get__"))


def package(thing: Any) -> str:
    return module_name(thing).partition(".")[0]


def is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALLED) or file.startswith(_STANDARD_FOLDER)


def is_standard(thing: Any) -> bool:
    """Whether `thing` belongs to Python itself, to NumPy and its like, or to us."""
    name = package(thing)
    if name in (*NUMERIC_PACKAGES, "fusion_mlir", "attr", *sys.builtin_module_names):
        return True
    return name in sys.stdlib_module_names and is_installed(_file(thing))


def is_users(thing: Any, own_package: str) -> bool:
    """Whether `thing` is defined in the user's code, which may itself be installed."""
    return not is_standard(thing) and (
        package(thing) == own_package or not is_installed(_file(thing))
    )


def _file(thing: Any) -> str:
    return getattr(sys.modules.get(module_name(thing)), "__file__", None) or ""


def is_pure(thing: Any) -> bool:
    """Whether a library's function or class reads and changes nothing but its arguments."""
    if isinstance(thing, np.ufunc):
        return "O->O" not in thing.types[:1] and "OO->O" not in thing.types[:1]
    if not is_standard(thing):
        return False
    module = f"{module_name(thing)}."
    return (
        module.startswith(_PURE_PREFIXES)
        and not module.startswith(_STATEFUL_MODULES)
        and (module == "re." or getattr(thing, "__name__", None) not in _STATEFUL_NAMES)
    )


def is_followed(function: types.FunctionType) -> bool:
    """Whether a trace runs a copy of the function. A closure may hold the user's state."""
    if not is_standard(function):
        return True
    is_numeric = package(function) in (*NUMERIC_PACKAGES, "fusion_mlir")
    return bool(function.__closure__) and not is_numeric and is_pure(function)
