"""Variants and old spellings, each read from a record with Burn's own field names."""

import copy
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fusion_mlir as fm
from fusion_mlir.frontends.burn.variants import VARIANTS
from fusion_mlir.ir import dtypes
from fusion_mlir.ops.registry import ENTRIES
from tests.burn.records import NAMES, T, op, run, scaled_sums
from tests.ops import oracles
from tests.ops.running import interpreted
from tests.reference import evaluate

X, Y, OUT, ROWS = T(0, (2, 3)), T(1, (2, 3)), T(9, (2, 3)), T(9, (2, 1))
N, M, WHOLE = (t._replace(dtype="I32") for t in (X, Y, OUT))
P, Q, TRUTH = (t._replace(dtype="Bool") for t in (X, Y, OUT))
IMAGE, CUBE = T(0, (1, 2, 4, 4)), T(0, (1, 2, 3, 3, 3))
WINDOW = {"kernel_size": [2, 2], "stride": [2, 2], "padding": [0, 0]}
ONES = {"stride": [1] * 3, "padding": [0] * 3, "dilation": [1] * 3, "groups": 1}
PLAIN = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
AT = {"Float": 0.5}


def backward(forward, x, g):
    return oracles.adjoint(forward, x.shape, g)


# Each record, and its results from its inputs in order of first mention.
# fmt: off
RECORDS = [
    (op("BaseFloat.NotEqual", lhs=X, rhs=Y, out=TRUTH), np.not_equal),
    (op("BaseInt.NotEqualElem", lhs=N, rhs={"Int": 1}, out=TRUTH), lambda n: n != 1),
    (op("BaseBool.EqualElem", lhs=P, rhs={"UInt": 0}, out=TRUTH), np.logical_not),
    (op("BaseBool.All", input=P, out=T(9, (1,), "Bool")), lambda p: [p.all()]),
    (op("BaseInt.AnyDim", input=N, out=T(9, (1, 3), "Bool"), axis=0, accumulator_len=1),
     lambda n: n.any(0)[None]),
    (op("BaseFloat.Empty", out=OUT), lambda: np.zeros((2, 3))),
    (op("BaseFloat.Scatter", tensor=X, dim=0, indices=M, value=T(2, (2, 3)), update="Max", out=OUT),
     lambda x, i, v: oracles.scatter(x, lambda p: (i[p], p[1]), v, max)),
    (op("NumericInt.Powi", lhs=N, rhs=M, out=WHOLE), np.power),
    (op("NumericFloat.Powi", lhs=X, rhs=M, out=OUT), np.power),
    (op("NumericFloat.PowiScalar", lhs=X, rhs={"Int": -3}, out=OUT), lambda x: x**-3),
    (op("Float.PowfScalar", lhs=X, rhs={"Int": 3}, out=OUT), lambda x: x**3),
    (op("NumericInt.AddScalar", lhs=T(0, (1,), "I64"), rhs={"Int": 2**62 + 1},
        out=T(9, (1,), "I64")), lambda n: n + (2**62 + 1)),
    (op("NumericInt.MulScalar", lhs=T(0, (6,), "U8"), rhs={"Int": -1}, out=T(9, (6,), "U8")),
     np.negative),
    (op("Float.Matmul", lhs=X, rhs=T(1, (3, 3), "F16"), out=OUT), np.matmul),
    (op("NumericFloat.Neg", input=X, out=OUT), np.negative),
    (op("NumericFloat.Sign", input=X, out=OUT), np.sign),
    (op("NumericFloat.ClampMin", lhs=X, rhs=AT, out=OUT), lambda x: x.clip(0.5)),
    (op("NumericFloat.ClampMax", lhs=X, rhs=AT, out=OUT), lambda x: x.clip(None, 0.5)),
    (op("NumericFloat.Sort", input=X, dim=1, descending=False, out=OUT), np.sort),
    (op("NumericFloat.ArgSort", input=X, dim=1, descending=True, out=WHOLE),
     lambda x: np.argsort(-x)),
    (op("NumericFloat.SortWithIndices", input=X, dim=1, descending=False, out=T(8, (2, 3)),
        out_indices=WHOLE), lambda x: (np.sort(x), np.argsort(x))),
    (op("NumericFloat.TopKWithIndices", tensor=X, dim=1, k=1, out=T(8, (2, 1)),
        out_indices=T(9, (2, 1), "I64")), lambda x: (x.max(1)[:, None], x.argmax(1)[:, None])),
    (op("Int.Matmul", lhs=N, rhs=T(1, (3, 3), "I32"), out=WHOLE), np.matmul),
    (op("Bool.IntoFloat", input=P, out=OUT), lambda p: p),
    (op("Bool.Xor", lhs=P, rhs=Q, out=TRUTH), np.logical_xor),
    (op("Float.Hypot", lhs=X, rhs=Y, out=OUT), np.hypot),
    (op("Float.Cross", lhs=X, rhs=Y, out=OUT, dim=1), np.cross),
    (op("Float.GridSample2d", tensor=IMAGE, grid=T(1, (1, 2, 3, 2)), out=T(9, (1, 2, 2, 3)),
        options={"mode": "Bilinear", "padding_mode": "Reflection", "align_corners": True}),
     lambda x, grid: oracles.grid_sample(x, grid, "Bilinear", "Reflection", True)),
    (op("Activation.Gelu", input=X, out=OUT), oracles.gelu),
    (op("Activation.LeakyRelu", lhs=X, rhs=AT, out=OUT), lambda x: np.maximum(x, x / 2)),
    (op("Activation.PRelu", lhs=X, rhs=T(1, (1, 3)), out=OUT),
     lambda x, a: np.where(x < 0, a * x, x)),
    (op("Activation.ReluBackward", lhs=X, rhs=Y, out=OUT), lambda y, g: g * (y > 0)),
    (op("Activation.HardSigmoid", tensor=X, alpha={"Float": 0.2}, beta=AT, out=OUT),
     lambda x: (x / 5 + 0.5).clip(0, 1)),
    (op("Activation.Softmin", input=X, out=OUT, axis=0), lambda x: oracles.softmax(-x, 0)),
    (op("Module.Linear", x=X, weight=T(1, (3, 1)), bias=None, out=ROWS), np.matmul),
    (op("Module.LinearXBackward", weight=X, output_grad=Y, out=T(9, (2, 2))), lambda w, g: g @ w.T),
    (op("Module.LinearWeightBackward", x=X, output_grad=Y, out=T(9, (3, 3))), lambda x, g: x.T @ g),
    (op("Module.LayerNorm", input=X, gamma=T(1, (3,)), beta=None, epsilon=AT, out=OUT),
     lambda x, gamma: gamma * (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.5)),
    (op("Module.BatchNorm", x=X, gamma=T(1, (3,)), beta=T(2, (3,)), mean=T(3, (3,)),
        variance=T(4, (3,)), epsilon={"Float": 9.0}, out=OUT),
     lambda x, gamma, beta, mean, variance: gamma * (x - mean) / np.sqrt(variance + 9) + beta),
    (op("Module.Conv3d", x=CUBE, weight=T(1, (1, 2, 2, 2, 2)), bias=T(2, (1,)), options=ONES,
        out=T(9, (1, 1, 2, 2, 2))), oracles.conv),
    (op("Module.Conv3dXBackward", x=CUBE, weight=T(1, (1, 2, 2, 2, 2)),
        output_grad=T(2, (1, 1, 2, 2, 2)), options=ONES, out=T(9, CUBE.shape)),
     lambda x, w, g: backward(lambda x: oracles.conv(x, w), x, g)),
    (op("Module.ConvTranspose3dWeightBackward", x=CUBE, weight=T(1, (2, 1, 1, 1, 2)),
        output_grad=T(2, (1, 1, 3, 3, 4)), options={**ONES, "padding_out": [0] * 3},
        out=T(9, (2, 1, 1, 1, 2))),
     lambda x, w, g: backward(lambda w: oracles.conv_transpose(x, w), w, g)),
    (op("Module.Conv2dBiasBackward", x=IMAGE, bias=T(1, (3,)), output_grad=T(2, (1, 3, 2, 2)),
        out=T(9, (3,))), lambda x, b, g: g.sum((0, 2, 3))),
    (op("Module.AdaptiveAvgPool3d", x=CUBE, output_size=[1, 2, 3], out=T(9, (1, 2, 1, 2, 3))),
     lambda x: oracles.adaptive_avg_pool(x, (1, 2, 3))),
    (op("Module.Unfold4d", x=IMAGE, kernel_size=[2, 3], options=PLAIN, out=T(9, (1, 12, 6))),
     lambda x: oracles.unfold4d(x, (2, 3))),
    (op("Module.Interpolate", x=IMAGE, output_size=[3, 5], out=T(9, (1, 2, 3, 5)),
        options={"mode": "Lanczos3", "align_corners": False}),
     lambda x: oracles.interpolate(x, (3, 5), "Lanczos3", False)),
    (op("Module.Attention", query=IMAGE, key=IMAGE, value=IMAGE, mask=T(1, IMAGE.shape, "Bool"),
        attn_bias=None, options={"scale": None, "softcap": AT, "is_causal": True},
        out=T(9, IMAGE.shape)),
     lambda x, mask: oracles.attention(x, x, x, mask, softcap=0.5, is_causal=True)),
    (op("Module.Rfft", signal=X, dim=1, n=4, out_re=T(8, (2, 3)), out_im=OUT),
     lambda x: (np.fft.rfft(x, 4).real, np.fft.rfft(x, 4).imag)),
    (op("Module.IRfft", input_re=X, input_im=Y, dim=1, n=None, out_signal=T(9, (2, 4))),
     lambda re, im: np.fft.irfft(re + 1j * im)),
    (op("Custom", id="signal::rfft", inputs=[X], outputs=[T(8, (2, 3)), OUT],
        scalars=[{"UInt": 1}, {"Bool": True}, {"UInt": 4}]),
     lambda x: (np.fft.rfft(x, 4).real, np.fft.rfft(x, 4).imag)),
    (op("Custom", id="signal::irfft", inputs=[X, Y], outputs=[T(9, (2, 4))],
        scalars=[{"UInt": 1}, {"Bool": False}, {"UInt": 0}]),
     lambda re, im: np.fft.irfft(re + 1j * im)),
    (op("NumericFloat.SumDims", input=X, axes=[0, 1], out=T(9, (1, 1))), lambda x: [[x.sum()]]),
    (op("NumericFloat.Pad", input=X, padding=[[0, 1], [2, 0]], mode={"Constant": AT},
        out=T(9, (3, 5))), lambda x: np.pad(x, [(0, 1), (2, 0)], constant_values=0.5)),
    (op("NumericInt.Pad", input=N, padding=[[0, 1], [2, 0]], mode="Reflect",
        out=T(9, (3, 5), "I32")), lambda n: np.pad(n, [(0, 1), (2, 0)], "reflect")),
    (op("Module.DeformableConv2d", x=IMAGE, offset=T(1, (1, 2, 4, 4)), weight=T(2, (3, 2, 1, 1)),
        mask=None, bias=None, options={**PLAIN, "weight_groups": 1, "offset_groups": 1},
        out=T(9, (1, 3, 4, 4))), oracles.deform_conv),
    # Half-precision scalars of v0.19 are bits.
    (op("NumericFloat.AddScalar", version=19, lhs=X, rhs={"F16": 0x3E00}, out=OUT),
     lambda x: x + 1.5),
    (op("NumericFloat.Full", [OUT, {"F32": 1.5}], version=19), lambda: np.full((2, 3), 1.5)),
]
for old in (13, 14):
    RECORDS += [
        (op("BaseFloat.Slice", version=old, tensor=X, ranges=[{"start": 1, "end": 2}],
            out=T(9, (1, 3))), lambda x: x[1:]),
        (op("BaseInt.SliceAssign", version=old, tensor=N, value=T(1, (2, 1), "I32"), out=WHOLE,
            ranges=[{"start": 0, "end": 2}, {"start": 2, "end": 3}]),
         lambda n, v: np.hstack([n[:, :2], v])),
        (op("NumericInt.Zeros", WHOLE, version=old), lambda: np.zeros((2, 3))),
        (op("NumericInt.EqualElem", version=old, lhs=N, rhs=1, out=TRUTH), lambda n: n == 1),
        (op("NumericInt.Powf", version=old, lhs=N, rhs=M, out=WHOLE), np.power),
        (op("NumericFloat.ArgMin", version=old, lhs=X, rhs=1, out=T(9, (2, 1), "I32")),
         lambda x: x.argmin(1)[:, None]),
        (op("NumericFloat.MinDim", version=old, lhs=X, rhs=1, out=ROWS),
         lambda x: x.min(1)[:, None]),
        (op("NumericFloat.MaxDimWithIndices", version=old, tensor=X, dim=1, out=T(8, (2, 1)),
            out_indices=T(9, (2, 1), "I32")), lambda x: (x.max(1)[:, None], x.argmax(1)[:, None])),
        (op("Bool.IntoFloat", version=old, input=P, out=OUT), lambda p: p),
        (op("BaseInt.Expand", version=old, input=T(0, (3,), "I32"), out=WHOLE, shape=[2, 3]),
         lambda n: [n, n]),
        (op(f"BaseBool.Repeat{'Dim' * (old > 13)}", version=old, tensor=T(0, (2, 1), "Bool"), dim=1,
            times=3, out=TRUTH), lambda p: p.repeat(3, 1)),
        (op("Module.AvgPool2d", version=old, x=IMAGE, **WINDOW, count_include_pad=True,
            out=T(9, (1, 2, 2, 2))), lambda x: oracles.adaptive_avg_pool(x, (2, 2))),
        (op("Module.Interpolate", version=old, x=IMAGE, output_size=[1, 7],
            options={"mode": "Bilinear"}, out=T(9, (1, 2, 1, 7))),
         lambda x: oracles.interpolate(x, (1, 7), "Bilinear", True)),
    ]
