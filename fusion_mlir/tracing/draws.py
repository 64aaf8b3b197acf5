"""NumPy's random generators. Each call draws from the real one, before its kernels run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy.arguments import weak_type
from fusion_mlir.ir import bounds, build, dtypes, pytree, sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value, next_serial
from fusion_mlir.tensor.tensor import Tensor, public_size
from fusion_mlir.tracing import context, drawing_ahead, numbers, opaque, provenance
from fusion_mlir.tracing.attempts import NotCompiled, Restart
from fusion_mlir.tracing.context import Origin, Tracer
from fusion_mlir.tracing.control.regions import Region, Unrollable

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

    __slots__ = ("_born", "_example", "_is_saved", "_variable")
    __setattr__ = object.__setattr__

    def __init__(self, example: Any, variable: str | None, *, is_shared: bool) -> None:
        self._example, self._variable, self._is_saved = example, variable, not is_shared
        self._born = -1 if is_shared else next_serial()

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
        if trace.flow.regions and self._born < trace.flow.regions[-1].start:
            return self._draw_in_loop(name, args, kwargs)
        if variable is None:
            given = (trace.origins.get(id(x)) for x in pytree.leaves((args, kwargs)))
            if not trace.options.frozen and any(x and not isinstance(x.real, type) for x in given):
                raise Restart(constant_draws=False)  # The caller may change what it draws from.
            result = opaque.read_call(method, *numbers.concrete((args, kwargs)))[1]
            return trace.constant(result)
        self._save(name)
        expression, result = opaque.read_call(method, args, kwargs, f"{variable}.{name}")
        drawn = program.evaluate(expression, result)
        if type(result) is np.ndarray and result.dtype.kind in "biuf":
            return trace.arrays.stand_in(result, drawn, label, argument=False, drawn=True)
        return trace.read(drawn, result, label)

    def _save(self, name: str) -> None:
        trace = context.current()
        if trace.options.frozen:
            raise TraceError(f"{name} would be drawn only once; use fm.random")
        if not self._is_saved:
            trace.program.checkpoint(trace.program.call(_checkpoint, str(self._variable)))
            self._is_saved = True

    def _draw_in_loop(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This step's part of an array that holds the draws of all steps."""
        trace, indices = context.current(), [x.index for x in context.current().flow.regions]
        loops = [index for index in indices if index is not None and index.count != ENDLESS]
        is_rectangular = len(loops) == len(indices) and not bounds.loop_indices(
            *(x.count for x in loops)
        )
        if not is_rectangular or name == "seed" or self._born > trace.flow.regions[0].start:
            raise NotCompiled(
                "how often it draws from a NumPy generator depends on a condition or a loop's step",
                "draw enough numbers first, or use fm.random",
            )
        if self._variable is not None:
            self._save(name)
        name, args, kwargs, scaled = drawing_ahead.standardised(self._example, name, args, kwargs)
        fixed = pytree.map_leaves(
            lambda x, _: numbers.concrete(x) if weak_type(x) is int else x, (args, kwargs)
        )
        args, kwargs = numbers.concrete(fixed) if self._variable is None else fixed
        trial = opaque.read_call(getattr(copy.deepcopy(self._example), name), args, kwargs)[1]
        shape, dtype = np.shape(trial), dtypes.as_dtype(np.asarray(trial).dtype)
        counts = [sizes.maximum(index.count, 0) for index in loops]
        counts = [numbers.concrete(public_size(n)) if self._variable is None else n for n in counts]
        drawn = Value(TensorSpec((*counts, *shape), dtype))
        plan = name, args, tuple(kwargs.items()), shape, dtype
        trace.flow.regions[-1].draws.append(_Draw(self, plan, drawn))
        starts: list[Size] = [*(index.expr for index in loops), *[0] * len(shape)]
        value = build.slice_(drawn, starts, (*[1] * len(loops), *shape)).reshape(shape)
        element = Tensor._of(value, trace.arrays.device)
        return scaled(numbers.of_element(element) if type(trial) in (int, float) else element)

    def draw_ahead(self, steps: _Steps) -> None:
        """Has each call make all draws of a loop, in their order, before the kernels run."""
        trace, values = context.current(), list[Value]()

        def plan(node: _Draw | _Steps) -> Any:
            if isinstance(node, _Steps):
                own = (x for x in node.draws if id(self) in _generators(x))
                return public_size(node.length), [plan(each) for each in own]
            values.append(node.value)
            return node.plan

        text, example = opaque.on_host(plan(steps))
        arrays = drawing_ahead.draw_all(self._example, example)
        if self._variable is None:
            for value, array in zip(values, arrays, strict=True):
                value.data = np.ascontiguousarray(array)
            return
        program = trace.program
        held = program.evaluate(program.call(drawing_ahead.draw_all, self._variable, text), arrays)
        for position, (value, array) in enumerate(zip(values, arrays, strict=True)):
            trace.arrays.add(array, program.let(f"{held}[{position}]", array), "a draw", value)


class _Draw(NamedTuple):
    generator: GeneratorStandIn
    plan: tuple[Any, ...]
    value: Value


class _Steps(NamedTuple):
    length: Size
    draws: list[_Draw | _Steps]


def _generators(node: _Draw | _Steps) -> dict[int, GeneratorStandIn]:
    if isinstance(node, _Draw):
        return {id(node.generator): node.generator}
    return {key: each for inner in node.draws for key, each in _generators(inner).items()}


def repeat(region: Region, *, is_counted: bool) -> None:
    """Passes on the draws of a loop's step, once that loop has been recorded."""
    if not region.draws or region.index is None:
        return
    if not is_counted:
        raise Unrollable("it draws from a NumPy generator, and may end early")
    steps, outer = _Steps(region.index.count, region.draws), context.current().flow.regions
    if outer:
        outer[-1].draws.append(steps)
    for generator in () if outer else _generators(steps).values():
        generator.draw_ahead(steps)


def _new_generator(make: Any, *args: Any, **kwargs: Any) -> Any:
    trace, seeds = context.current(), list(pytree.leaves((args, kwargs)))
    if make is np.random.default_rng and seeds and type(seeds[0]) is GeneratorStandIn:
        return seeds[0]
    if context.has_leaf(opaque.Opaque, seeds):
        raise NotCompiled("it makes a generator from a library's object", "pass the generator in")
    expression, example = opaque.read_call(make, args, kwargs)
    is_fixed = bool(seeds) and all(type(seed) is int for seed in seeds)
    is_fixed &= trace.options.constant_draws
    if not is_fixed:
        trace.flow.refuse_effect("makes a generator")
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
