"""What the user's code can reach when a call runs it as it is: a cached function, or a handler.

Such code runs before or after the whole of the traced function, so the two must share no state.
"""

from __future__ import annotations

import abc
import builtins
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.tensor.donation import overlap
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import bytecode, opaque, provenance
from fusion_mlir.tracing.context import Tracer, is_a

_REFLECTION = frozenset(("getattr", "setattr", "delattr", "vars", "__dict__", "__setattr__"))
_CONSTRUCTORS = frozenset(("__init__", "__new__"))
_NOT_IMPLICIT = {
    *_CONSTRUCTORS,
    "__annotate__",
    "__annotate_func__",
    "__post_init__",
    "__replace__",
    "__setattr__",
    "__delattr__",
    "__dict__",
    "__weakref__",
}
_CLOSED = types.FunctionType | type | Tensor  # What these hold in a library is not the user's.


class _Variable(NamedTuple):
    holder: int  # The id of a `__dict__`, a class or a cell.
    name: str
    is_assigned: bool


def shares_state(trace: Tracer, *roots: Any, by_name: bool = False) -> bool:
    """Whether one may change what the other reads: the roots' code, and the function so far."""
    mirrors = {id(mirror.real): mirror for listed in trace.mirrors.values() for mirror in listed}
    for each in _reached(roots, trace.package, by_name=by_name):
        if type(each) is _Variable:
            if (mirror := mirrors.get(each.holder)) is not None and (
                (each.is_assigned and each.name in getattr(mirror, "loaded", ()))
                or any(change[1:2] == (each.name,) for change in mirror.changes())
            ):
                return True
        elif is_a(each, np.ndarray | Tensor):
            if any(overlap(each, slot.real) for slot in trace.arrays.slots):
                return True
        elif id(each) in mirrors or (_draws(each) and trace.program.can_rewind):
            return True
    return False


def is_silent(trace: Tracer, *roots: Any) -> bool:
    """Whether the roots' code can neither print nor log."""
    return all(
        each is not print and (provenance.is_pure(each) or provenance.is_users(each, trace.package))
        for each in _reached(roots, trace.package)
        if type(each) is not _Variable
    )


def _draws(thing: Any) -> bool:
    return provenance.module_name(thing).startswith("numpy.random")


def _reached(roots: Any, package: str, *, by_name: bool = False) -> Iterator[Any]:
    """Of a module, only the attributes that some code names. `by_name` adds objects and classes."""
    pending, seen, features = list(roots), dict[int, Any](), bytecode.CodeFeatures()
    holders = list[tuple[Any, Any, bool, set[str]]]()  # The set has the names already followed.
    while pending:
        while pending:
            if opaque.is_constant(thing := pending.pop()) or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            is_own = provenance.is_users(thing, package)
            kind = thing if is_a(thing, type) else type(thing)
            if type(thing) is types.FunctionType and provenance.is_followed(thing):
                features |= bytecode.features(thing.__code__)
                yield from _variables(thing, pending)
            elif is_a(thing, types.ModuleType):
                holders.append((vars(thing), vars(thing), is_own, set()))
                yield from () if is_own else [thing]
            elif by_name and is_own and _is_record(kind):
                holders += [(each, vars(each), is_own, set()) for each in kind.__mro__[:-1]]
                if thing is kind:
                    features |= bytecode.CodeFeatures(attributes=_CONSTRUCTORS)
                else:
                    holders.append((vars(thing), vars(thing), is_own, set()))
            else:
                yield thing
                is_open = provenance.is_pure(thing) and not is_a(thing, _CLOSED)
                if is_own or is_open or is_a(thing, types.MethodType):
                    pending += gc.get_referents(thing)
        is_reflective = not _REFLECTION.isdisjoint(features.globals | features.attributes)
        for holder, held, is_own, followed in holders:
            names = {*features.attributes, *features.assigned}
            if is_a(holder, type):  # Python calls special methods without naming them.
                names |= {name for name in held if name.startswith("__")} - _NOT_IMPLICIT
            if is_reflective and is_own:
                names |= held.keys()
                yield holder
            yield from (_Variable(id(holder), name, name in features.assigned) for name in names)
            pending += map(held.get, names - followed)
            followed |= names


def _is_record(kind: type) -> bool:
    """Whether instances keep all in a `__dict__`, which no library's methods use."""
    bases = (each for each in kind.__mro__ if each not in (object, abc.ABC))
    return bool(kind.__dictoffset__) and not any(
        provenance.is_standard(each) or vars(each).get("__slots__") for each in bases
    )


def _variables(function: types.FunctionType, held: list[Any]) -> Iterator[_Variable]:
    """The globals and cells that the function names. All that it holds is added to `held`."""
    code, scope = function.__code__, function.__globals__
    features = bytecode.features(code)
    held += function.__defaults__, function.__kwdefaults__, vars(function)
    held += [
        *map(sys.modules.get, features.imports),
        scope if "globals" in features.globals else None,
    ]
    held += (scope.get(name, vars(builtins).get(name)) for name in features.globals)
    for name in features.globals | features.assigned:
        yield _Variable(id(scope), name, name in features.assigned)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield _Variable(id(cell), "cell_contents", name in features.assigned)
        held += gc.get_referents(cell)
