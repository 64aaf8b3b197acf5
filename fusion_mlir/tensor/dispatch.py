"""Records a call of NumPy on Tensors, and makes its results alias operands as NumPy's would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import DTypeError, FusionError, TraceError
from fusion_mlir.frontends.numpy import arguments, selections, ufunc_methods, ufuncs
from fusion_mlir.frontends.numpy.arguments import memory_order
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.frontends.numpy.table import (
    UFUNCS,
    AliasedResult,
    Aliasing,
    FunctionEntry,
    Order,
    find_function,
    refusal,
    ufunc_name,
)
from fusion_mlir.ir import build
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.devices import Device, get_device
from fusion_mlir.tensor import hooks, stream, tensor, traced, views
from fusion_mlir.tensor.batches import is_known
from fusion_mlir.tensor.isolation import isolated
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor

# These give the array itself, not a view, where they have nothing to change.
_IDENTITIES = frozenset(f"np.{name}" for name in (
    "array", "asarray", "asanyarray", "ascontiguousarray", "astype", "atleast_1d", "atleast_2d",
    "atleast_3d", "diff", "real", "squeeze",
))  # fmt: skip


class DispatchContext(AtLocation, arguments.Importer):
    """The context of one recorded call: the front end reads arrays through it."""

    __slots__ = ("_importing", "_seen", "device", "row_major")

    def __init__(self, name: str, device: Device) -> None:
        super().__init__(name)
        self.device = device
        # Whether every operand so far is in row order.
        self.row_major = True
        self._seen: dict[int, tuple[Any, Value]] = {}

    def __enter__(self) -> DispatchContext:  # type: ignore[override]
        super().__enter__()
        self._importing = arguments.importer.set(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        arguments.importer.reset(self._importing)
        super().__exit__(kind, error, _)

    def value_of(self, x: Any) -> Value:
        """The value of an operand; the same one each time, so that views can be traced to it."""
        if id(x) not in self._seen:
            self._seen[id(x)] = x, tensor.as_value(x, self.device)
            if (found := tensor.as_tensor(x)) is not None:
                self.row_major &= found._in_row_order
            elif isinstance(x, np.ndarray):
                self.row_major &= x.flags.c_contiguous
        return self._seen[id(x)][1]

    def elements_of(self, x: Value) -> NDArray[Any] | None:
        return stream.read(x, self.device) if is_known(x) else None

    def fresh(self, result: Any, *, row_major: bool = True, scalar: bool | None = None) -> Any:
        """The front end's result, with each value wrapped in a new array."""
        if isinstance(result, Value):
            contiguous = row_major or sum(size != 1 for size in result.shape) < 2
            return Tensor._of(result, self.device, scalar=scalar, contiguous=contiguous)
        if isinstance(result, Selection):
            return Masked(result, self.device)
        if isinstance(result, tuple | list):
            make = getattr(result, "_make", type(result))
            return make(self.fresh(x, row_major=row_major, scalar=scalar) for x in result)
        return tensor.public_size(result) if isinstance(result, Expr) else result


def device_of(operands: Iterable[Any]) -> Device | None:
    """The device of the first Tensor among `operands`, which may be nested."""
    for x in operands:
        if type(x) is Tensor:
            return x._cell.device
        if isinstance(x, list | tuple):
            if (device := device_of(x)) is not None:
                return device
        elif hasattr(type(x), "__fusion_selection__"):
            return device_of([x._values])
        elif not isinstance(x, traced.TracedScalar) and (found := tensor.as_tensor(x)) is not None:
            return found._cell.device
    return None


def _store(target: Any, value: Value, call: DispatchContext) -> None:
    """Writes a result where `out` says."""
    if (found := tensor.as_tensor(target)) is not None:
        found._assign(value)
    elif not isinstance(target, np.ndarray):
        raise DTypeError(f"a result cannot be written into a {type(target).__name__}")
    elif stream.is_tracing():
        raise TraceError(
            "a traced value cannot be written into an ndarray that the trace does not follow; "
            "write `a = a + t` for `a += t`, or pass the array as an argument"
        )
    else:
        arguments.checked(np.copyto, target, stream.read(value, call.device))


