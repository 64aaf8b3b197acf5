"""`print`, logging and warnings, and the text that is formatted for them.

Text made from a traced value is a marker while tracing, and is filled in at each call. That is
sound only if nothing looks at its characters, which the bytecode has to show.
"""

from __future__ import annotations

import functools
import io
import logging
import operator
import re
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any

from fusion_mlir.tracing import bytecode, context, opaque, provenance, reach
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.context import Origin, Tracer

_MARKER = re.compile("\U000f0000([0-9]+)\U000f0001")  # Characters for private use.
_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_QUERIES = ("isEnabledFor", "getEffectiveLevel", "getChild")
Site = tuple[types.CodeType, int]


class DeferredText:
    """The markers of one trace, and the calls that they are passed to."""

    def __init__(self, inspected: frozenset[Site]) -> None:
        self._inspected = inspected
        self._variables: list[str] = []  # The host variable for each marker's text.
        self._receivers: dict[Site, set[Site]] = {}
        self._harmless: set[Site] = set()

    def marker(
        self, frame: types.FrameType, defer: Callable[[], str], *, has_format: bool
    ) -> str | None:
        """Stands for the text that `frame` asks for, if that goes only to calls or is the result.

        `defer` gives the host variable that will hold the text.
        """
        code, source, receivers = frame.f_code, bytecode.running(frame), set[Site]()
        if (
            (code, source.offset) in self._inspected
            or not bytecode.gives_text_unchanged(code, source, has_format=has_format)
            or not _find_receivers(frame, receivers)
        ):
            return None
        self._variables.append(defer())
        self._receivers.setdefault((code, source.offset), set()).update(receivers)
        return f"\U000f0000{len(self._variables) - 1}\U000f0001"

    def note_harmless_call(self) -> None:
        """The call in progress keeps its arguments as they are."""
        frame = bytecode.caller()
        self._harmless.add((frame.f_code, bytecode.running(frame).offset))

    def leaked(self) -> frozenset[Site]:
        """The sites whose markers may have reached any other call."""
        return frozenset(x for x, calls in self._receivers.items() if not calls <= self._harmless)

    def split(self, text: str) -> list[str]:
        """Literal parts, with the variable of a marker between each two."""
        parts = _MARKER.split(text) if self._variables else [text]
        parts[1::2] = [self._variables[int(number)] for number in parts[1::2]]
        return parts


def _find_receivers(frame: types.FrameType, receivers: set[Site]) -> bool:
    """Adds the calls that get what `frame` is computing. False if anything else may get it."""
    for each in bytecode.consumers(frame.f_code, bytecode.running(frame)):
        if each.opname in ("CALL", "CALL_KW"):
            receivers.add((frame.f_code, each.offset))
        elif each.opname != "RETURN_VALUE":
            return False
        else:
            callers = (caller for caller, _ in traceback.walk_stack(frame.f_back))
            printing = _shown.__code__
            caller = next(
                (c for c in callers if bytecode.is_traced(c) or c.f_code is printing), None
            )
            if caller is None or caller.f_code is printing:
                continue  # It is the result of the trace, or what `print` shows for an object.
            name = frame.f_code.co_name
            if not bytecode.is_calling(caller, name) or not _find_receivers(caller, receivers):
                return False
    return True


def _send(function: Any, args: Any, kwargs: Any) -> None: function(*args, **kwargs)  # fmt: skip


def _send_for_caller(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **{**kwargs, "stacklevel": bytecode.stack_level() + kwargs["stacklevel"] - 1})


def sender(kwargs: dict[str, Any]) -> tuple[Callable[..., None], dict[str, Any]]:
    """A function that sends a message from the line that `stacklevel` picks, and its keywords."""
    frame, level = bytecode.caller(), operator.index(kwargs.get("stacklevel", 1))
    if level > 1:
        frames = [each for each, _ in traceback.walk_stack(frame) if bytecode.is_traced(each)]
        if level > len(frames):
            return _send_for_caller, {**kwargs, "stacklevel": level - len(frames)}
        frame, kwargs = frames[level - 1], {**kwargs, "stacklevel": 1}
    return _sender_at(frame), kwargs


def _sender_at(frame: types.FrameType) -> Callable[..., None]:
    code = _send.__code__.replace(
        co_filename=frame.f_code.co_filename,
        co_name=frame.f_code.co_name,
        co_firstlineno=frame.f_lineno,
    )
    mirrors = context.mirrors_of(frame.f_globals)
    return types.FunctionType(code, mirrors[0].real if mirrors else frame.f_globals)


def guard_delivery(trace: Tracer, callee: str, file: str, characters: set[str]) -> None:
    """Messages follow the kernels and precede the stores, so nothing may notice when they come."""
    program, examples = trace.program, trace.program.examples
    destination = examples[callee], examples[file]
    if examples[callee] is print:
        text = "".join(sorted(each for each in characters if not each.isascii()))
        test = program.call(_can_print, file, program.constant(text))
        if not _can_print(examples[file], text):
            program.guard(f"not {test}", "the stream that it prints to changed")
            raise NotCompiled("it prints to a stream that refuses the text", "print outside it")
        program.guard(test, "the stream that it prints to changed")
    found = _listeners(trace.package, *destination)
    listed = program.call(_listeners, program.literal(trace.package), callee, file)
    program.guard(f"{listed} == {program.constant(found)}", "what takes its messages changed")
    if reach.shares_state(trace, found):
        raise NotCompiled("code that takes its messages shares state with it", "send them outside")


