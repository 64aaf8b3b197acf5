"""Functions under `functools.lru_cache`. Each call asks the real cache, among its guards."""

from __future__ import annotations

import functools
import gc
import itertools
import threading
import types
from typing import Any

from fusion_mlir.ir import pytree
from fusion_mlir.tracing import context, opaque, reach
from fusion_mlir.tracing.attempts import NotCompiled

KIND = type(functools.cache(print))

_pending = threading.local()  # The answers for a call whose guards have not all passed yet.


class Memoised(opaque.Opaque):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, (real, variable, label) = context.current(), context.origin(self)
        program, given = trace.program, opaque.on_host((*args, *kwargs.values()))[1]
        # A miss runs the real function, which is harmless only if its place does not matter.
        is_ordered = trace.messages and not reach.is_silent(trace, real.__wrapped__, given)
        # A library may read attributes that no code names, which matters once one has changed.
        by_name = not (trace.changes() or any(slot.is_written for slot in trace.arrays.slots))
        if is_ordered or reach.shares_state(trace, real.__wrapped__, given, by_name=by_name):
            _require_hit(self, args, kwargs, given)
        position, trace.cached_calls = trace.cached_calls, trace.cached_calls + 1
        ask = functools.partial(_ask_once, program.examples.get("kwargs", {}), position, real)
        bound = program.constant(_ask_once), "kwargs", str(position), variable
        callee = program.call(functools.partial, *bound)
        program.after_guards.add(program.call(_forget))
        return trace.read(*opaque.read_call(ask, args, kwargs, callee), f"{label}()")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _ask_once(call: Any, position: int, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The traces that one call makes or tries share their answers, so the cache counts one."""
    if getattr(_pending, "call", None) is not call:
        _pending.call, _pending.answers = call, {}
    answers, key = _pending.answers, (position, cached, _key(args, kwargs, None, is_typed=True))
    if key not in answers:
        answers[key] = cached(*args, **kwargs)
    return answers[key]


def _forget() -> None:
    vars(_pending).clear()


def _require_hit(stand_in: Memoised, args: Any, kwargs: Any, given: Any) -> None:
    trace, (real, variable, label) = context.current(), context.origin(stand_in)
    if not trace.changes() and trace.options.frozen:
        return  # A recording runs only once.
    keys = (x for x in pytree.leaves(given) if not opaque.is_constant(x))
    if trace.changes() and not all(map(opaque.has_only_identity, keys)):
        raise NotCompiled(f"it calls the cached {label} after a store", "call that first")
    trace.program.guard_same(variable, real, label)
    if not trace.read(*opaque.read_call(_Table(real), args, kwargs), f"the cache of {label}"):
        cause = f"the cached {label} shares state with it, and has no result yet"
        raise NotCompiled(cause, "call that once beforehand")


class _Table:
    """Tells whether a cache has a result, without calling it. In another layout it finds none."""

    def __init__(self, cached: Any) -> None:
        parts = [each for each in gc.get_referents(cached) if each is not vars(cached)][::-1]
        self._results = next((each for each in parts if type(each) is dict), {})
        self._mark = next((each for each in parts if type(each) is object), None)
        self._is_typed = cached.cache_parameters()["typed"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> bool:
        return _key(args, kwargs, self._mark, is_typed=self._is_typed) in self._results


def _key(args: Any, kwargs: Any, mark: object, *, is_typed: bool) -> Any:
    key = (*args, mark, *itertools.chain(*kwargs.items())) if kwargs else args
    if is_typed:
        key += tuple(map(type, (*args, *kwargs.values())))
    return key[0] if len(key) == 1 and type(key[0]) in (int, str) else key
