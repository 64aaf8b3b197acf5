"""`fm.jit`: traces a function once for each kind of call, and replays that trace afterwards."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, overload

import attrs

from fusion_mlir.compiler.plans import plan_for
from fusion_mlir.errors import DeviceError, DTypeError, FusionError, NotCompiledWarning, TraceError
from fusion_mlir.ir import guards
from fusion_mlir.ir.data_sizes import SizeScope
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.devices import Device, get_device
from fusion_mlir.tracing import bytecode, error_state, running
from fusion_mlir.tracing.attempts import NotCompiled, TraceOptions
from fusion_mlir.tracing.context import active
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.host import GuardFailure
from fusion_mlir.tracing.python_arithmetic import TOO_WIDE
from fusion_mlir.tracing.replay import Replay, TraceFinalizer
from fusion_mlir.tracing.stand_ins import Transformed
from fusion_mlir.tracing.trace import Trace

MOST_TRACES = 64  # For one function. The least recently used one makes room.
# After this many traces in a row with no reuse, tracing only makes the function slower.
MOST_UNUSED_TRACES = 200
_MOST_TRACES_OF_ONE_CALL = 3

_UNTRIED = GuardFailure("first call")


def _never(args: Any, kwargs: Any) -> GuardFailure:
    """Goes before a new trace, so that the first reuse of any trace reorders the list."""
    return _UNTRIED


@attrs.frozen
class JitOptions:
    device: str | None = None
    fuse: bool = True
    portable: bool = False
    has_plain_form: bool = True  # A gradient has none: it exists only as a trace.


class Jitted(Transformed):
    """A function under `fm.jit`."""

    def __init__(self, function: Callable[..., Any], options: JitOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options
        self._replays: tuple[Replay, ...] = ()  # The latest to be used comes first.
        self._history = ShapeProfile()
        self._unused_traces = 0
        self._has_warned = False
        self._lock = forks.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            return self.__wrapped__(*args, **kwargs)
        replays = self._replays
        for replay in replays:
            result = replay(args, kwargs)
            if type(result) is not GuardFailure:
                if replay is not replays[0]:
                    self._note_reuse(replay)
                return result
        return self._call_cold(replays, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._picklable, self._options)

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

    def _note_reuse(self, replay: Replay) -> None:
        others = (other for other in self._replays if other is not replay and other is not _never)
        self._replays, self._unused_traces = (replay, *others), 0

    def _call_cold(
        self, tried: tuple[Replay, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # The latest trace is tried again, for the reason that it gives.
        tried = tuple(replay for replay in tried if replay is not _never)[1:]
        reason, traces = _UNTRIED.reason, 0
        while traces < _MOST_TRACES_OF_ONE_CALL:
            with self._lock:
                # Another thread may have traced meanwhile.
                untried = [r for r in self._replays if r not in tried and r is not _never]
                if not untried:
                    if self._unused_traces >= MOST_UNUSED_TRACES and self._options.has_plain_form:
                        break
                    untried, traces = [self._trace(args, kwargs, reason)], traces + 1
            for replay in untried:
                result = replay(args, kwargs)
                if type(result) is not GuardFailure:
                    return result
                reason, tried = result.reason, (*tried, replay)
        self._warn(NotCompiled(f"each call needs a new trace: {reason}", "pass that as an array"))
        return self.__wrapped__(*args, **kwargs)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Replay:
        """The code for calls like this one: compiled, or else plain."""
        function, options = self.__wrapped__, self._options
        device, is_fixed = get_device(options.device), options.device is not None
        first = TraceOptions(device, is_fixed, symbolic=True, open_integers=True)
        run = functools.partial(_run, function, args, kwargs)
        trace, outcome = running.attempt(function, first, self._history, run)
        try:
            if isinstance(outcome, TraceFinalizer):
                replay = self._compile(outcome, reason)
            elif isinstance(outcome, TraceError | DeviceError) or not options.has_plain_form:
                raise running.as_error(outcome, "grad") from None
            else:
                plain = trace.program.call(function, "*args", "**kwargs")
                replay = trace.program.define([f"return {trace.program.rewound(plain)}"])
                if not isinstance(outcome, NotCompiled):
                    return functools.partial(self._call_after_error, outcome, replay)
                self._warn(outcome)
            self._history = trace.arrays.history
            self._keep(replay)
            return replay
        finally:
            trace.close()

    def _keep(self, replay: Replay) -> None:
        others = (other for other in self._replays if other is not _never)
        self._replays = (_never, replay, *others)[: MOST_TRACES + 1]
        self._unused_traces += 1

    def _compile(self, finished: TraceFinalizer, reason: str) -> Replay:
        options, plan = self._options, None
        if finished.graph is not None:
            plan = plan_for(
                finished.graph,
                finished.trace.arrays.device,
                fuse=options.fuse,
                portable=options.portable,
                reason=f"{self._name}: {reason}",
            )
        return finished.replay(plan, self._call_again if options.has_plain_form else None)

    def _call_again(self, failure: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if TOO_WIDE in failure:
            cause = f"in this call {' '.join(failure.split())}"
            self._warn(NotCompiled(cause, "use floats, or NumPy's integers"))
        return self.__wrapped__(*args, **kwargs)

    def _call_after_error(
        self, error: BaseException, plain: Replay, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Only the function itself can show if the error is its own, and make the effects first."""
        try:
            result = self.__wrapped__(*args, **kwargs)
        except Exception as own:
            if isinstance(error, FusionError) and isinstance(error, type(own)):
                raise error from None  # Ours names the operation, the shapes and the line.
            raise
        self._warn(running.unexpected(error))
        self._keep(plain)
        return result

    @property
    def _name(self) -> str:
        return getattr(self, "__qualname__", repr(self.__wrapped__))

    def _warn(self, cause: NotCompiled) -> None:
        if not self._options.has_plain_form:
            raise running.as_error(cause, "grad")
        if not self._has_warned:
            message = f"{self._name} runs as plain Python, because {cause}"
            warnings.warn(NotCompiledWarning(message), stacklevel=bytecode.stack_level())
            self._has_warned = True