# fmt: on


def name_of(record):
    [payload] = record.values()
    if "id" in payload:
        return payload["id"]
    return next(iter(payload[1] if isinstance(payload, list) else payload))


@pytest.mark.parametrize(("record", "oracle"), RECORDS, ids=[name_of(r) for r, _ in RECORDS])
def test_record(record, oracle):
    graph, random = fm.load_graph([record]), np.random.default_rng(3)
    inputs = {
        name: (random.normal if spec.dtype.kind == "f" else random.integers)(0, 2, spec.shape)
        for name, spec in graph.inputs.items()
    }
    inputs = {name: array.astype(graph.inputs[name].dtype) for name, array in inputs.items()}
    expected = oracle(*inputs.values())
    expected = expected if isinstance(expected, tuple) else (expected,)
    for got, want in zip(evaluate(graph, inputs).values(), expected, strict=True):
        assert got.shape == np.shape(want)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(got, want)


def test_the_crates_gradients_stop_at_its_detach():
    held, product, loss, slope = (T(n, (2, 3)) for n in (2, 3, 4, 5))
    records = [
        op("Custom", id="fusion_mlir::detach", inputs=[X], outputs=[held]),
        op("NumericFloat.Mul", lhs=X, rhs=held, out=product),
        op("NumericFloat.Mul", lhs=product, rhs=Y, out=loss),
        op("Custom", id="fusion_mlir::gradients", inputs=[loss, X], outputs=[slope]),
    ]
    x = np.arange(6).reshape(2, 3)
    assert run(records, {"t0": x, "t1": x + 1})["t5"] == (x * (x + 1)).tolist()


