"""What rewritten code calls in place of its loops, branches and conditions."""

from __future__ import annotations

import builtins
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fusion_mlir.errors import TraceError
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import containers, context, numbers, opaque
from fusion_mlir.tracing.attempts import Place, Restart
from fusion_mlir.tracing.control import conditions, heap
from fusion_mlir.tracing.control.branches import Branch, Raised
from fusion_mlir.tracing.control.choices import matches, present, returned
from fusion_mlir.tracing.control.conditions import (
    both,
    choose,
    decided,
    either,
    is_bool,
    is_in,
    negated,
    truth,
)
from fusion_mlir.tracing.control.heap import Slot
from fusion_mlir.tracing.control.iterables import iterable
from fusion_mlir.tracing.control.kinds import is_number
from fusion_mlir.tracing.control.loops import Loop
from fusion_mlir.tracing.control.number_lists import looked_up
from fusion_mlir.tracing.control.unification import MayChoose

__all__ = [
    "both", "bound", "branch", "choose", "collect", "consumed", "converted", "decided", "each",
    "either", "first", "growing_list", "is_bool", "is_in", "iterable", "looked_up", "loop",
    "matches", "negated", "partial", "present", "raising", "repeat", "returned", "search", "taken",
    "truth",
]  # fmt: skip

growing_list, partial = containers.local_list, functools.partial


class Site(NamedTuple):
    """A loop or a branch in the source, and the frame's variables that matter to it."""

    place: Place
    reached: tuple[str, ...]  # Those whose objects it may read or change.
    restored: tuple[str, ...]  # Those that it assigns, and that it or later code reads.
    merged: tuple[str, ...]  # Those of the latter that later code, or the next step, reads.
    stop: str | None
    optional: tuple[str, ...]  # Those whose readers expect None or a string, as the data decides.


def _variables(cells: types.FunctionType, site: Site) -> dict[Slot, str]:
    found = dict(zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True))
    optional = site.optional if context.current().options.choices else ()
    return {heap.variable(found[x]): MayChoose(x) if x in optional else x for x in site.restored}


def _roots(frame: types.FrameType, site: Site) -> list[Any]:
    held = frame.f_locals
    return [held[name] for name in site.reached if name in held]


class _PlainBranch:
    def __init__(self, taken: bool) -> None:
        self._next = taken

    def __enter__(self) -> bool:
        self._next = not self._next
        return not self._next

    def __exit__(self, *_: object) -> None:
        pass


def branch(cells: types.FunctionType, fields: Any, test: Any) -> Branch | _PlainBranch:
    """A context to enter once for each arm, which says whether to run that."""
    site = Site(*fields)
    if type(condition := conditions.decided(site.place, test)) is bool:
        return _PlainBranch(condition)
    variables = _variables(cells, site)
    dead = {slot for slot, name in variables.items() if name not in site.merged}
    return Branch(site.place, condition.value, _roots(sys._getframe(1), site), variables, dead)


def _loop(cells: types.FunctionType, site: Site, **source: Any) -> Iterator[Any]:
    roots = functools.partial(_roots, sys._getframe(2), site)
    variables = _variables(cells, site)
    stop = next((slot for slot, name in variables.items() if name == site.stop), None)
    return Loop(site.place, roots, variables, stop, **source).run()


def loop(cells: types.FunctionType, fields: Any, items: Any) -> Iterator[Any]:
    return _loop(cells, Site(*fields), iterable=items)


def repeat(cells: types.FunctionType, fields: Any, test: Callable[[], Any]) -> Iterator[Any]:
    return _loop(cells, Site(*fields), test=test)


def each(
    place: Place, items: Any, visit: Callable[[Any], Any], add: Any, has_closures: bool
) -> None:
    """One `for` of a comprehension, whose items go to `add`.

    With `has_closures`, `visit` gives a list of one closure over the step's variables.
    """
    stop = add.is_over if isinstance(add, _Search) else None
    variables = {} if stop is None else {stop: "fm.result"}
    loop = Loop(place, lambda: [visit, add], variables, stop, iterable=items)
    scopes = [scope.__closure__ for item in loop.run() for scope in visit(item) if has_closures]
    # Each step has its own variables here. In Python, all of its closures see the last values.
    for scope in scopes:
        for cell, last in zip(scope, scopes[-1], strict=True):
            cell.cell_contents = last.cell_contents