def _run(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace
) -> TraceFinalizer:
    program = trace.program
    program.examples["kwargs"] = kwargs  # A new dict at each call, so it identifies this one.
    with guards.assuming(trace.arrays.sizes) as assumptions, SizeScope() as scope:
        program.guard(f"len(args) == {len(args)}", "the number of arguments changed")
        same_keywords = f"[*kwargs] == {program.constant([*kwargs])}" if kwargs else "not kwargs"
        program.guard(same_keywords, "the keywords changed")
        error_state.guard(program)
        if args and type(args[0]).__dictoffset__:
            trace.arrays.owner = id(args[0])
        positional = [
            trace.read(f"args[{position}]", value, name, argument=True)
            for position, (name, value) in enumerate(zip(_names(function, args), args, strict=True))
        ]
        keywords = {
            name: trace.read(f"kwargs[{program.literal(name)}]", value, name, argument=True)
            for name, value in kwargs.items()
        }
        stand_in = trace.adopt(function, getattr(function, "__name__", type(function).__name__))
        return TraceFinalizer(trace, stand_in(*positional, **keywords), assumptions.guards, scope)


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

    A call gives what `function` would give, with the same effects, or raises TraceError. One that
    reaches state which cannot be traced runs `function` itself, after a NotCompiledWarning.
    `fuse=False` makes one kernel of each primitive; `portable=True` uses only the linalg lowering.
    """
    options = JitOptions(None if device is None else str(device), fuse, portable)
    if function is None:
        return functools.partial(jit, device=device, fuse=fuse, portable=portable)
    if not callable(function):
        raise DTypeError(f"jit takes a function, not {type(function).__name__}")
    return Jitted(function, options)
