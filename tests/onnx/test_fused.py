"""The fused layers of ONNX Runtime's optimisers, against ONNX Runtime or else against PyTorch."""

import numpy as np
import onnx
import pytest

from fusion_mlir.frontends.onnx import derived_schemas
from tests.onnx.models import load
from tests.onnx.oracle import Free, assert_node_agrees, node_model, normal, onnxruntime
from tests.reference import evaluate


def rows():
    return Free(normal(2, 3, 8), "b", "s")


def agrees(name, *inputs, **options):
    assert_node_agrees(f"com.microsoft.{name}", *inputs, **options)


def test_gelus():
    agrees("Gelu", rows())
    agrees("BiasGelu", rows(), normal(8))
    agrees("FastGelu", rows())
    agrees("FastGelu", rows(), normal(8))
    agrees("QuickGelu", rows())
    agrees("QuickGelu", rows(), alpha=1.0)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("batch", [0, 1])
def test_fused_matmul(transposed, batch):
    a, b = Free(normal(3, 3, 3, 3), "n"), normal(3, 3, 3, 3)
    agrees("FusedMatMul", a, b, alpha=0.5, transA=transposed, transBatchB=batch)
    agrees("FusedMatMul", a, b, transB=transposed, transBatchA=batch)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("Selu", {"alpha": 0.3, "gamma": 2.0}),
        *(
            (name, {"alpha": 0.3, "beta": 0.6})
            for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
        ),
    ],
)
def test_fused_gemm(name, parameters):
    options = {f"activation_{key}": value for key, value in parameters.items()}
    inputs = Free(normal(3, 4), "n"), normal(5, 4), normal(5)
    agrees("FusedGemm", *inputs, transB=1, beta=2.0, activation=name, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "Relu"},
        {"activation": "Clip", "activation_params": [0.0, 0.6]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ],
)
def test_fused_conv(options):
    inputs = Free(normal(2, 4, 5, 5), "b"), normal(6, 2, 3, 3), normal(6)
    agrees("FusedConv", *inputs, group=2, strides=[2, 1], **options)
    agrees("FusedConv", *inputs, Free(normal(2, 6, 5, 5), "b"), group=2, pads=[1] * 4, **options)


@pytest.mark.parametrize("skip", [rows(), Free(normal(1, 3, 8), "one", "s"), normal(3, 8)])
def test_skip_normalisations(skip):
    gamma, beta, bias, both = normal(8), normal(8), normal(8), ["y", "", "", "sum"]
    agrees("SkipLayerNormalization", rows(), skip, gamma)
    agrees("SkipLayerNormalization", rows(), skip, gamma, beta, bias, outputs=both, epsilon=0.1)
    agrees("SkipSimplifiedLayerNormalization", rows(), skip, gamma, bias, outputs=both)


def test_simplified_layer_normalization():
    assert_node_agrees("SimplifiedLayerNormalization", rows(), normal(8), epsilon=0.1)
    assert_node_agrees("SimplifiedLayerNormalization", Free(normal(2, 3, 8)), normal(3, 8), axis=1)


def test_embed_layer_normalization():
    ids, kinds, mask = (
        Free(np.int32(x), "b", "s")
        for x in ([[4, 0, 2], [1, 1, 3]], [[0, 0, 1], [0, 1, 1]], [[1, 1, 1], [1, 0, 0]])
    )
    words, places, segments, norm = normal(5, 8), normal(6, 8), normal(2, 8), (normal(8), normal(8))
    agrees("EmbedLayerNormalization", ids, kinds, words, places, segments, *norm, mask, outputs=3)
    inputs = ids, None, words, places, None, *norm, None, Free(np.int32([[5, 2, 3]]), None, "s")
    agrees("EmbedLayerNormalization", *inputs, outputs=2)


def test_forerunners_of_standard_operators():
    agrees("Trilu", rows(), np.int64(1), upper=0)
    agrees("GatherND", rows(), np.int32([[1, 2], [0, 0]]))
    agrees("ExpandDims", rows(), np.int32(-2))
    agrees("Range", np.int32(2), Free(np.int32(7)))
    image = Free(np.uint8(normal(1, 5, 5, 3) % 1 * 255), "b")
    agrees("NhwcMaxPool", image, kernel_shape=[2, 3], strides=[2, 1])


def test_layers_that_onnx_runtime_has_only_for_gpus():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    def check(name, wanted, *inputs, **options):
        model, feeds = node_model(f"com.microsoft.{name}", *(Free(x) for x in inputs), **options)
        np.testing.assert_allclose(evaluate(load(model), feeds)["y0"], wanted, 1e-4, 1e-5)

    x, gamma, beta, skip, weight, square = (
        torch.from_numpy(normal(*shape))
        for shape in ((2, 3, 3, 4), (4,), (4,), (2, 4), (6, 2, 2, 4), (4, 4))
    )
    planes = (x + skip[:, None, None] + beta).permute(0, 3, 1, 2)
    wanted = functional.silu(functional.group_norm(planes, 2, gamma, beta)).permute(0, 2, 3, 1)
    check("SkipGroupNorm", wanted, x, gamma, beta, skip, beta, groups=2, activation=1)
    wanted = functional.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2))
    check("NhwcConv", wanted.permute(0, 2, 3, 1), x, weight)
    left, right = (x + beta).chunk(2, -1)
    check("BiasSplitGelu", left * functional.gelu(right), x, beta)
    check("BiasAdd", x + beta + x, x, beta, x)
    check("GemmFastGelu", functional.gelu(x @ square + beta, approximate="tanh"), x, square, beta)
    for inner, bias in (1, x[:, :1, :1]), (0, x[:1, :1]):
        check("BiasSoftmax", (x + bias).softmax(-1), x, bias, axis=3, is_inner_broadcast=inner)


def test_every_attribute_that_onnx_runtime_fills_in_is_known():
    """When it saves an optimised model, it writes out the defaults."""
    unknown = []
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        if (ours := derived_schemas.schema_for(schema.name, schema.domain)) is not None:
            unknown += [
                f"{schema.name}.{name}"
                for name, each in schema.attributes.items()
                if onnx.AttributeProto.FromString(each._default_value).type
                and name not in ours.attributes
            ]
    assert not unknown