class _Search:
    def __init__(self, wanted: bool) -> None:
        self._wanted, self.is_over = wanted, heap.variable(types.CellType(False))

    def __call__(self, item: Any) -> None:
        self.is_over.set(truth(item) if self._wanted else negated(item))


class _First(_Search):
    def __init__(self, default: Any) -> None:
        super().__init__(wanted=True)
        self.item = default

    def __call__(self, item: Any) -> None:
        self.item = item
        self.is_over.set(True)


def first(function: Any, fill: Callable[[Any], object], default: Any) -> Any:
    """`next` of a generator, with a default."""
    if function is not builtins.next:
        return function(iter(collect(fill)), default)
    fill(found := _First(default))
    return found.item


def search(function: Any, fill: Callable[[Any], object]) -> Any:
    """`any` or `all` of a generator, which ends at the first item that settles it."""
    if function not in (builtins.any, builtins.all):
        return function(iter(collect(fill)))
    fill(found := _Search(function is builtins.any))
    return found.is_over.get() if function is builtins.any else negated(found.is_over.get())


def consumed(
    place: Place, function: Any, fill: Callable[[Any], object], /, *args: Any, **kwargs: Any
) -> Any:
    """A built-in that takes all of a generator, on a list of the items if nothing can tell."""
    mutable = [x for x in (*args, *kwargs.values()) if not (_is_scalar(x) or opaque.is_constant(x))]
    is_builtin = any(_real(function) is each for each in (sum, min, max, list, tuple))
    if is_builtin and kwargs.get("key") is None and all(type(x) is Tensor for x in mutable):
        before = [x._storage.read() for x in mutable]
        items = collect(fill)
        if all(x._storage.read() is value for x, value in zip(mutable, before, strict=True)):
            return function(items, *args, **kwargs)
    raise _lazy(place)


def taken(place: Place, function: Any, item: Any) -> Any:
    """A generator's item for `sum`, `min` or `max`, which must not see a later change to it."""
    if _is_scalar(item):
        return item
    if type(item) is Tensor and _real(function) is sum:
        return copy.copy(item)
    raise _lazy(place)


def _lazy(place: Place) -> Restart:
    return Restart(lazy=context.current().options.lazy | {place})


def _real(function: Any) -> Any:
    return getattr(context.current().origins.get(id(function)), "real", function)


def _is_scalar(item: Any) -> bool:
    return is_number(item) or type(item) is numbers.Deferred


def converted(function: Any, found: Any) -> Any:
    return truth(found) if function is bool else function(found)


def collect(fill: Callable[[Callable[[Any], None]], object]) -> list[Any]:
    """A list comprehension."""
    made = containers.local_list([])
    fill(made.append)
    return made if containers.mirror_of(made).buffered else containers.released(made)


def raising(name: str, message: str) -> None:
    """Comes before each `raise`. Under a traced condition, it ends the arm in that one's place."""
    trace = context.current()
    if trace.flow.regions and trace.flow.regions[-1].index is None:
        if trace.options.frozen and trace.features.catches_errors:
            raise TraceError("a recorded function cannot both raise on its data and catch errors")
        raise Raised(name, message)


def bound(is_bound: Any, name: str, value: Any) -> Any:
    """The value of a variable that is assigned only on some paths."""

    def unbound() -> None:
        message = f"cannot access local variable {name!r} where it is not associated with a value"
        raising("UnboundLocalError", message)
        raise UnboundLocalError(message)

    if is_bound is not True:
        frame = sys._getframe(1)
        choose((frame.f_code.co_filename, frame.f_lineno, -1), is_bound, lambda: None, unbound)
    return value
