"""Truth values, and the expressions that evaluate an operand only on a condition."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import build, dtypes
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import containers, context, numbers
from fusion_mlir.tracing.attempts import SHORT_LIST, Place
from fusion_mlir.tracing.control import heap, kinds
from fusion_mlir.tracing.control.branches import Branch
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.control.unification import Unifier
from fusion_mlir.tracing.numbers import GraphNumber
from fusion_mlir.tracing.python_arithmetic import Number


def truth(found: Any) -> bool | GraphNumber:
    """`bool(found)`; or a stand-in, if only the graph knows that."""
    if type(found) is Tensor and found._spec.size == 1:
        return GraphNumber(Number(found._value.reshape(()).astype(dtypes.BOOL), 1))
    if type(found) is GraphNumber and found.python_type is bool:
        return found
    if type(found) is containers.LAZY[list]:
        found = containers.mirror_of(found).length()
    return found != 0 if numbers.is_graph_only(found) else bool(found)


def negated(found: Any) -> bool | GraphNumber:
    held = truth(found)
    return not held if type(held) is bool else GraphNumber(Number(~held.value, 1))


def decided(place: Place, found: Any) -> bool | GraphNumber:
    """`truth`; but at a place that could not be compiled, a plain bool or the reason."""
    demotion = context.current().options.demotion_of(place)
    if demotion is None or demotion.is_peeled:
        return truth(found)
    try:
        return bool(found)
    except TraceError:
        pass
    raise context.again(demotion.cause)


def choose(place: Place, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`."""
    if type(condition := decided(place, test)) is bool:
        return then() if condition else otherwise()
    assert isinstance(condition, GraphNumber)
    result = heap.variable(types.CellType())
    branch = Branch(place, condition.value, [then, otherwise], {result: "fm.result"})
    for arm in (then, otherwise):
        with branch:
            result.set(arm())
    return result.get()


def selected(condition: Any, first: Any, second: Any) -> Any:
    """One of two numbers."""
    try:
        kind = Unifier(lambda _: False).kind([first, second], is_general=True)
    except Unrollable as cause:
        raise TraceError(f"which number wins depends on the data, but {cause}") from None
    assert isinstance(kind, kinds.Scalar)
    return kind.wrap(build.select(condition.value, kind.value_of(first), kind.value_of(second)))


def both(place: Place, first: Any, second: Callable[[], Any]) -> Any:
    """`first and second()`."""
    return choose(place, first, second, lambda: False if _is_truth(first) else first)


def either(place: Place, first: Any, second: Callable[[], Any]) -> Any:
    """`first or second()`."""
    return choose(place, first, lambda: True if _is_truth(first) else first, second)


def _is_truth(found: Any) -> bool:
    return type(found) is GraphNumber and found.python_type is bool


def is_in(item: Any, among: Any, wanted: bool) -> Any:
    """`(item in among) == wanted`."""
    is_traced = numbers.is_graph_only(item) or (type(item) is Tensor and item._scalar)
    is_listed = containers.real_type(among) in (tuple, list, set, frozenset, range)
    if type(among) is Tensor and kinds.is_number(item):
        found = truth((among == item).any())
    elif is_traced and is_listed and len(among) <= SHORT_LIST and all(map(kinds.is_number, among)):
        found = functools.reduce(operator.or_, [truth(item == each) for each in among], False)
    else:
        found = item in among
    return found if wanted else negated(found)


def is_bool(found: Any, literal: bool, wanted: bool) -> Any:
    """`(found is literal) == wanted`."""
    if not _is_truth(found):
        return (found is literal) == wanted
    return found if literal == wanted else negated(found)