def _can_print(file: Any, text: str) -> bool:
    stream = sys.stdout if file is None else file
    try:
        if isinstance(stream, io.IOBase) and (stream.closed or not _takes_text(stream)):
            return False
        if text and (encoding := getattr(stream, "encoding", None)):
            text.encode(encoding, getattr(stream, "errors", None) or "strict")
    except UnicodeError:
        return False
    return True


def _takes_text(stream: io.IOBase) -> bool:
    if isinstance(stream, io.TextIOWrapper):
        return stream.writable()
    return not isinstance(stream, io.RawIOBase | io.BufferedIOBase)


def _listeners(package: str, callee: Any, file: Any) -> list[Any]:
    """The objects that a message passes through, if they may run the user's code."""
    found: list[Any]
    if callee is print:
        found = [sys.stdout if file is None else file]
    elif callee is warnings.warn:
        found = [warnings.showwarning, warnings.formatwarning, sys.stderr]
    else:
        logger, found = getattr(callee, "__self__", logging.root), [logging.getLogRecordFactory()]
        while isinstance(logger, logging.LoggerAdapter):
            found.append(logger)
            logger = logger.logger
        found += logger, *logger.filters
        while logger:
            for each in logger.handlers:
                found += each, each.formatter, *each.filters, vars(each).get("stream")
            logger = logger.propagate and logger.parent
    return [x for x in found if callable(x) or _is_users(type(x), package)]


_is_users: Callable[[type, str], bool] = functools.lru_cache(256)(provenance.is_users)


def _message(callee: str, /, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        raise NotCompiled("it logs a traceback", "log that outside the function")
    context.current().message(callee, args, kwargs)


def _shown(value: Any) -> Any:
    """An object of the user's is formatted in the trace, so that it shows its state as of now."""
    kind = context.real_class(type(value))
    has_text = kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
    is_users = context.mirrors_of(type(value)) and not issubclass(kind, tuple | list | dict)
    return str(value) if is_users and has_text and kind is not types.SimpleNamespace else value


def _print(callee: str, /, *args: Any, **kwargs: Any) -> None:
    trial: Any = kwargs | {"file": io.StringIO(), "flush": False}
    print(**trial)  # It checks the keywords.
    _message(callee, *map(_shown, args), **kwargs)


def _warn(
    callee: str, /, message: Any, category: Any = None, stacklevel: int = 1, **options: Any
) -> None:
    trace, is_instance = context.current(), context.is_a(message, Warning)
    kind = type(message) if is_instance else category or UserWarning
    if not trace.options.frozen:
        raises = trace.read(*opaque.read_call(_raises, (kind,), {}), "a filter of warnings")
        if raises is None:
            raise NotCompiled("a filter may turn its warning into an error", "warn outside it")
        if raises:
            raise message if is_instance else kind(message)
    _message(callee, message, category, stacklevel=stacklevel, **options)


def _raises(kind: type[Warning]) -> bool | None:
    """Whether the filters make such a warning an error. None if its text or place decides that."""
    outcomes = set()
    for action, text, category, module, line in warnings.filters:
        if issubclass(kind, category):
            outcomes.add(action == "error")
            if not (text or module or line):
                break
    else:
        outcomes.add(False)
    return outcomes.pop() if len(outcomes) == 1 else None


def _query(function: Any, callee: str, label: str, /, *args: Any) -> Any:
    return context.current().read(*opaque.read_call(function, args, {}, callee), label)


class LoggerStandIn(opaque.Opaque):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        real, variable, label = context.origin(self)
        member, label = f"{variable}.{name}", f"{label}.{name}"
        if name in ("level", "name", "disabled"):
            return context.current().read(member, getattr(real, name), label)
        if name in _QUERIES:
            return functools.partial(_query, getattr(real, name), member, label)
        if name in _LEVELS:
            held = context.current().program.let(member, getattr(real, name))
            return functools.partial(_message, held)
        return opaque.use(getattr, self, name)


def stand_in(trace: Tracer, origin: Origin) -> Any:
    """The stand-in for a logger or a function that sends messages, or None for anything else."""
    real, variable, label = origin
    if isinstance(real, logging.Logger | logging.LoggerAdapter):
        trace.program.guard_type(variable, real, label)
        return LoggerStandIn()
    if real is logging.getLogger:
        callee = trace.program.guard_same(variable, real, label)
        return functools.partial(_query, real, callee, "a logger")
    if any(real is each for each in (print, warnings.warn, *map(vars(logging).get, _LEVELS))):
        callee = trace.program.guard_same(variable, real, label)
        return functools.partial({print: _print, warnings.warn: _warn}.get(real, _message), callee)
    return None
