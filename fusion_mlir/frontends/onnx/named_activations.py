"""Activations that an attribute names: in recurrent layers, and in fused products."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from fusion_mlir.frontends.onnx.table import UnsupportedError
from fusion_mlir.ir import build
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import activations
from fusion_mlir.ops.common import clip, widened

Activation: TypeAlias = Callable[[Value], Value]


class _Formula(NamedTuple):
    function: Callable[..., Value]
    defaults: Mapping[str, float] = {}


def softplus(x: Value) -> Value:
    """The standard's own `log(exp(x) + 1)` overflows."""
    return -activations.log_sigmoid(-x)


def _elu(x: Value, alpha: float) -> Value:
    return build.select(x > 0, x, elementwise("expm1", x) * alpha)


_FORMULAS = {
    "Relu": _Formula(activations.relu),
    "Sigmoid": _Formula(activations.sigmoid),
    "Tanh": _Formula(lambda x: elementwise("tanh", x)),
    "Softplus": _Formula(softplus),
    "Softsign": _Formula(lambda x: x / (1 + abs(x))),
    "HardSwish": _Formula(lambda x: x * activations.hard_sigmoid(x, 1 / 6, 0.5)),
    "LeakyRelu": _Formula(activations.leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": _Formula(lambda x, a: build.select(x > a, x, 0), {"alpha": 1.0}),
    "Elu": _Formula(_elu, {"alpha": 1.0}),
    "Selu": _Formula(lambda x, a, g: _elu(x, a) * g, {"alpha": 1.6732632, "gamma": 1.050701}),
    "HardSigmoid": _Formula(activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Affine": _Formula(lambda x, a, b: x * a + b, {"alpha": 1.0, "beta": 0.0}),
    "ScaledTanh": _Formula(
        lambda x, a, b: elementwise("tanh", x * b) * a, {"alpha": 1.0, "beta": 1.0}
    ),
    "ParametricSoftplus": _Formula(
        lambda x, a, b: softplus(x * b) * a, {"alpha": 1.0, "beta": 1.0}
    ),
    "Clip": _Formula(clip, {"min": -float("inf"), "max": float("inf")}),
}


def activation(name: str, parameter: Callable[[str], float | None]) -> Activation:
    """`parameter` is asked, in order, for each that the activation takes. None is the default."""
    if (proper := next((each for each in _FORMULAS if each.lower() == name.lower()), None)) is None:
        raise UnsupportedError(f"the activation {name!r:.60} is not supported")
    function, defaults = _FORMULAS[proper]
    values = [
        default if (given := parameter(key)) is None else given for key, default in defaults.items()
    ]
    return lambda x: function(widened(x), *values).astype(x.dtype)