def test_labels_that_do_not_fit_have_an_infinite_ctc_loss_and_no_gradient():
    given = np.log(np.full((2, 2, 2), 0.5)), np.ones((2, 2), int), np.int8([2, 2])
    lengths = np.int8([2, 1])
    loss = interpreted("ctc_loss", *given, lengths)
    np.testing.assert_allclose(loss, [np.inf, -np.log(0.75)])
    gradient = interpreted("ctc_loss_backward", *given, lengths, np.ones(2))
    np.testing.assert_allclose(gradient, [[[0, 0], [1 / 6, -1 / 6]]] * 2)
    with pytest.raises(IndexError, match="target_lengths"):
        interpreted("ctc_loss", *given, lengths + 1)


def test_every_operation_has_a_variant():
    assert {variant.operation for variant in VARIANTS.values()} >= ENTRIES.keys()


@pytest.mark.parametrize("version", range(13, 22))
def test_every_version_gives_the_same_graph(version):
    assert fm.load_graph(scaled_sums(version)) == fm.load_graph(scaled_sums())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*NAMES.items(), ("Flex32", "float32"), ("BF16", dtypes.BFLOAT16), ("U16", "uint16")],
)
def test_dtypes(name, dtype):
    assert fm.load_graph([op("BaseInt.Ones", out=T(0, (1,), name))]).outputs["t0"].dtype == dtype


