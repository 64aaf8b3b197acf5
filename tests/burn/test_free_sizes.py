"""Numbers that follow from a free size: inferred from several runs, or suspected in one."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from fusion_mlir.errors import ShapeError
from tests.burn.records import T, ids, op, run, value
from tests.burn.test_variants import GONE, STRANGE, mutated, places
from tests.reference import evaluate

# Like what the crate records for the examples [2, 8], and for [2, 3] and [5, 18].
ONE = {"n": [2, 4, 6, 8, 10, 3, 22, 182, 1516]}
TWO = {"n": [2, 3, 4, 5, 6, 14, 116, 1166], "m": [5, 9, 10, 14, 18, 2, 42, 350]}


def recorded(model, free, joint=()):
    """The file that the Rust crate writes. `model` gives the operations and the values.

    The values of a size after the fifth are probes, as are the points of `joint`.
    """
    base = {name: values[0] for name, values in free.items()}
    points = [base | {name: x} for name, values in free.items() for x in values[1:5]]
    if len(free) > 1:
        points += [{name: values[n] for name, values in free.items()} for n in range(1, 5)]
    further = [*(base | {name: x} for name, values in free.items() for x in values[5:]), *joint]
    operations, values = model(**base)
    samples, probes = (
        [
            {"sizes": point, "operations": [*enumerate(found)], "values": data}
            for point in each
            for found, data in [model(**point)]
        ]
        for each in (points, further)
    )
    graph = {"operations": operations, "inputs": ids(0), "outputs": ids(9)}
    names = [[{"value": 0}, "x"], [{"value": 9}, "y"]]
    runs = {"sizes": base, "samples": samples, "probes": probes}
    return {"graph": graph, "values": values, "names": names, **runs}


def scaling(formula):
    def model(**sizes):
        x = T(0, tuple(sizes.values()))
        scalar = {"Float": float(formula(**sizes))}
        scaled = op("NumericFloat.MulScalar", lhs=x, rhs=scalar, out=T(9, x.shape))
        return [op("Init", out=x), scaled], []

    return model


def slicing(end):
    def model(n):
        ranges = [{"start": 0, "end": end(n), "step": 1}]
        sliced = op("BaseFloat.Slice", tensor=T(0, (n,)), ranges=ranges, out=T(9, (end(n),)))
        return [op("Init", out=T(0, (n,))), sliced], []

    return model


@pytest.mark.parametrize("rounded", [float, np.float32])
@pytest.mark.parametrize(
    ("free", "formula"),
    [
        (ONE, lambda n: n),
        (ONE, lambda n: 3 * n * n - 1),
        (ONE, lambda n: -0.1 / n),
        (ONE, lambda n: math.pi / (n - 1)),
        (ONE, lambda n: n / (n - 1)),
        (ONE, lambda n: 1 - 1 / n),
        (ONE, lambda n: n**-0.5),
        (ONE, lambda n: (2 * n + 1) ** 0.5),
        (ONE, lambda n: math.log(n)),
        (ONE, lambda n: min(n, 6)),
        (ONE, lambda n: max(n - 5, 0)),
        (ONE, lambda n: 3 * n // 2),
        ({"n": [32, 64, 96, 128, 160, 33, 159, 2, 1024]}, lambda n: -n % 4),
        (ONE, lambda n: 0.3 * n + 0.7),
        (ONE, lambda n: math.nan),
        (TWO, lambda n, m: n + 2 * m),
        (TWO, lambda n, m: 3 * n * (m - 1)),
        (TWO, lambda n, m: n * (m // 2)),
        (TWO, lambda n, m: 1 / (n * m - 1)),
        (TWO, lambda n, m: m / n),
        (TWO, lambda n, m: 1 / math.sqrt(n + m)),
    ],
)
def test_a_scalar_is_inferred(free, formula, rounded):
    document = recorded(scaling(lambda **sizes: rounded(formula(**sizes))), free)
    for shape in ((3, 2), (1001, 37)):
        shape = shape[: len(free)]
        found = run(document, {"x": np.ones(shape)})["y"]
        np.testing.assert_allclose(found, np.full(shape, formula(*shape)), rtol=1e-6)


@pytest.mark.parametrize(
    ("free", "formula"),
    [
        (ONE, lambda n: 2 ** min(n, 99)),
        (ONE, lambda n: min(n, 9) + n % 3),
        (ONE, lambda n: math.sin(n)),
        ({"n": [2, 3, 4, 5]}, lambda n: n.bit_length()),
        ({"n": [4, 8, 9, 13, 17]}, lambda n: math.isqrt(n)),
        ({"n": [2, 4, 6, 8]}, lambda n: min(n, 6)),
        ({"n": [1000, 1001, 1002, 1003]}, lambda n: np.float32(n**0.3)),
        (TWO, lambda n, m: n * m + n + 3 * m * m),
    ],
)
def test_a_further_size_refutes_a_wrong_formula(free, formula):
    with pytest.raises(fm.FormatError, match=r"operation 1 \(MulScalar\): found no formula.* n = "):
        fm.load_graph(recorded(scaling(formula), free))


@pytest.mark.parametrize("end", [lambda n: n - 1, lambda n: n // 2, lambda n: -(-n // 3)])
def test_a_bound_is_inferred(end):
    document = recorded(slicing(end), {"n": [4, 8, 9, 13, 17, 3, 39]})
    for n in (3, 30, 31):
        assert run(document, {"x": np.arange(n)})["y"] == list(range(end(n)))


def test_sizes_at_which_rival_formulas_differ_are_refused():
    """Without a multiple of 3, rounding down cannot be told from rounding up, less 1."""
    document = recorded(slicing(lambda n: n // 3), {"n": [4, 8, 10, 14, 17, 40]})
    assert run(document, {"x": np.arange(20)})["y"] == list(range(6))
    with pytest.raises(ShapeError):
        run(document, {"x": np.arange(21)})


@pytest.mark.parametrize("values", [[2, 4, 6, 8, 10], [3, 5, 7, 9, 11]])
def test_sizes_between_evenly_spaced_samples_are_refused(values):
    document = recorded(scaling(lambda n: 1 + n % 2), {"n": [*values, values[0] + 40]})
    n = values[0] + 20
    assert run(document, {"x": np.ones(n)})["y"] == [1 + n % 2] * n
    with pytest.raises(ShapeError):
        run(document, {"x": np.ones(n + 1)})


def test_probes_without_a_formula_cost_only_their_own_size():
    free = {"n": [2, 4, 6, 8, 10, 3], "m": [4, 8, 12, 16, 20, 5, 19, 44]}
    document = recorded(scaling(lambda n, m: n * math.exp(m % 4)), free)
    assert run(document, {"x": np.ones((5, 24))})["y"] == [[5] * 24] * 5
    with pytest.raises(ShapeError):
        run(document, {"x": np.ones((5, 25))})


FAR = [2, 4, 6, 8, 10, 3, 22, 182, 256, 257, 1516, 12632]


def assert_confirmed(document, formula, taken, refused):
    graph = fm.load_graph(document)
    for shape in taken:
        found = evaluate(graph, {"x": np.ones(shape)})["y"]
        np.testing.assert_allclose(found, np.full(shape, formula(*shape)), rtol=1e-6)
    for shape in refused:
        with pytest.raises(ShapeError):
            evaluate(graph, {"x": np.ones(shape)})


@pytest.mark.parametrize(
    ("formula", "taken", "refused"),
    [
        (lambda n: n, [0, 1, 12632], [12633]),
        (lambda n: min(n, 512), [511, 513, 9000], []),
        (lambda n: max(n - 512, 0), [511, 513, 9000], []),
        (lambda n: 2 if n > 512 else 3, [0, 257], [258, 600]),
        (lambda n: 256 if n > 512 else n, [257], [300, 600]),
        (lambda n: n if n < 2000 else 600, [1516], [3000]),
        (lambda n: 7 if n == 1 else 3, [2, 9000], [0, 1]),
        (lambda n: 1 / n if n else 0, [1, 9000], [0]),
    ],
)
def test_only_sizes_that_probes_confirm_are_taken(formula, taken, refused):
    document = recorded(scaling(formula), {"n": [*FAR, 1, 0]})
    assert_confirmed(document, formula, [(n,) for n in taken], [(n,) for n in refused])


@pytest.mark.parametrize(
    ("formula", "taken", "refused"),
    [
        (lambda n, m: 2 if m > 100 else 3, [(1000, 42)], [(2, 101)]),
        (lambda n, m: 2 if n * m > 600 else 3, [(14, 18)], [(100, 40)]),
        (lambda n, m: 2 if min(n, m) > 50 else 3, [(14, 18)], [(100, 100)]),
    ],
)
def test_a_bound_on_several_sizes_limits_them_together(formula, taken, refused):
    joint = [{"n": 14, "m": 18}, {"n": 116, "m": 116}, {"n": 1166, "m": 350}]
    assert_confirmed(recorded(scaling(formula), TWO, joint), formula, taken, refused)


def test_a_size_that_float32_rounds_keeps_its_formula():
    document = recorded(scaling(lambda n: np.float32(3 * n // 2)), {"n": [*FAR, 2**27 + 3]})
    assert_confirmed(document, lambda n: 3 * n // 2, [(20_001,)], [])


def test_a_refusal_says_why_and_what_to_do():
    failure = {"sizes": {"n": 23}, "cause": "the model panicked: too long"}
    graph = fm.load_graph(recorded(scaling(lambda n: n), ONE) | {"failures": [failure]})
    [origin] = (guard.origin for guard in graph.guards if not guard.holds({"n": 23}))
    assert "up to n = 22 (the model panicked: too long); record it with these sizes" in origin


@pytest.mark.parametrize("rounded", [float, np.float32])
def test_a_scalar_keeps_the_precision_that_it_was_computed_in(rounded):
    def model(n):
        x, scalar = T(0, (n,), "F64"), {"Float": float(rounded(0.1) / rounded(n))}
        scaled = op("NumericFloat.MulScalar", lhs=x, rhs=scalar, out=T(9, (n,), "F64"))
        return [op("Init", out=x), scaled], []

    found = run(recorded(model, ONE), {"x": np.ones(7)})["y"]
    assert found == [float(rounded(0.1) / rounded(7))] * 7


def same_padded(side, stride):
    """A convolution that sums its windows."""

    def model(n):
        count = -(-n // stride)
        total = max((count - 1) * stride + side - n, 0)
        options = {"stride": [stride], "padding": [[total // 2, total - total // 2]]}
        options |= {"dilation": [1], "groups": 1}
        x, ones, out = T(0, (1, 1, n)), T(1, (1, 1, side)), T(9, (1, 1, count))
        conv = op("Module.Conv1d", x=x, weight=ones, bias=None, options=options, out=out)
        return [op("Init", out=x), op("Init", out=ones), conv], [value(1, np.ones(ones.shape, "f"))]

    return model


@pytest.mark.parametrize(
    ("side", "stride", "expected"),
    [
        (3, 2, {5: [3, 9, 9], 6: [6, 12, 11]}),
        (4, 3, {4: [6, 7], 5: [6, 12], 6: [10, 15]}),
        (1, 3, {5: [1, 4]}),
    ],
)
def test_same_padding_follows_the_size(side, stride, expected):
    document = recorded(same_padded(side, stride), {"n": [12, 24, 36, 48, 60, 13, 59, 6, 5, 4]})
    for n, sums in expected.items():
        assert run(document, {"x": [[np.arange(n) + 1]]})["y"] == [[sums]]


def test_padding_that_may_be_same_is_not_taken_for_a_constant():
    document = recorded(same_padded(2, 4), {"n": [4, 7, 8, 10, 14]})
    assert run(document, {"x": np.ones((1, 1, 6))})["y"] == [[[2, 2]]]
    with pytest.raises(ShapeError):
        run(document, {"x": np.ones((1, 1, 9))})


def pooling(count):
    """With `ceil_mode`, windows of 2 start at -1, 1, 3 and so on."""

    def model(n):
        fields = {"kernel_size": 2, "stride": 2, "padding": 1, "dilation": 1, "ceil_mode": True}
        x, out = T(0, (1, 1, n)), T(9, (1, 1, count(n)))
        return [op("Init", out=x), op("Module.MaxPool1d", x=x, **fields, out=out)], []

    return model


def test_a_last_window_without_data_follows_the_version():
    old, new = pooling(lambda n: (n + 1) // 2 + 1), pooling(lambda n: n // 2 + 1)
    row, freed = [[[1, 2, 3, 4, 5]]], {"shapes": {"t0": (1, 1, "n")}}
    assert run(recorded(new, ONE), {"x": row}) == {"y": [[[1, 3, 5]]]}
    for model, expected in ((old, [1, 3, 5, -math.inf]), (new, [1, 3, 5])):
        assert run(model(5)[0], {"t0": row}) == {"t9": [[expected]]}
        found = run(model(7)[0], {"t0": row}, **freed, scalars={"all": "fixed"})
        assert found == {"t9": [[expected]]}
    with pytest.raises(ShapeError):
        run(new(6)[0], {"t0": row}, **freed)


def test_a_dropped_window_has_no_gradient():
    fields = {"kernel_size": 2, "stride": 2, "padding": 1, "count_include_pad": False}
    tensors = {"x": T(0, (1, 1, 5)), "grad": T(1, (1, 1, 3)), "out": T(2, (1, 1, 5))}
    records = [op("Module.AvgPool1dBackward", **tensors, **fields, ceil_mode=True)]
    found = run(records, {"t0": np.ones((1, 1, 5)), "t1": [[[1, 4, 6]]]})
    assert found == {"t2": [[[1, 2, 2, 3, 3]]]}


def adding(data):
    def model(n):
        x, table = T(0, (n,)), T(1, (n,))
        records = [op("Init", out=x), op("Init", out=table)]
        records.append(op("NumericFloat.Add", lhs=x, rhs=table, out=T(9, (n,))))
        kept = np.arange(8) * (n - 1) // 7 if n > 10 else slice(None)  # A probe has an excerpt.
        return records, [value(1, np.float32(data(n))[kept])]

    return model


@pytest.mark.parametrize(
    "data",
    [
        np.arange,
        lambda n: np.arange(n)[::-1],
        lambda n: np.arange(n) / n,
        lambda n: [1 / n] * n,
        lambda n: np.arange(n) / 10,
    ],
)
def test_a_progression_is_inferred(data):
    found = run(recorded(adding(data), ONE), {"x": np.zeros(13)})["y"]
    np.testing.assert_allclose(found, data(13), rtol=1e-6)


def test_data_that_stops_rising_limits_the_size():
    document = recorded(adding(lambda n: np.arange(n).clip(0, 100)), ONE)
    assert run(document, {"x": np.zeros(20)})["y"] == list(range(20))
    with pytest.raises(ShapeError):
        run(document, {"x": np.zeros(102)})


def test_other_data_that_changes_is_refused():
    with pytest.raises(fm.FormatError, match=r"operation 1 \(Init\).*make it an input"):
        fm.load_graph(recorded(adding(lambda n: np.arange(n) ** 2), ONE))


def test_options_take_the_recorded_names():
    document = recorded(scaling(lambda n: n), ONE)
    options = {"names": {"y": "z"}, "shapes": {"x": (3,)}}
    assert run(document, {"x": np.ones(3)}, **options) == {"z": [3, 3, 3]}
    assert fm.load_graph(document, **options).inputs["x"].shape == (3,)
    for options, cause in [
        ({"outputs": ["w"]}, "there are x, y"),
        ({"names": {"y": "x"}}, "are both x"),
        ({"constants": {"x": [1, 2]}}, "x has a free size"),
        ({"scalars": {1: "n"}}, "no size is freed"),
    ]:
        with pytest.raises(fm.FusionError, match=cause):
            fm.load_graph(document, **options)


def test_a_recorded_name_may_be_the_default_name_of_a_weight():
    document = recorded(same_padded(3, 1), ONE) | {"names": [[{"value": 9}, "t1"]]}
    assert run(document, {"t0": np.ones((1, 1, 3))}) == {"t1": [[[2, 3, 2]]]}


def test_files_that_cannot_be_trusted():
    document = recorded(scaling(lambda n: n), ONE)
    with pytest.raises(fm.FormatError, match="three values"):
        fm.load_graph(document | {"samples": document["samples"][:1], "probes": []})
    with pytest.raises(fm.FormatError, match="newer fusion-mlir"):
        fm.load_graph(document | {"version": 2})


DOCUMENTS = [
    json.loads(json.dumps(recorded(model, {"n": [2, 4, 6, 8, 10, 3, 22, 1]})))
    for model in (
        scaling(lambda n: 1 / n),
        slicing(lambda n: n // 2),
        adding(np.arange),
        same_padded(3, 2),
    )
]


@settings(max_examples=200)
@given(st.data())
def test_mutated_samples_raise_only_our_errors(data):
    document = data.draw(st.sampled_from(DOCUMENTS))
    path = data.draw(st.sampled_from(list(places(document))))
    try:
        graph = fm.load_graph(mutated(document, path, data.draw(st.sampled_from([GONE, *STRANGE]))))
    except fm.FusionError as error:
        assert len(str(error)) < 1000
    else:
        assert graph.outputs


FREED = {"shapes": {"t0": ("batch", 3)}}
X, SUMS = T(0, (7, 3)), T(1, (1, 3))


def on_sums(variant, number):
    return [
        op("NumericFloat.SumDim", input=X, axis=0, out=SUMS),
        op(f"NumericFloat.{variant}", lhs=SUMS.consumed, rhs={"Float": number}, out=T(2, (1, 3))),
    ]


@pytest.mark.parametrize(
    ("variant", "number", "formula", "expected"),
    [
        ("DivScalar", 7.0, "batch", 1),
        ("DivScalar", 21.0, "3*batch", 1 / 3),
        ("DivScalar", 6.0, "batch-1", 5 / 4),
        ("MulScalar", -1 / 7, "-(1/batch)", -1),
        ("MulScalar", float(np.float32(7**-0.5)), "1/sqrt(batch)", 5**0.5),
        ("MulScalar", 0.1 / 7, "0.1/batch", 0.1),
        ("SubScalar", 7.0, "batch", 0),
    ],
)
def test_a_suspect_scalar_must_be_settled(variant, number, formula, expected):
    records, inputs = on_sums(variant, number), {"t0": np.ones((5, 3))}
    with pytest.raises(fm.FormatError, match=rf"operation 1 \({variant}\)") as caught:
        fm.load_graph(records, **FREED)
    assert f"--scalar 1='{formula}', or --scalar 1=fixed" in str(caught.value)
    found = run(records, inputs, **FREED, scalars={1: formula})["t2"]
    np.testing.assert_allclose(found, [[expected] * 3], rtol=1e-6)
    as_recorded = run(records, {"t0": np.eye(7, 1) * [5, 5, 5]})
    for key in (1, "all"):
        assert run(records, inputs, **FREED, scalars={key: "fixed"}) == as_recorded


def times(number):
    return [op("NumericFloat.MulScalar", lhs=X, rhs={"Float": float(number)}, out=T(1, (7, 3)))]


@pytest.mark.parametrize("rounded", [float, np.float32])
@pytest.mark.parametrize(
    "number",
    [
        0.25, 1e-5, 0.044715, 2**0.5, 3**-0.5, (2 / math.pi) ** 0.5, 1 / 255, 0.1 / 3, 0.123,
        -1e4, 2**-23, -3.4028234663852886e38, 1_000_003,
    ],
)  # fmt: skip
def test_ordinary_constants_need_no_settling(number, rounded):
    found = run(times(rounded(number)), {"t0": [[1, 0, 0]]}, **FREED)
    assert found == {"t1": [[np.float32(number), 0, 0]]}


@pytest.mark.parametrize("rounded", [float, np.float32])
@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ("0.37*batch", "0.37*batch"),
        ("0.1/batch", "0.1/batch"),
        ("1 - 0.1 + 0.1/batch", "6.4/batch"),
        ("log(batch)", "FORMULA"),
    ],
)
def test_an_unusual_scalar_must_be_settled(text, guess, rounded):
    at_7, at_2 = (eval(text, {"batch": n, "log": math.log}) for n in (7, 2))
    with pytest.raises(fm.FormatError, match=r"operation 0 \(MulScalar\)") as caught:
        fm.load_graph(times(rounded(at_7)), **FREED)
    assert f"--scalar 0='{guess}'" in str(caught.value)
    found = run(times(rounded(at_7)), {"t0": np.ones((2, 3))}, **FREED, scalars={0: text})
    np.testing.assert_allclose(found["t1"], np.full((2, 3), at_2), rtol=1e-6)


def test_a_trained_weight_of_one_element_is_no_suspect():
    added = op("NumericFloat.Add", lhs=X, rhs=T(5, (1, 1)), out=T(2, (7, 3)))
    document = {"graph": [added], "values": [value(5, np.float32([[0.11298725]]))]}
    assert run(document, {"t0": [[0, 0, 0]]}, **FREED) == {"t2": [[np.float32(0.11298725)] * 3]}


def padded(*padding):
    shape = tuple(size + sum(pair) for size, pair in zip(X.shape, padding, strict=True))
    mode = {"Constant": {"Float": 0.0}}
    return op("NumericFloat.Pad", input=X, padding=list(padding), mode=mode, out=T(1, shape))


def largest(k, axis):
    out = T(1, (k, 3) if axis == 0 else (7, k))
    return op("NumericFloat.TopK", input=X, axis=axis, accumulator_len=k, out=out)


@pytest.mark.parametrize(
    ("record", "formula", "settled", "fixed"),
    [
        (padded([0, 1], [0, 0]), "0,-batch%4,0,0", (12, 3), (11, 3)),
        (padded([0, 0], [0, 0]), "0,-batch%7,0,0", (14, 3), (10, 3)),
        (padded([0, 0], [7, 0]), "0,0,batch,0", (10, 13), (10, 10)),
        (largest(3, 0), "batch//2", (5, 3), (3, 3)),
    ],
)
def test_a_suspect_count_must_be_settled(record, formula, settled, fixed):
    with pytest.raises(fm.FormatError, match=r"operation 0 \((Pad|TopK)\).*--scalar 0=fixed"):
        fm.load_graph([record], **FREED)
    for text, shape in ((formula, settled), ("fixed", fixed)):
        found = run([record], {"t0": np.ones((10, 3))}, **FREED, scalars={0: text})
        assert np.shape(found["t1"]) == shape


def test_counts_on_fixed_axes_need_no_settling():
    for record, shape in ((padded([0, 0], [1, 2]), (2, 6)), (largest(2, 1), (2, 2))):
        assert np.shape(run([record], {"t0": np.ones((2, 3))}, **FREED)["t1"]) == shape


MADE = T(5, (7,))


@pytest.mark.parametrize(
    ("record", "data"),
    [
        (op("Init", out=MADE), np.arange(7)),
        (op("Init", out=MADE), np.full(7, 0.3)),
        (op("Init", out=MADE), [0, 0, 0, -np.inf, -np.inf, 0, 0]),
        (op("BaseFloat.Ones", out=MADE), None),
        (op("BaseFloat.Expand", input=T(4, (1,)), out=MADE), None),
        (op("BaseFloat.Slice", tensor=T(4, (9,)), ranges=[[0, 7]], out=MADE), None),
    ],
)
def test_a_tensor_made_from_a_size_is_a_suspect(record, data):
    total = op("NumericFloat.Sum", input=MADE, out=T(6, (1,)))
    values = [] if data is None else [value(5, np.float32(data))]
    document = {"graph": [record, total, *times(2)], "values": values}
    with pytest.raises(fm.FormatError, match=r"operation 0 .*may be batch.*--scalar 0=fixed"):
        fm.load_graph(document, **FREED)
    assert fm.load_graph(document, **FREED, scalars={0: "fixed"}).outputs["t6"].shape == (1,)


def test_padding_that_may_be_same_is_refused_where_it_matters():
    records, values = same_padded(3, 2)(7)
    document, freed = {"graph": records, "values": values}, {"shapes": {"t0": (1, 1, "n")}}
    assert run(document, {"t0": [[[1, 2, 3, 4, 5]]]}, **freed) == {"t9": [[[3, 9, 9]]]}
    inputs = {"t0": [[[1, 2, 3, 4, 5, 6]]]}
    with pytest.raises(ShapeError):
        run(document, inputs, **freed)
    for text, sums in (("same", [6, 12, 11]), ("fixed", [3, 9, 15])):
        assert run(document, inputs, **freed, scalars={2: text}) == {"t9": [[sums]]}


def test_a_pool_over_a_whole_freed_axis_is_a_suspect():
    fields = {"kernel_size": 7, "stride": 1, "padding": 0, "count_include_pad": True}
    records = [op("Module.AvgPool1d", x=T(0, (1, 1, 7)), **fields, out=T(1, (1, 1, 1)))]
    with pytest.raises(fm.FormatError, match="its size 7 may be n"):
        fm.load_graph(records, shapes={"t0": (1, 1, "n")})


def test_a_suspect_may_precede_the_input_or_be_a_weight():
    early = op("NumericFloat.Full", value={"Float": 7.0}, out=T(5, (1, 1)))
    divided = op("NumericFloat.Div", lhs=X, rhs=T(5, (1, 1)).consumed, out=T(2, (7, 3)))
    with_weight = {"graph": [divided], "values": [value(5, np.float32([[7]]))]}
    for document in ([early, divided], with_weight):
        with pytest.raises(fm.FormatError, match=r"operation 0 .* may be batch"):
            fm.load_graph(document, **FREED)
        found = run(document, {"t0": np.ones((2, 3))}, **FREED, scalars={0: "batch"})
        assert found == {"t2": [[0.5] * 3] * 2}


@pytest.mark.parametrize(
    ("scalars", "cause"),
    [
        ({1: "batch + 1"}, "gives 8 as recorded, not 7.0"),
        ({1: "rows"}, "no formula of numbers, batch"),
        ({1: "batch / 0"}, "no formula"),
        ({0: "fixed", 1: "fixed"}, "operation 0 has no scalar"),
        ({"all": "batch"}, "can only be"),
        (["fixed"], "must look like"),
    ],
)
def test_bad_settlements(scalars, cause):
    with pytest.raises(fm.FusionError, match=cause):
        fm.load_graph(on_sums("DivScalar", 7.0), **FREED, scalars=scalars)


def test_a_count_of_repeats_is_a_suspect():
    records = [op("BaseFloat.RepeatDim", tensor=X, dim=1, times=7, out=T(1, (7, 21)))]
    with pytest.raises(fm.FormatError, match="--scalar 0='batch'"):
        fm.load_graph(records, **FREED)
    found = run(records, {"t0": np.ones((2, 3))}, **FREED, scalars={0: "batch"})
    assert found == {"t1": [[1] * 6] * 2}


def test_the_size_of_a_resized_image_is_a_suspect():
    fields = {"x": T(0, (1, 1, 4, 4)), "output_size": [8, 2], "options": {"mode": "Nearest"}}
    records = [op("Module.Interpolate", **fields, out=T(1, (1, 1, 8, 2)))]
    freed, inputs = {"shapes": {"t0": (1, 1, "h", "w")}}, {"t0": np.ones((1, 1, 3, 7))}
    with pytest.raises(fm.FormatError, match=r"--scalar 0='2\*h,floordiv\(w, 2\)'"):
        fm.load_graph(records, **freed)
    for scalars, shape in [
        ({0: "2*h,floordiv(w, 2)"}, (6, 3)),
        ({0: "fixed"}, (8, 2)),
        ({"all": "fixed"}, (8, 2)),
    ]:
        assert np.shape(run(records, inputs, **freed, scalars=scalars)["t1"])[2:] == shape
    with pytest.raises(fm.FusionError, match=r"gives 8 as recorded, not \[8, 2\]"):
        fm.load_graph(records, **freed, scalars={0: "2*h"})
    assert fm.load_graph(records, shapes={"t0": ("batch", 1, 4, 4)}).outputs["t1"].shape[2] == 8


def test_settling_on_the_command_line(tmp_path, capsys):
    (path := tmp_path / "mean.json").write_text(json.dumps(on_sums("DivScalar", 7.0)))
    command = ["dump", str(path), "--shape", "t0=batch,3"]
    assert main(command) == 1
    assert "--scalar 1='batch'" in capsys.readouterr().err
    assert main([*command, "--scalar", "1=batch"]) == 0
    assert "fusion.size" in capsys.readouterr().out
