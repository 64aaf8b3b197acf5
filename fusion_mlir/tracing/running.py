"""Runs attempts at a trace until one settles the outcome, and points errors at the user's line."""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import attrs

from fusion_mlir import errors
from fusion_mlir.errors import FusionError, TraceError
from fusion_mlir.tracing import bytecode, context, provenance
from fusion_mlir.tracing.attempts import NotCompiled, Pinning, Restart, TraceOptions, TraceTooLong
from fusion_mlir.tracing.control import fallbacks
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.trace import Trace

Result = TypeVar("Result")

_MAX_ATTEMPTS = 500

# NumPy raises these in the same cases as we do, so a handler for one takes the right path.
_FAITHFUL = (errors.ShapeError, errors.BoundsError, errors.AxisError, errors.RangeError)


def attempt(
    function: Callable[..., Any],
    options: TraceOptions,
    history: ShapeProfile,
    run: Callable[[Trace], Result],
) -> tuple[Trace, Result | BaseException]:
    """The last trace, with what `run` gave for it, or else its NotCompiled or its error."""
    first = options
    for attempts in itertools.count():
        trace = Trace(function, options, history.copy())
        try:
            with _reviewing(trace), trace.activated():
                result = run(trace)
                trace.loans.check()
                trace.copies.check()
            if options.pinning is Pinning.DRAWS:
                raise NotCompiled("it needs the elements of a random array", "choose with np.where")
            fallbacks.log_unrolled(trace)
            return trace, result
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            error = _located(error, function)
            following = attrs.evolve(options, **_next_options(trace, error))
            if following == options and (leaked := trace.deferred_text.leaked()):
                # Nothing else has helped, so a marker that was read as text may be the cause.
                following = attrs.evolve(first, inspected_text=options.inspected_text | leaked)
            if following == options or attempts == _MAX_ATTEMPTS:
                return trace, fallbacks.explained(trace, error)
        options = following
        trace.close()
    raise AssertionError


def _next_options(trace: Trace, error: BaseException) -> dict[str, Any]:
    """What a failed attempt suggests: to unroll, then to fix integers, sizes and contents."""
    if isinstance(error, Restart):
        return error.changes
    if changes := fallbacks.next_options(trace, error):
        return changes
    changes = _more_specific(trace, error)
    return changes and changes | {"demotions": ()}


def _more_specific(trace: Trace, error: BaseException) -> dict[str, Any]:
    arrays, options = trace.arrays, trace.options
    if trace.failed_library_call is not None:
        return {"unfollowed": options.unfollowed | {trace.failed_library_call}}
    if isinstance(error, NotCompiled) and not (
        isinstance(error, TraceTooLong) and options.demotions
    ):
        return {}
    if isinstance(error, TraceError) and not options.choices:
        return {"choices": True}
    if arrays.has_open_integers:
        return {"open_integers": False, "choices": False}
    if arrays.sizes and options.symbolic:
        return {"symbolic": False, "choices": False}
    if isinstance(error, TraceError) and arrays.could_pin > options.pinning:
        return {"pinning": Pinning(options.pinning + 1), "choices": False}
    return {}


@contextlib.contextmanager
def _reviewing(trace: Trace) -> Iterator[None]:
    """Raises again whatever the function caught, and would not have met without the trace."""
    raised: list[BaseException] = []
    token, escaped = errors.raised.set(raised), None
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        # NumPy words a refusal as its own error when an element of a plain array is assigned.
        is_masked = type(error) is ValueError and isinstance(error.__cause__, TraceError)
        cause: Any = error.__cause__
        escaped = cause.with_traceback(error.__traceback__) if is_masked else error
    finally:
        errors.raised.reset(token)
    try:
        if escaped is None and (leaked := trace.deferred_text.leaked()):
            raise Restart(inspected_text=trace.options.inspected_text | leaked)
        for each in raised:
            _review(trace, each, escaped)
        if escaped is not None:
            raise escaped
    finally:
        raised.clear()
        each = escaped = cause = None  # type: ignore[assignment]


def _review(trace: Trace, error: BaseException, escaped: BaseException | None) -> None:
    if isinstance(error, NotCompiled | Restart):
        raise error
    entry = error.__traceback__
    if error is escaped or entry is None or bytecode.is_ours(entry.tb_frame):
        return
    if not _is_ours(error):
        if not _may_name_stand_in(entry):
            return
    elif isinstance(error, TraceError) or trace.arrays.sizes:
        raise error  # With symbolic sizes, the error has left no guard.
    elif not isinstance(error, _FAITHFUL):
        cause = f"it catches an error that NumPy may not raise ({str(error).splitlines()[0]})"
        raise NotCompiled(cause, "test for that case with `if`").with_traceback(entry)
    if escaped is None and trace.features.reads_errors and not trace.options.frozen:
        cause = "it looks at an error, which Python or NumPy words in its own way"
        raise NotCompiled(cause, "test for that case with `if`").with_traceback(entry)


def _may_name_stand_in(entry: types.TracebackType) -> bool:
    """Whether the function has caught the error, and has not worded it itself."""
    is_caught = bytecode.is_traced(entry.tb_frame)
    while entry.tb_next is not None:
        entry = entry.tb_next
    is_raised = dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return is_caught and not (is_raised and bytecode.is_traced(entry.tb_frame))


def _users_entries(error: BaseException) -> list[types.TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries += [entry] * bytecode.is_traced(entry.tb_frame)
        entry = entry.tb_next
    own = [
        each for each in entries if not provenance.is_installed(each.tb_frame.f_code.co_filename)
    ]
    return own or entries


def _located(error: BaseException, function: Callable[..., Any]) -> BaseException:
    """The error, with the user's line in its message and only their frames in its traceback."""
    entries, text = _users_entries(error), str(error) if _is_ours(error) else ""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if text and entries:
        # The place that the error names may be inside a library.
        file, line = entries[-1].tb_frame.f_code.co_filename, entries[-1].tb_lineno
        error.args = error.args if f"{file}:" in text else (f"{text}\n  at {file}:{line}",)
    elif text and code is not None and "\n  in " not in text and "\n  at " not in text:
        error.args = (f"{text}\n  in the call of {code.co_filename}:{code.co_firstlineno}",)
    if not text:
        return error
    shortened = None
    for entry in reversed(entries):
        shortened = types.TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(shortened)


def _is_ours(error: BaseException) -> bool:
    return isinstance(error, FusionError | NotCompiled)


def unexpected(error: BaseException) -> NotCompiled:
    """The cause to give for an error that the undecorated function has not raised."""
    places = [
        f"\n  at {e.tb_frame.f_code.co_filename}:{e.tb_lineno}" for e in _users_entries(error)
    ]
    place = "" if _is_ours(error) else "".join(places[-1:])
    if type(error) is TypeError and "unhashable type: 'Tensor'" in str(error):
        cause = "it uses an array's element as a key of a dict or a set; index an array instead"
        return NotCompiled(f"{cause}{place}", "")
    return NotCompiled(f"only its trace raises {type(error).__name__}: {error}{place}", "")


def as_error(failure: BaseException, user: str) -> BaseException:
    """What to raise where there is no plain function to fall back on."""
    if isinstance(failure, NotCompiled):
        refusal = TraceError(f"{user} has to trace the function, but {failure}")
        return refusal.with_traceback(failure.__traceback__)
    kind = context.real_class(type(failure))
    if kind is type(failure):
        return failure
    error: BaseException = kind.__new__(kind, *failure.args)  # The trace raised a copy's instance.
    return error.with_traceback(failure.__traceback__)
