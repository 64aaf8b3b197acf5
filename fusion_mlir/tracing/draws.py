"""NumPy's random generators. Each call draws from the real one, before its kernels run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import pytree
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import context, numbers, opaque, provenance
from fusion_mlir.tracing.attempts import NotCompiled, Restart
from fusion_mlir.tracing.context import Origin, Tracer

_NOT_DRAWS = ("bit_generator", "bytes", "get_state", "set_state", "spawn")
# Functions of `np.random` that are not bound methods of its RandomState, and the methods they call.
_ALIASES = {"seed": "seed", "sample": "random_sample", "ranf": "random_sample"}


def _checkpoint(generator: Any) -> Callable[[], None]:
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    bits = generator.bit_generator
    return functools.partial(setattr, bits, "state", bits.state)


class GeneratorStandIn(opaque.Opaque):
    """Draws from a copy while tracing. With no variable, every call draws the same numbers."""

    __slots__ = ("_example", "_is_saved", "_variable")
    __setattr__ = object.__setattr__

    def __init__(self, example: Any, variable: str | None, *, is_shared: bool) -> None:
        self._example, self._variable, self._is_saved = example, variable, not is_shared

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_DRAWS or name.startswith("_"):
            return opaque.use(getattr, self, name)
        getattr(self._example, name)
        return functools.partial(getattr(type(self), f"_{name}", type(self)._draw), self, name)

    @property
    def is_constant(self) -> bool:
        return self._variable is None

    def _shuffle(self, name: str, x: Any, axis: int = 0) -> None:
        if type(x) is not Tensor:
            raise NotCompiled("it shuffles a list", "shuffle an array, or index by a permutation")
        x[...] = self._permutation(name, x, axis)

    def _permutation(self, name: str, x: Any, axis: int = 0) -> Any:
        """Permuting positions takes the same numbers from the stream as permuting an array."""
        if type(x) is not Tensor or not x.ndim:
            return self._draw("permutation", x, *[axis] * bool(axis))
        return np.take(x, self._draw("permutation", x.shape[axis]), axis)

    def _draw(self, name: str, *args: Any, **kwargs: Any) -> Any:
        trace, variable = context.current(), self._variable
        if kwargs.get("out") is not None:
            raise NotCompiled("it draws into an array", "assign the result instead of `out`")
        label, program = f"the draw {name} number {len(trace.arrays.slots)}", trace.program
        method = getattr(self._example, name)
        if variable is None:
            given = (trace.origins.get(id(x)) for x in pytree.leaves((args, kwargs)))
            if not trace.options.frozen and any(x and not isinstance(x.real, type) for x in given):
                raise Restart(constant_draws=False)  # The caller may change what it draws from.
            result = opaque.read_call(method, *numbers.concrete((args, kwargs)))[1]
            return trace.constant(result)
        if trace.options.frozen:
            raise TraceError(f"{name} would be drawn only once; use fm.random")
        if not self._is_saved:
            program.checkpoint(program.call(_checkpoint, variable))
            self._is_saved = True
        expression, result = opaque.read_call(method, args, kwargs, f"{variable}.{name}")
        drawn = program.evaluate(expression, result)
        if type(result) is np.ndarray and result.dtype.kind in "biuf":
            return trace.arrays.stand_in(result, drawn, label, argument=False, drawn=True)
        return trace.read(drawn, result, label)


def _new_generator(make: Any, *args: Any, **kwargs: Any) -> Any:
    trace, seeds = context.current(), list(pytree.leaves((args, kwargs)))
    if make is np.random.default_rng and seeds and type(seeds[0]) is GeneratorStandIn:
        return seeds[0]
    if any(context.is_a(seed, opaque.Opaque) for seed in seeds):
        raise NotCompiled("it makes a generator from a library's object", "pass the generator in")
    expression, example = opaque.read_call(make, args, kwargs)
    is_fixed = bool(seeds) and all(type(seed) is int for seed in seeds)
    is_fixed &= trace.options.constant_draws
    variable = trace.program.constant(example)
    variable = variable if is_fixed else trace.program.evaluate(expression, example)
    stand_in = GeneratorStandIn(example, None if is_fixed else variable, is_shared=False)
    return trace.remember(Origin(example, variable, "a generator"), stand_in)


def stand_in(trace: Tracer, origin: Origin) -> Any:
    """The stand-in for something from `np.random`, or None if it has none."""
    real = origin.real
    if not provenance.module_name(real).startswith("numpy.random"):
        return None
    if type(real) in (np.random.Generator, np.random.RandomState):
        trace.program.guard_type(origin.variable, real, origin.label)
        return GeneratorStandIn(copy.deepcopy(real), origin.variable, is_shared=True)
    name = getattr(real, "__name__", "")
    if getattr(np.random, name, None) is not real:
        return None
    trace.program.guard_same(origin.variable, real, origin.label)
    if name in _ALIASES:
        shared = np.random.rand.__self__  # type: ignore[attr-defined]
        return getattr(trace.adopt(shared, "np.random"), _ALIASES[name])
    return (
        functools.partial(_new_generator, real) if name in ("default_rng", "RandomState") else None
    )
