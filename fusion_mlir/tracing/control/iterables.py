"""The iterables whose steps can be counted, and whose item at a symbolic step is known."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import bounds, dtypes, guards, sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import constant
from fusion_mlir.kernels.indices import unflatten
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor, public_size
from fusion_mlir.tracing import containers, context, numbers
from fusion_mlir.tracing.apparent_types import real_of
from fusion_mlir.tracing.attempts import SHORT_LIST, SHORT_LOOP
from fusion_mlir.tracing.context import is_a
from fusion_mlir.tracing.control import lists, number_lists
from fusion_mlir.tracing.control.heap import DICT_VIEWS
from fusion_mlir.tracing.python_arithmetic import COUNTER_BITS, Number
from fusion_mlir.tracing.sequences import OpenList, OpenRange


class Steps(NamedTuple):
    """`holds` says whether there is a step of that number, where the count only bounds them."""

    length: Size
    item: Callable[[Size], Any]
    holds: Callable[[Size], Any] | None = None

    @property
    def is_short(self) -> bool:
        return isinstance(self.length, int) and self.length <= SHORT_LOOP


@attrs.frozen
class Wrapped:
    """A call such as `enumerate(x)` that a loop takes its items from, not yet made."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self.made())
        return items

    def made(self) -> Any:
        args = (each.made() if type(each) is Wrapped else each for each in self.args)
        if real_of(self.function) is np.ndenumerate and [*map(type, self.args)] == [Tensor]:
            [array] = self.args
            return ((index, array[index]) for index in np.ndindex(numbers.concrete(array.shape)))
        return self.function(*args, **self.kwargs)


def iterable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    wrapped, known = Wrapped(function, args, kwargs), _STEPS.keys()
    is_known = any(real_of(function) is each for each in known)
    return wrapped if is_known else wrapped.made()


def is_sequence(found: Any) -> bool:
    """Whether it ends, and taking more items than Python would take has no effect."""
    if type(found) is Wrapped:
        inner = (x for x in found.args if not numbers.is_number(x))
        return real_of(found.function) is not itertools.count and all(map(is_sequence, inner))
    return is_a(found, (tuple, list, dict, str, range, OpenRange, Tensor, *DICT_VIEWS))


def steps_of(found: Any) -> Steps | None:
    if type(found) is Wrapped:
        try:
            steps: Steps | None = _STEPS[real_of(found.function)](*found.args, **found.kwargs)
        except TypeError as error:
            if isinstance(error, TraceError):
                raise
            return None  # Python's own function words that error.
        return steps
    if type(found) is range:
        return _range(found.start, found.stop, found.step)
    if type(found) is OpenRange:
        return _range(*found.ends)
    if type(found) is Masked:
        found = found.__fusion_tensor__()
    if type(found) is Tensor and found.ndim:
        return Steps(found._spec.shape[0], lambda k: found[public_size(k)])
    if buffered := next((mirror.buffered for mirror in containers.list_mirrors(found)), None):
        watch = context.current().copies.watch
        return Steps(lists.length(found), lambda k: watch(lists.item_at(buffered, k), buffered))
    if type(found) is OpenList:
        items = found.items_as_array
        return Steps(items._spec.shape[0], functools.partial(number_lists.element, items))
    if type(found) in (list, tuple, containers.LAZY[list]):
        item = number_lists.item_reader(found) if (count := len(list(found))) > SHORT_LIST else None
        return item and Steps(count, item)
    return None


def steps_of_changing(found: Any) -> Steps:
    """Those of a list that the loop changes, as a search does its queue."""
    length = containers.mirror_of(found).length
    return Steps(ENDLESS, lambda k: found[_step_number(k)], lambda k: _step_number(k) < length())


def lists_in(found: Any) -> list[Any]:
    """The mirrors of the lists that an iterable reads."""
    if type(found) is Wrapped:
        return [x for each in (*found.args, *found.kwargs.values()) for x in lists_in(each)]
    return list(containers.list_mirrors(found))


def _step_number(k: Size) -> Any:
    """The number of a step that nothing bounds, and so is no size."""
    return (
        k
        if isinstance(k, int)
        else numbers.GraphNumber(Number(constant(k, dtypes.INT64), COUNTER_BITS))
    )


def _as_size(number: Any) -> Size | None:
    if type(number) is numbers.HostNumber:
        return context.current().arrays.count_symbol(number)
    if type(number) is numbers.HostScalar:
        return _as_size(numbers.apply(int, number))
    is_in_graph = is_a(number, numbers.GraphNumber | numbers.Deferred | Tensor)
    return None if is_in_graph else arguments.size(number)