def test_v13_kinds_pass_through_misfiled_operations():
    def flip(source, result):
        return op("BaseInt.Flip", version=13, input=T(source, (2,)), out=T(result, (2,)), axes=[0])

    fill = op(
        "NumericFloat.MaskFill",
        version=13,
        tensor=T(2, (2,)),
        mask=T(4, (2,)),
        value=1.0,
        out=T(5, (2,)),
    )
    records = [flip(0, 1), flip(1, 2), flip(3, 4), fill, flip(6, 7)]
    graph = fm.load_graph(records, float_dtype="float64", int_dtype="int64")
    assert [spec.dtype for spec in graph.inputs.values()] == ["float64", "bool", "int64"]


def test_to_device_does_nothing():
    moved = op("BaseFloat.ToDevice", T(2, (2, 1)).consumed, version=14)
    assert fm.load_graph([*scaled_sums(14), moved]) == fm.load_graph(scaled_sums(14))


@pytest.mark.parametrize("version", [13, 21])
def test_distributions(version):
    def drawn(name, dtype, distribution):
        record = op(name, version=version, out=T(0, (20_000,), dtype), distribution=distribution)
        return np.array(run([record], {})["t0"])

    for distribution, law in (
        ("Default", stats.uniform()),
        ({"Uniform": [-2.0, 3.0]}, stats.uniform(-2, 5)),
        ({"Normal": [1.0, 0.5]}, stats.norm(1, 0.5)),
    ):
        assert stats.kstest(drawn("Float.Random", "F32", distribution), law.cdf).pvalue > 1e-6
    assert abs(drawn("Float.Random", "F32", {"Bernoulli": 0.3}).mean() - 0.3) < 0.02
    assert set(drawn("NumericInt.IntRandom", "I32", "Default")) == set(range(255))
    assert set(drawn("NumericInt.IntRandom", "I32", {"Uniform": [-2.5, 2.9]})) == {-2, -1, 0, 1}
    truncated = drawn("NumericInt.IntRandom", "I32", {"Normal": [0.0, 1.0]})
    assert abs((truncated == 0).mean() - math.erf(0.5**0.5)) < 0.02


