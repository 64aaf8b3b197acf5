"""Makes all the draws of a counted loop before it runs, taking NumPy's stream in the same order."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import numbers

_STANDARD = ("random", "standard_normal")
# With `size`, these give the numbers of that many single draws.
_ELEMENTWISE = ("integers", "randint", "exponential", "standard_exponential", "poisson", "gamma",
                "beta", "binomial", "lognormal", "geometric", "laplace", "triangular")  # fmt: skip


class _Call(NamedTuple):
    """One draw, as the call of a generator's method."""

    method: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    shape: tuple[int, ...]
    dtype: Any


class _Repeat(NamedTuple):
    steps: int
    body: list[_Call | _Repeat]


def _as_floats(parameter: Any) -> Any:
    if type(parameter) is Tensor and parameter.ndim:
        return parameter.astype(float)
    if type(parameter) is Tensor:
        return numbers.converted(float, float, parameter)
    if numbers.is_number(parameter):
        return numbers.apply(float, parameter)
    return np.asarray(parameter, float)


def _refuse(is_bad: Any, error: type[Exception], message: str) -> None:
    is_bad = is_bad.any() if getattr(is_bad, "ndim", 0) else is_bad
    numbers.require(is_bad ^ True, error, message)


def _shape(size: Any, *parameters: Any) -> Any:
    shapes = [numbers.concrete(getattr(each, "shape", ())) for each in parameters]
    return np.broadcast_shapes(*shapes) if size is None and any(shapes) else size


def _normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> tuple[Any, ...]:
    loc, scale = _as_floats(loc), _as_floats(scale)
    _refuse(scale < 0, ValueError, "scale < 0")
    return "standard_normal", _shape(size, loc, scale), lambda z: loc + scale * z


def _uniform(is_legacy: bool, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> tuple[Any, ...]:
    low, high = _as_floats(low), _as_floats(high)
    width = high - low
    _refuse((abs(width) < math.inf) ^ True, OverflowError, "high - low range exceeds valid bounds")
    if not is_legacy:
        _refuse(width < 0, ValueError, "high - low < 0")
    return "random", _shape(size, low, high), lambda u: low + width * u


def _plain(name: str) -> Callable[..., tuple[Any, ...]]:
    return lambda size=None: (name, size, lambda x: x)


def _by_axes(name: str) -> Callable[..., tuple[Any, ...]]:
    return lambda *shape: (name, shape or None, lambda x: x)


_FORMS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "normal": _normal, "random": _plain("random"), "random_sample": _plain("random"),
    "standard_normal": _plain("standard_normal"), "rand": _by_axes("random"),
    "randn": _by_axes("standard_normal"),
}  # fmt: skip


def standardised(
    generator: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, tuple[Any, ...], dict[str, Any], Callable[[Any], Any]]:
    """A draw as a standard one and a scaling, if it is one. The parameters may then be traced."""
    is_legacy = isinstance(generator, np.random.RandomState)
    forms = _FORMS | {"uniform": functools.partial(_uniform, is_legacy)}
    try:
        inspect.signature(forms[name]).bind(*args, **kwargs)
    except (KeyError, TypeError):
        return name, args, kwargs, lambda x: x
    standard, size, scaled = forms[name](*args, **kwargs)
    return standard, (), {"size": size}, scaled


def _parsed(plan: Any) -> _Call | _Repeat:
    if len(plan) == 2:
        return _Repeat(max(plan[0], 0), list(map(_parsed, plan[1])))
    method, args, keywords, shape, dtype = plan
    return _Call(method, args, dict(keywords), shape, dtype)


def _calls(node: _Call | _Repeat, counts: tuple[int, ...] = ()) -> Iterator[tuple[_Call, Any]]:
    """Each draw, with the shape of what it gives at all steps."""
    if isinstance(node, _Call):
        yield node, (*counts, *node.shape)
    else:
        for inner in node.body:
            yield from _calls(inner, (*counts, node.steps))


def _total(node: _Call | _Repeat) -> int:
    return sum(math.prod(shape) for _, shape in _calls(node))


def _divided(node: _Call | _Repeat, drawn: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The last axis of `drawn` holds all the numbers of the node."""
    if isinstance(node, _Call):
        yield drawn.reshape((*drawn.shape[:-1], *node.shape))
        return
    lengths = list(map(_total, node.body))
    steps, start = drawn.reshape(*drawn.shape[:-1], node.steps, sum(lengths)), 0
    for inner, length in zip(node.body, lengths, strict=True):
        yield from _divided(inner, steps[..., start : start + length])
        start += length


def draw_all(generator: Any, plan: Any) -> list[NDArray[Any]]:
    """For each draw of the plan, what it gives at every step.

    A plan is `(count, [plans of a step])`, or for a draw `(method, args, keywords, shape, dtype)`.
    """
    loop = _parsed(plan)
    first, *others = calls = [call for call, _ in _calls(loop)]
    method, size = getattr(generator, first.method), _total(loop)
    is_alike = all(x.method == first.method for x in others)
    is_standard = first.method in _STANDARD and all([*x.keywords] == ["size"] for x in calls)
    if is_alike and is_standard:
        return list(_divided(loop, method(size=size)))
    is_single = all(x.shape == () and all(map(np.isscalar, x.args)) for x in calls)
    is_elementwise = first.method in _ELEMENTWISE and first.dtype.itemsize == 8
    is_elementwise &= "size" not in first.keywords
    if is_alike and is_single and is_elementwise and all(x == first for x in others):
        return list(_divided(loop, method(*first.args, **first.keywords, size=size)))
    found = {id(call): list[Any]() for call in calls}
    _action(generator, loop, found)()
    return [np.array(found[id(x)], x.dtype).reshape(shape) for x, shape in _calls(loop)]


def _action(
    generator: Any, node: _Call | _Repeat, found: dict[int, list[Any]]
) -> Callable[[], None]:
    """What makes the node's draws one by one, and appends each to its list in `found`."""
    if isinstance(node, _Call):
        draw = functools.partial(getattr(generator, node.method), *node.args, **node.keywords)
        add = found[id(node)].append
        return lambda: add(draw())
    actions = [_action(generator, inner, found) for inner in node.body]

    def repeat() -> None:
        for _ in range(node.steps):
            for each in actions:
                each()

    return repeat