def _range(start: Any, stop: Any, step: Any) -> Steps:
    step = operator.index(step) if is_a(step, numbers.Replayed) else step
    is_read = type(stop) is numbers.HostNumber and type(start) is type(step) is int
    if is_read and len(range(start, stop.example, step)[: SHORT_LOOP + 1]) <= SHORT_LOOP:
        stop = operator.index(stop)  # As a stencil's width is: it stays fixed until it varies.
    first, end, stride = map(_as_size, (start, stop, step))
    if first is not None and end is not None and stride is not None:
        sign = 1 if guards.decide(1, "<=", stride) else -1 if guards.decide(stride, "<=", -1) else 0
        if sign:
            count = sizes.ceildiv((end - first) * sign, stride * sign)
            if not isinstance(count, int) or count < ENDLESS:
                return Steps(count, lambda k: public_size(first + k * stride))
    start, stop, step = map(numbers.as_python_int, (start, stop, step))
    numbers.require(step != 0, ValueError, "range() arg 3 must not be zero")

    def item(k: Size) -> Any:
        ends = [arguments.cast(x, dtypes.INT64) for x in (start, step)]
        bits = max(map(numbers.bits_of, (start, stop)))
        return numbers.GraphNumber(Number(ends[0] + ends[1] * k, bits))

    def holds(k: Size) -> Any:
        if type(rises := step > 0) is bool:
            return item(k) < stop if rises else item(k) > stop
        return (rises & (item(k) < stop)) | ((step < 0) & (item(k) > stop))

    return Steps(ENDLESS, item, holds)


def _enumerate(iterable: Any, start: Any = 0) -> Steps | None:
    if (steps := steps_of(iterable)) is None:
        return None
    if arguments.weak_type(start) is not int:
        if getattr(start, "dtype", None) not in dtypes.INTEGERS or start.ndim:
            return None
        start = numbers.as_python_int(start)
    number = _step_number if steps.length == ENDLESS else public_size
    return steps._replace(item=lambda k: (start + number(k), steps.item(k)))


def _all_steps(iterables: Sequence[Any]) -> list[Steps] | None:
    found = list(map(steps_of, iterables))
    return [x for x in found if x] if found and all(x and not x.holds for x in found) else None


def _zip(*iterables: Any, strict: bool = False) -> Steps | None:
    if (each := _all_steps(iterables)) is None:
        return None
    lengths = [steps.length for steps in each if steps.length != ENDLESS or strict]
    if strict and not all(guards.decide(n, "==", lengths[0]) for n in lengths):
        return None
    length = functools.reduce(guards.smaller, lengths) if lengths else ENDLESS
    return Steps(length, lambda k: tuple(steps.item(k) for steps in each))


def _reversed(sequence: Any, /) -> Steps | None:
    if type(sequence) is Wrapped or (steps := steps_of(sequence)) is None:
        return None
    if steps.holds:
        start, stop, step = map(numbers.as_python_int, sequence.ends)
        return _range(start - ((start - stop) // step + 1) * step, start - step, -step)
    return steps._replace(item=lambda k: steps.item(steps.length - 1 - k))


def _product(*iterables: Any, repeat: int = 1) -> Steps | None:
    # It takes all items first, so an array's elements would be those before the loop.
    if not all(is_a(x, range | OpenRange) for x in iterables) or not (
        each := _all_steps(iterables)
    ):
        return None
    shape = tuple(guards.larger(steps.length, 0) for steps in each * repeat)

    def item(k: Size) -> tuple[Any, ...]:
        return tuple(x.item(n) for x, n in zip(each * repeat, unflatten(k, shape), strict=True))

    return None if bounds.loop_indices(*shape) else Steps(sizes.product(shape), item)


def _ndindex(*shape: Any) -> Steps | None:
    lengths = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    return _product(*(OpenRange(0, length, 1) for length in lengths))


def _ndenumerate(arr: Any) -> Steps | None:
    if type(arr) is not Tensor or (steps := _ndindex(arr.shape)) is None:
        return None
    return steps._replace(item=lambda k: (index := steps.item(k), arr[index]))


def _count(start: Any = 0, step: Any = 1) -> Steps | None:
    if arguments.weak_type(start) is not int or arguments.weak_type(step) is not int:
        return None
    return Steps(ENDLESS, lambda k: start + _step_number(k) * step)


_STEPS: dict[Any, Callable[..., Steps | None]] = {
    enumerate: _enumerate, zip: _zip, reversed: _reversed, itertools.product: _product,
    np.ndindex: _ndindex, np.ndenumerate: _ndenumerate, itertools.count: _count,
}  # fmt: skip
