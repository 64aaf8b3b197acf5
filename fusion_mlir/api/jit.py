"""`fm.jit`: traces a function once for each kind of call, and replays that trace afterwards."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, overload

import attrs

from fusion_mlir import settings
from fusion_mlir.compiler.plans import plan_for
from fusion_mlir.errors import DTypeError, FusionError, TraceError
from fusion_mlir.ir import guards
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.devices import Device, get_device
from fusion_mlir.tensor.stream import EndlessTrace
from fusion_mlir.tracing import blame
from fusion_mlir.tracing.arrays import Relocation, TraceOptions
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.host import GuardFailure
from fusion_mlir.tracing.replay import TraceFinalizer, holds_array, make_store
from fusion_mlir.tracing.sequences import ItemsNeeded
from fusion_mlir.tracing.trace import Trace, Transformed, active, tracing

MOST_TRACES = 64  # For one function. The one used least lately makes room.


@attrs.frozen
class Choices:
    device: str | None = None
    fuse: bool = True
    portable: bool = False


class Jitted(Transformed):
    """A function under `fm.jit`."""

    def __init__(self, function: Callable[..., Any], choices: Choices) -> None:
        functools.update_wrapper(self, function, updated=())
        self._choices = choices
        self._replays: tuple[Callable[..., Any], ...] = ()  # The latest to be used comes first.
        self._history = ShapeProfile()
        self._lock = forks.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            return self._inline(args, kwargs)
        replays = self._replays
        for replay in replays:
            result = replay(args, kwargs)
            if type(result) is not GuardFailure:
                if replay is not replays[0]:
                    self._put_first(replay)
                return result
        return self._call_cold(replays, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._picklable, self._choices)

    @functools.cached_property
    def _picklable(self) -> Callable[..., Any]:
        """Pickle finds a function by its name, which under a decorator leads here instead."""
        function = self.__wrapped__
        if not isinstance(function, types.FunctionType) or _named(function) is not self:
            return function
        parts = function.__code__, function.__globals__, None, function.__defaults__
        copy = types.FunctionType(*parts, function.__closure__)
        copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
        copy.__qualname__ = f"{function.__qualname__}._picklable"
        return copy

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace, function = active.get(), self.__wrapped__
        assert trace is not None
        return trace.callable(function)(*args, **kwargs)

    def _put_first(self, replay: Callable[..., Any]) -> None:
        others = (other for other in self._replays if other is not replay)
        self._replays = (replay, *others)[:MOST_TRACES]

    def _call_cold(
        self, tried: tuple[Callable[..., Any], ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self._lock:
            reason = "first call"
            # Another thread may have traced meanwhile. The latest trace gives the reason.
            for replay in reversed([r for r in self._replays if r not in tried[1:]]):
                result = replay(args, kwargs)
                if type(result) is not GuardFailure:
                    return result
                reason = result.reason
            ending = self._trace(args, kwargs)
            trace, name = ending.trace, getattr(self, "__qualname__", repr(self.__wrapped__))
            plan = None
            if ending.outputs:
                plan = plan_for(
                    ending.graph,
                    trace.arrays.device,
                    fuse=self._choices.fuse,
                    portable=self._choices.portable,
                    reason=f"{name}: {reason}",
                )
            finished = ending.replay(plan)
            if trace.volatile is None:
                self._put_first(finished.warm)
            elif not self._history.is_volatile:
                settings.log(
                    "compiles", f"{name} is traced at every call, because {trace.volatile}"
                )
            trace.arrays.history.is_volatile |= trace.volatile is not None
            self._history = trace.arrays.history
        ending.make_side_effects()
        trace.close()
        return finished.first()

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TraceFinalizer:
        """Tries the most general trace first, then ones that fix sizes and captured contents."""
        device = self._choices.device
        attempt = TraceOptions(
            get_device(device), device is not None, symbolic=True, open_integers=True
        )
        while True:
            trace = Trace.start(self.__wrapped__, attempt, self._history.copy())
            try:
                return _run(trace, self.__wrapped__, args, kwargs)
            except Relocation as relocation:
                attempt = attrs.evolve(attempt, device=relocation.device, device_is_fixed=True)
            except EndlessTrace as error:
                raise blame.without_our_frames(error) from None
            except ItemsNeeded:
                attempt = attrs.evolve(attempt, open_integers=False)
            except Exception as error:
                if trace.arrays.has_open_integers:
                    attempt = attrs.evolve(attempt, open_integers=False)
                    continue
                if trace.arrays.sizes:
                    attempt = attrs.evolve(attempt, symbolic=False)
                    continue
                if trace.arrays.could_pin and isinstance(error, TraceError):
                    attempt = attrs.evolve(attempt, pinned=True)
                    continue
                if isinstance(error, FusionError):
                    raise blame.without_our_frames(error) from None
                _make_plain_stores(trace)
                raise


def _run(
    trace: Trace, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> TraceFinalizer:
    program = trace.program
    with (
        blame.blaming(function),
        tracing(trace),
        guards.assuming(trace.arrays.sizes) as assumptions,
    ):
        program.guard(f"len(args) == {len(args)}", "the number of arguments changed")
        same_keywords = f"list(kwargs) == {list(kwargs)!r}" if kwargs else "not kwargs"
        program.guard(same_keywords, "the keywords changed")
        if args and hasattr(args[0], "__dict__"):
            trace.arrays.owner = id(args[0])
        positional = [
            trace.read(f"args[{position}]", value, name, argument=True)
            for position, (name, value) in enumerate(zip(_names(function, args), args, strict=True))
        ]
        keywords = {
            name: trace.read(f"kwargs[{program.literal(name)}]", value, name, argument=True)
            for name, value in kwargs.items()
        }
        trace.passed.add(program.let(program.constant(function), function))  # If it is `self`.
        result = trace.callable(function)(*positional, **keywords)
        return TraceFinalizer(trace, result, assumptions.guards)


def _make_plain_stores(trace: Trace) -> None:
    """The side effects of a function that raised an error of its own."""
    with tracing(trace):
        for store in trace.finish_stores():
            if not holds_array(store.value):
                make_store(store, trace)


def _names(function: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [names[n] if n < len(names) else f"argument {n}" for n in range(len(args))]


def _named(function: types.FunctionType) -> Any:
    """What the function's qualified name refers to now."""
    first, *rest = function.__qualname__.split(".")
    found = function.__globals__.get(first)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, found)


@overload
def jit(
    function: Callable[..., Any],
    *,
    device: str | Device | None = None,
    fuse: bool = True,
    portable: bool = False,
) -> Jitted: ...
@overload
def jit(
    *, device: str | Device | None = None, fuse: bool = True, portable: bool = False
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    device: str | Device | None = None,
    fuse: bool = True,
    portable: bool = False,
) -> Any:
    """Compiles a function of NumPy arrays or Tensors, as `@jit` or `@jit(device="cuda")`.

    A call gives what `function` would give, with its writes to arguments, or raises TraceError.
    `fuse=False` makes one kernel of each primitive; `portable=True` uses only the linalg lowering.
    """
    choices = Choices(None if device is None else str(device), fuse, portable)
    if function is None:
        return functools.partial(jit, device=device, fuse=fuse, portable=portable)
    if not callable(function):
        raise DTypeError(f"jit takes a function, not {type(function).__name__}")
    return Jitted(function, choices)
