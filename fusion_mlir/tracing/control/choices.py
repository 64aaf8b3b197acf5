"""What rewritten code does with a variable that may hold `None` or a string, as the data decides.

The `OneOf` never leaves its variable, except as the result of the traced function itself.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

from fusion_mlir.errors import TraceError
from fusion_mlir.tracing import bytecode, context, numbers
from fusion_mlir.tracing.context import ABSENT
from fusion_mlir.tracing.control.conditions import negated
from fusion_mlir.tracing.control.kinds import OneOf


def present(found: Any, name: str) -> Any:
    """A variable's number or array. A call in which it has none is made again as plain Python."""
    if type(found) is not OneOf:
        return found
    listed = " or ".join(sorted(map(repr, found.codes)))
    if found.other is ABSENT:
        raise TraceError(f"the data decides if {name} is {listed}, so only compare or return it")
    context.current().flow.raises = True
    numbers.require(found.code == 0, TypeError, f"{name} is {listed}")
    return found.other


def matches(found: Any, constant: str | None, wanted: bool, name: str) -> Any:
    """`is None` or `== "text"`; or, unless `wanted`, the opposite."""
    if type(found) is OneOf and (constant is None or found.other is ABSENT):
        holds = constant in found.codes and found.code == found.codes[constant]
        return holds if wanted else negated(holds)
    if constant is None:
        return (found is None) == wanted
    return present(found, name) == constant if wanted else present(found, name) != constant


def returned(result: Any) -> Any:
    if not _has_choice(result):
        return result
    callers = traceback.walk_stack(sys._getframe(2))
    is_nested = any(bytecode.is_traced(frame) for frame, _ in callers)
    if is_nested and _has_choice(result := _with_plain_dicts(result)):
        raise TraceError(
            "only the jitted function itself can return None or a string as the data decides; "
            "return a number, such as -1"
        )
    return _plain(result) if context.current().options.frozen else result


def _has_choice(found: Any) -> bool:
    if (rebuilt := context.current().flow.rebuilt.get(id(found))) is not None:
        return any(map(_has_choice, rebuilt[1:]))
    if type(found) is dict:
        return OneOf in map(type, found.values())
    return type(found) is OneOf or (type(found) is tuple and any(map(_has_choice, found)))


def _with_plain_dicts(found: Any) -> Any:
    if type(found) is tuple:
        return tuple(map(_with_plain_dicts, found))
    return _plain(found) if type(found) is dict else found


def _plain(found: Any) -> Any:
    if type(found) is tuple:
        return tuple(map(_plain, found))
    if type(found) is dict and _has_choice(found):
        return {key: _plain(item) for key, item in found.items()}
    if type(found) is not OneOf and _has_choice(found):
        raise TraceError("a recorded function cannot return None or a string as the data decides")
    return present(found, "its result")