@isolated
def call_ufunc(
    ufunc: np.ufunc,
    method: str,
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    device: Device | None = None,
) -> Any:
    """Records `ufunc.method(*inputs, **kwargs)`, with `out` as a tuple among the keywords."""
    device = device_of(inputs) or device_of(kwargs.values()) or device or get_device(None)
    name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
    with DispatchContext(name, device) as call:
        if method in ("__call__", "outer"):
            return _call_elementwise(call, ufunc, method, inputs, kwargs)
        if ufunc_name(ufunc) not in UFUNCS:
            raise refusal(name)
        if method == "at":
            _store(inputs[0], ufunc_methods.at(ufunc, call.value_of(inputs[0]), *inputs[1:]), call)
            return None
        record = ufunc_methods.METHODS[method]
        parameters = tuple(inspect.signature(record).parameters)
        entry = FunctionEntry(name, record, Aliasing.FRESH, Order.KEPT, False, parameters)
        return _call(call, entry, (ufunc, *inputs), kwargs)


def _call_elementwise(
    call: DispatchContext,
    ufunc: np.ufunc,
    method: str,
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    if ufunc is np.power or ufunc is np.float_power:
        inputs = inputs[0], traced.exponent(inputs[1])
    targets = kwargs.get("out")
    if targets is not None and not isinstance(targets, tuple):
        targets = (targets,)
    if method == "__call__" and ufunc.signature is None and any(map(_is_masked, inputs)):
        masked = _call_masked(call, ufunc, inputs, kwargs, targets)
        if masked is not None:
            return masked
    if targets is not None:
        kwargs = {**kwargs, "out": [x if x is None else call.value_of(x) for x in targets]}
    results = (ufuncs.call if method == "__call__" else ufuncs.outer)(ufunc, *inputs, **kwargs)
    row_major = call.row_major or (ufunc is np.matmul and results[0].ndim <= 3)
    row_major &= memory_order(kwargs.get("order")) != "F"
    outputs = []
    for result, target in zip(results, targets or [None] * len(results), strict=True):
        if target is not None:
            _store(target, result, call)
        outputs.append(call.fresh(result, row_major=row_major) if target is None else target)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_masked(x: Any) -> bool:
    return hasattr(type(x), "__fusion_selection__")


def _call_masked(
    call: DispatchContext,
    ufunc: np.ufunc,
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    targets: Any,
) -> Any:
    """A ufunc of selections that line up, also in place as in `x[mask] += 1`; else None."""
    options = {name: value for name, value in kwargs.items() if name != "out"}
    if "where" in options or (targets and (len(targets) > 1 or targets[0] is not inputs[0])):
        return None
    if targets and selections.selection_of(targets[0]) is None:
        return None
    results = selections.elementwise(
        lambda *full: ufuncs.call(ufunc, *full, out=full[:1] if targets else None, **options),
        inputs,
    )
    if results is None:
        return None
    if targets:
        targets[0]._values._assign(results[0].values)
        return targets[0]
    return call.fresh(results[0] if len(results) == 1 else results)


@isolated
def call_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    device: Device | None = None,
    *,
    like: Any = None,
) -> Any:
    """Records one of NumPy's functions. `device` serves if no argument is a Tensor."""
    with AtLocation(f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"):
        return call_entry(find_function(function), args, kwargs, device or device_of([like]))


@isolated
def call_entry(
    entry: FunctionEntry, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None = None
) -> Any:
    device = device_of(args) or device_of(kwargs.values()) or device or get_device(None)
    with DispatchContext(entry.name, device) as call:
        return _call(call, entry, args, kwargs)


def _call(
    call: DispatchContext, entry: FunctionEntry, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    named = {**dict(zip(entry.parameters, args, strict=False)), **kwargs}
    if any(map(_is_masked, args)) and (masked := _on_selection(entry, args, kwargs)) is not None:
        return call.fresh(masked)
    target = named.get("out")
    if isinstance(target, tuple):
        [target] = target
    if target is not None:
        old = call.value_of(target)
        args = [old if entry.parameters[i : i + 1] == ("out",) else x for i, x in enumerate(args)]
        kwargs = {**kwargs, "out": old} if "out" in kwargs else kwargs
    result = _record(entry, args, kwargs)
    if target is not None:
        casting = "same_kind" if entry.elementwise else "unsafe"
        result = result if entry.elementwise else build.conform(result, old.shape)
        _store(target, ufuncs.stored(result, old, True, casting), call)
        return target
    first = args[0] if args else named.get(entry.parameters[0]) if entry.parameters else None
    aliasing = entry.aliasing
    if isinstance(result, AliasedResult):
        aliasing, result = result.aliasing, result.value
    if aliasing is Aliasing.IN_PLACE:
        _store(first, result, call)
        return None if entry.aliasing is Aliasing.IN_PLACE else first  # `copy=False` gives it back.
    if (order := memory_order(named.get("order"))) in ("C", "F"):
        row_major = order == "C"
    elif entry.order is Order.KEPT:
        op = result.defining_op if isinstance(result, Value) else None
        row_major = call.row_major and not (op and op.name == "permute")
    else:
        row_major = entry.order is Order.ROWS
    if aliasing in (Aliasing.FRESH, Aliasing.ARRAY):
        return call.fresh(result, row_major=row_major, scalar=aliasing is Aliasing.FRESH)
    if aliasing is Aliasing.VIEWS and isinstance(result, tuple):
        return tuple(
            _alias_result(call, aliasing, x, [y], True) for x, y in zip(result, args, strict=True)
        )
    aliased = _alias_result(call, aliasing, result, [first, *args], row_major)
    return first if entry.name in _IDENTITIES and _is_whole_view(aliased, first) else aliased


def _is_whole_view(view: Any, base: Any) -> bool:
    if type(view) is not Tensor or type(base) is not Tensor:
        return False
    return view._storage is base._storage and view._chain == base._chain


def _record(entry: FunctionEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return entry.record(*args, **kwargs)
    except TypeError as error:
        if not isinstance(error, FusionError):
            try:
                inspect.signature(entry.record).bind(*args, **kwargs)
            except TypeError as mismatch:
                raise refusal(f"this use of {entry.name}", f"it {mismatch}") from None
        raise


def _on_selection(entry: FunctionEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = {**dict(zip(entry.parameters[1:], args[1:], strict=False)), **kwargs}
    options = {name: value for name, value in options.items() if arguments.given(value)}
    if not entry.elementwise:
        chosen = selections.selection_of(args[0])
        return chosen and ufunc_methods.reduce_selection(entry, chosen, options)
    is_nonzero = entry.name == "np.where" and len(args) == 1
    if is_nonzero or "out" in options or any(map(_is_array, kwargs.values())):
        return None
    positions = [n for n, x in enumerate(args) if _is_array(x)]

    aliases: list[Aliasing] = []

    def record(*full: Any) -> Any:
        replaced = dict(zip(positions, full, strict=True))
        result = entry.record(*(replaced.get(i, x) for i, x in enumerate(args)), **kwargs)
        aliasing = entry.aliasing
        if isinstance(result, AliasedResult):
            aliasing, result = result.aliasing, result.value
        if aliasing is Aliasing.IN_PLACE or (aliasing is Aliasing.VIEW and result is full[0]):
            aliases.append(aliasing)
        return result

    selected = selections.elementwise(record, [args[n] for n in positions])
    if aliases == [Aliasing.IN_PLACE] and selections.selection_of(args[0]):
        args[0]._values._assign(selected.values)
    return args[0] if aliases else selected


def _is_array(x: Any) -> bool:
    return isinstance(x, list | tuple | np.ndarray) or hasattr(type(x), "__array_function__")


def _alias_result(
    call: DispatchContext, aliasing: Aliasing, result: Any, operands: Sequence[Any], row_major: bool
) -> Any:
    """Wraps a result that in NumPy may be a view of an operand."""
    if isinstance(result, tuple | list):
        return type(result)(_alias_result(call, aliasing, x, operands, row_major) for x in result)
    for operand in operands:
        source = tensor.as_tensor(operand)
        if source is not None and not source._scalar:
            links = views.trace(result, call.value_of(operand))
            if links is not None:
                return _view_or_copy(call, aliasing, result, source, links)
    return call.fresh(result, row_major=row_major, scalar=aliasing is Aliasing.UNKNOWN)


def _view_or_copy(
    call: DispatchContext, aliasing: Aliasing, result: Value, source: Tensor, links: views.Chain
) -> Any:
    shared = None if aliasing is Aliasing.UNKNOWN else True
    if aliasing in (Aliasing.RESHAPED, Aliasing.RAVELLED):
        contiguous = aliasing is Aliasing.RAVELLED
        shared = views.is_view(source._storage, source._chain + links, contiguous=contiguous)
    if shared:
        return source._view(links, writeable=aliasing is not Aliasing.READ_ONLY)
    known = shared is False or aliasing is Aliasing.RAVELLED
    copy = call.fresh(result, row_major=known and views.keeps_axis_order(links), scalar=False)
    if shared is None:
        copy._storage.may_share_with(source._storage)
    return copy


hooks.call_ufunc, hooks.call_function, hooks.call_entry = call_ufunc, call_function, call_entry