def test_equal_random_records_are_independent_and_fresh_on_each_call():
    draws = [op("Float.Random", out=T(n, (64,)), distribution="Default") for n in (0, 1)]
    model = fm.compile(fm.load_graph(draws))
    results = [array.tobytes() for _ in range(2) for array in model.run({}).values()]
    assert len(set(results)) == 4


def places(data, path=()):
    yield path
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield from places(data[key], (*path, key))


STRANGE = (
    None, True, -1, 0, 1, 2, 7, 2**31, 2**63, 10**400, 0.5, math.inf, math.nan, "", "F32", b"1", [],
    [0], [1, 1], [[], {}], [2**40] * 4, {}, {"Bool": []}, {"Float": None}, {"id": 1}, {1: 2},
)  # fmt: skip
GONE = object()


def mutated(document, path, replacement):
    root = [copy.deepcopy(document)]
    holder, key = root, 0
    for step in path:
        holder, key = holder[key], step
    if replacement is not GONE:
        holder[key] = replacement
    elif path:
        del holder[key]
    return root[0]


@settings(max_examples=500)
@given(st.data())
def test_mutated_records_raise_only_our_errors(data):
    document = [data.draw(st.sampled_from([record for record, _ in RECORDS]))]
    for _ in range(data.draw(st.integers(1, 2))):
        path = data.draw(st.sampled_from(list(places(document))))
        document = mutated(document, path, data.draw(st.sampled_from([GONE, *STRANGE])))
    try:
        graph = fm.load_graph(document)
    except fm.FusionError as error:
        assert len(str(error)) < 1000
    else:
        assert graph.outputs
