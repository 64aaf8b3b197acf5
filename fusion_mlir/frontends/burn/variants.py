"""The table from Burn's variants to our operations.

A variant's function is the operation of the same name in snake case, less any `Scalar` or `Elem`.
Its fields are that function's parameters, so the signatures are the schema.
"""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fusion_mlir import ops
from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.burn import quantised
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks, layers, random

_BASE = """Reshape SwapDims Permute Flip Expand Unfold Slice SliceAssign Select SelectAssign Gather
    Scatter GatherNd ScatterNd MaskWhere MaskFill Equal EqualElem NotEqual NotEqualElem Repeat
    RepeatDim Cat Cast Zeros Ones Empty All Any AllDim AnyDim"""
_NUMERIC = """Add Sub Mul Div Rem Powi AddScalar SubScalar MulScalar DivScalar RemScalar PowiScalar
    Abs Neg Sign Clamp ClampMin ClampMax Greater GreaterEqual Lower LowerEqual GreaterElem
    GreaterEqualElem LowerElem LowerEqualElem Full Sum Prod Mean Max Min MaxAbs SumDim ProdDim
    MeanDim MaxDim MinDim MaxAbsDim ArgMax ArgMin MaxDimWithIndices MinDimWithIndices TopK ArgTopK
    TopKWithIndices CumSum CumProd CumMin CumMax Sort ArgSort SortWithIndices IntRandom SumDims
    Pad"""
_INT_AND_BOOL = """IntoFloat IntoInt BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitwiseLeftShift
    BitwiseRightShift BitwiseAndScalar BitwiseOrScalar BitwiseXorScalar BitwiseLeftShiftScalar
    BitwiseRightShiftScalar Not And Or Xor"""
_FLOAT = """Exp Log Log1p Sqrt Erf Recip Powf PowfScalar Sin Cos Tan Sinh Cosh Tanh ArcSin ArcCos
    ArcTan ArcSinh ArcCosh ArcTanh ArcTan2 Hypot Round Floor Ceil Trunc IsNan IsInf Matmul Cross
    GridSample2d Random Quantize Dequantize"""
_MODULE = """Embedding EmbeddingBackward Linear LinearXBackward LinearWeightBackward
    LinearBiasBackward Interpolate InterpolateBackward Attention Rfft IRfft LayerNorm BatchNorm
    Unfold4d CtcLoss CtcLossBackward DeformableConv2d DeformableConv2dBackward"""
_UP_TO_2D = """AvgPool{}d AvgPool{}dBackward MaxPool{}d MaxPool{}dWithIndices
    MaxPool{}dWithIndicesBackward"""
_UP_TO_3D = """Conv{}d Conv{}dXBackward Conv{}dWeightBackward Conv{}dBiasBackward
    ConvTranspose{}d ConvTranspose{}dWeightBackward ConvTranspose{}dBiasBackward
    AdaptiveAvgPool{}d AdaptiveAvgPool{}dBackward"""
_ACTIVATION = """Relu ReluBackward LeakyRelu PRelu Gelu GeluBackward Sigmoid SigmoidBackward
    HardSigmoid LogSigmoid LogSigmoidBackward Softmax LogSoftmax Softmin"""

REFUSED = {
    "Custom": "its kernel is not in the recording; write it with Burn's own operations",
    **dict.fromkeys(("AllReduce", "SyncCollective"), "it spans several devices"),
}

_RENAMED = {
    "SelectAssign": "select_add", "Scatter": "scatter_add", "Repeat": "repeat_dim",
    "TopK": "topk", "ArgTopK": "arg_topk", "TopKWithIndices": "topk_with_indices",
    "Not": "not_", "And": "and_", "Or": "or_", "IRfft": "irfft", "PRelu": "prelu",
    "DeformableConv2d": "deform_conv2d", "DeformableConv2dBackward": "deform_conv2d_backward",
}  # fmt: skip
_SCALAR_SUFFIX = re.compile("(Scalar|Elem)$")
_ALWAYS_SCALAR = (
    "Clamp", "ClampMin", "ClampMax", "MaskFill", "Full", "LeakyRelu", "HardSigmoid", "Pad",
)  # fmt: skip
_NULLABLE = ("bias", "beta", "mask", "attn_bias", "scale", "softcap", "n", "global_scale")
_RESULTS = {
    "Rfft": ("out_re", "out_im"),
    "IRfft": ("out_signal",),
    "DeformableConv2dBackward": (
        "input_grad", "offset_grad", "weight_grad", "mask_grad", "bias_grad",
    ),
}  # fmt: skip
# Fields that older versions lack, and whose defaults are what those versions did.
_LATER_FIELDS = ("ceil_mode", "update")


class FieldKind(enum.Enum):
    """How a field becomes an argument."""

    TENSOR = enum.auto()
    TENSORS = enum.auto()
    SCALAR = enum.auto()  # It may be a tensor of rank 0 too, and so may follow from a size.
    NUMBER = enum.auto()
    PLAIN = enum.auto()  # Passed as it is; the operation checks it.
    DISTRIBUTION = enum.auto()
    RESULT_SHAPE = enum.auto()
    RESULT_DTYPE = enum.auto()


