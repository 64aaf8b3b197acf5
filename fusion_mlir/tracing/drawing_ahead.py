"""Makes all the draws of a counted loop before it runs, taking NumPy's stream in the same order.

A plan is `(count, [plans of a step])`, or for one draw `(method, args, keywords, shape, dtype)`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import numbers

_STANDARD = ("random", "standard_normal")
# With `size`, these give the numbers of that many single draws.
_ELEMENTWISE = ("integers", "randint", "exponential", "standard_exponential", "poisson", "gamma",
                "beta", "binomial", "lognormal", "geometric", "laplace", "triangular")  # fmt: skip


def _as_floats(parameter: Any) -> Any:
    if type(parameter) is Tensor:
        return (
            parameter.astype(float)
            if parameter.ndim
            else numbers.converted(float, float, parameter)
        )
    return (
        numbers.apply(float, parameter)
        if numbers.is_number(parameter)
        else np.asarray(parameter, float)
    )


def _shape(size: Any, *parameters: Any) -> Any:
    shapes = [numbers.concrete(getattr(each, "shape", ())) for each in parameters]
    return np.broadcast_shapes(*shapes) if size is None and any(shapes) else size


def _normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> tuple[Any, ...]:
    loc, scale = _as_floats(loc), _as_floats(scale)
    is_negative = scale < 0 if not getattr(scale, "ndim", 0) else (scale < 0).any()
    numbers.required(scale, is_negative ^ True, ValueError, "scale < 0")
    return "standard_normal", _shape(size, loc, scale), lambda z: loc + scale * z


def _uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> tuple[Any, ...]:
    low, high = _as_floats(low), _as_floats(high)
    return "random", _shape(size, low, high), lambda u: low + (high - low) * u


def _plain(name: str) -> Callable[..., tuple[Any, ...]]:
    return lambda size=None: (name, size, lambda x: x)


def _by_axes(name: str) -> Callable[..., tuple[Any, ...]]:
    return lambda *shape: (name, shape or None, lambda x: x)


_FORMS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "normal": _normal, "uniform": _uniform, "random": _plain("random"),
    "random_sample": _plain("random"), "standard_normal": _plain("standard_normal"),
    "rand": _by_axes("random"), "randn": _by_axes("standard_normal"),
}  # fmt: skip


def standardised(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, tuple[Any, ...], dict[str, Any], Callable[[Any], Any]]:
    """A draw as a standard one and a scaling, if it is one. The parameters may then be traced."""
    try:
        inspect.signature(_FORMS[name]).bind(*args, **kwargs)
    except (KeyError, TypeError):
        return name, args, kwargs, lambda x: x
    standard, size, scaled = _FORMS[name](*args, **kwargs)
    return standard, (), {"size": size}, scaled


def _is_loop(plan: Any) -> bool:
    return len(plan) == 2


def _draws(plan: Any, counts: tuple[int, ...] = ()) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Each draw, with the counts of the loops around it."""
    if not _is_loop(plan):
        yield plan, counts
        return
    for inner in plan[1]:
        yield from _draws(inner, (*counts, max(plan[0], 0)))


def _total(plan: Any) -> int:
    return sum(math.prod((*counts, *draw[3])) for draw, counts in _draws(plan))


def _divided(plan: Any, drawn: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The last axis of `drawn` holds all the numbers of the plan."""
    if not _is_loop(plan):
        yield drawn.reshape(*drawn.shape[:-1], *plan[3])
        return
    lengths = list(map(_total, plan[1]))
    steps, start = drawn.reshape(*drawn.shape[:-1], max(plan[0], 0), sum(lengths)), 0
    for inner, length in zip(plan[1], lengths, strict=True):
        yield from _divided(inner, steps[..., start : start + length])
        start += length


def draw_all(generator: Any, plan: Any) -> list[NDArray[Any]]:
    """For each draw of the plan, what it gives at every step."""
    draws = [draw for draw, _ in _draws(plan)]
    name, args, keywords, _, dtype = draws[0]
    if name in _STANDARD and all(x[0] == name and len(x[2]) == 1 and not x[1] for x in draws):
        return list(_divided(plan, getattr(generator, name)(size=_total(plan))))
    is_single = all(x[3] == () and x[:3] == draws[0][:3] for x in draws) and len(args) < 3
    if name in _ELEMENTWISE and is_single and dtype.itemsize == 8 and "size" not in dict(keywords):
        return list(
            _divided(plan, getattr(generator, name)(*args, **dict(keywords), size=_total(plan)))
        )
    found = {id(draw): list[Any]() for draw in draws}
    _one_by_one(generator, plan, found)
    return [np.array(found[id(x)], x[4]).reshape(*counts, *x[3]) for x, counts in _draws(plan)]


def _one_by_one(generator: Any, loop: Any, found: dict[int, list[Any]]) -> None:
    def action(plan: Any) -> Callable[[], None]:
        if _is_loop(plan):
            return lambda: _one_by_one(generator, plan, found)
        method, add, args, keywords = (
            getattr(generator, plan[0]),
            found[id(plan)].append,
            plan[1],
            dict(plan[2]),
        )
        return lambda: add(method(*args, **keywords))

    actions = list(map(action, loop[1]))
    for _ in range(loop[0]):
        for each in actions:
            each()