@attrs.frozen
class Field:
    name: str
    kind: FieldKind
    nullable: bool
    optional: bool
    in_options: bool


@attrs.frozen
class Variant:
    operation: str
    function: Callable[..., Any]
    fields: tuple[Field, ...]
    results: tuple[str, ...]


def _random(shape: Sequence[Size], dtype: DType, distribution: tuple[str, list[float]]) -> Value:
    """Random and IntRandom. Integer bounds and normal samples are truncated."""
    key, is_float = build.random_key(), dtype in dtypes.FLOATS
    name, numbers = distribution
    match name, [checks.real(number, f"a parameter of {name}") for number in numbers]:
        case "Default", [] if is_float:
            return random.uniform(key, shape, dtype)
        case "Default", []:
            return random.integers(key, shape, dtype, 0, min(255, int(dtypes.highest(dtype)) + 1))
        case "Bernoulli", [p]:
            return random.bernoulli(key, shape, dtype, p)
        case "Uniform", [low, high] if is_float and 0 <= high - low < float("inf"):
            return random.uniform(key, shape, dtype, low, high)
        case "Uniform", [low, high] if 0 <= high - low < float("inf"):
            return random.integers(key, shape, dtype, int(low), int(high))
        case "Normal", [mean, std] if std >= 0:
            wide = dtype if is_float else dtypes.FLOAT32
            return random.normal(key, shape, wide, mean, std).astype(dtype)
    raise FormatError(f"{name[:40]}{numbers[:3]} is not a distribution")


def _powf(lhs: Value, rhs: Value) -> Value:
    """Until v0.20, Powf served integers too."""
    powi, powf = ops.REGISTRY["powi"], ops.REGISTRY["powf"]
    result: Value = powf(lhs, rhs) if lhs.dtype in dtypes.FLOATS else powi(lhs, rhs)
    return result


def _matmul(lhs: Value, rhs: Value, dtype: DType) -> Value:
    """Matmul may mix float dtypes, and then computes in that of its result."""
    if {lhs.dtype, rhs.dtype} <= set(dtypes.FLOATS) and dtype in (lhs.dtype, rhs.dtype):
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    return layers.matmul(lhs, rhs)


def _dequantize(input: Value, dtype: DType) -> Value:
    return input.astype(dtype)


_ADAPTERS: Mapping[str, Callable[..., Value]] = {
    "Random": _random,
    "IntRandom": _random,
    "Powf": _powf,
    "Matmul": _matmul,
    "Quantize": quantised.quantize,
    "Dequantize": _dequantize,
}


def _kind(variant: str, parameter: inspect.Parameter) -> FieldKind:
    annotation = parameter.annotation.removesuffix(" | None")
    if annotation == "Operand":
        is_scalar = variant in _ALWAYS_SCALAR or _SCALAR_SUFFIX.search(variant)
        return FieldKind.SCALAR if is_scalar else FieldKind.TENSOR
    by_name = {
        "shape": FieldKind.RESULT_SHAPE,
        "dtype": FieldKind.RESULT_DTYPE,
        "distribution": FieldKind.DISTRIBUTION,
    }
    by_type = {
        "Value": FieldKind.TENSOR,
        "Sequence[Value]": FieldKind.TENSORS,
        "float": FieldKind.NUMBER,
    }
    return by_name.get(parameter.name) or by_type.get(annotation, FieldKind.PLAIN)


def _describe(variant: str) -> Variant:
    plain = _SCALAR_SUFFIX.sub("", variant)
    name = _RENAMED.get(variant) or re.sub(r"(?<=.)(?=[A-Z])", "_", plain).lower()
    function = _ADAPTERS.get(variant) or ops.REGISTRY[name]
    later = (*_LATER_FIELDS, *(["align_corners"] if name.startswith("interpolate") else []))
    # Pools and indexing have their keyword-only parameters among their own fields.
    has_options = bool(re.match("conv|deform|interpolate|grid_sample|attention|unfold4d", name))
    fields = tuple(
        Field(
            parameter.name,
            _kind(variant, parameter),
            nullable=parameter.annotation.endswith("None") and parameter.name in _NULLABLE,
            optional=parameter.name in later,
            in_options=has_options and parameter.kind is parameter.KEYWORD_ONLY,
        )
        for parameter in inspect.signature(function).parameters.values()
        if (parameter.name, parameter.default) != ("k", None)  # TopK says `accumulator_len`.
    )
    results = _RESULTS.get(variant, ("out",))
    if variant.endswith("WithIndices"):
        results = ("out", "out_indices")
    return Variant(name, function, fields, results)


VARIANTS = {
    variant: _describe(variant)
    for variant in (
        *f"{_BASE} {_NUMERIC} {_INT_AND_BOOL} {_FLOAT} {_MODULE} {_ACTIVATION}".split(),
        *(name.format(rank) for name in _UP_TO_2D.split() for rank in (1, 2)),
        *(name.format(rank) for name in _UP_TO_3D.split() for rank in (1, 2, 3)),
    )
}
