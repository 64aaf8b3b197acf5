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

# What the crate records for the examples [2, 8], and for [2, 3] and [5, 18].
ONE = {"n": [2, 4, 6, 8, 10, 3]}
TWO = {"n": [2, 3, 4, 5, 6], "m": [5, 9, 10, 14, 18]}


def recorded(model, free):
    """The file that the Rust crate writes. `model` gives the operations and the values.

    The values of a size after the fifth are probes.
    """
    base = {name: values[0] for name, values in free.items()}
    points = [(base | {name: x}, None) for name, values in free.items() for x in values[1:5]]
    if len(free) > 1:
        points += [({name: values[n] for name, values in free.items()}, None) for n in range(1, 5)]
    points += [(base | {name: x}, name) for name, values in free.items() for x in values[5:]]
    operations, values = model(**base)
    samples = [
        {"sizes": point, "operations": [*enumerate(found)], "values": data, "probed": probed}
        for point, probed in points
        for found, data in [model(**point)]
    ]
    graph = {"operations": operations, "inputs": ids(0), "outputs": ids(9)}
    names = [[{"value": 0}, "x"], [{"value": 9}, "y"]]
    return {"graph": graph, "values": values, "names": names, "sizes": base, "samples": samples}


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
        ({"n": [32, 64, 96, 128, 160, 33, 159]}, lambda n: -n % 4),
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
        (ONE, lambda n: 2**n),
        (ONE, lambda n: min(n, 9)),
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
    document = recorded(slicing(end), {"n": [4, 8, 9, 13, 17]})
    for n in (3, 30, 31):
        assert run(document, {"x": np.arange(n)})["y"] == list(range(end(n)))


def test_sizes_at_which_rival_formulas_differ_are_refused():
    """Without a multiple of 3, rounding down cannot be told from rounding up, less 1."""
    document = recorded(slicing(lambda n: n // 3), {"n": [4, 8, 10, 14, 17]})
    assert run(document, {"x": np.arange(20)})["y"] == list(range(6))
    with pytest.raises(ShapeError):
        run(document, {"x": np.arange(21)})


@pytest.mark.parametrize("values", [[2, 4, 6, 8, 10], [3, 5, 7, 9, 11]])
def test_sizes_between_evenly_spaced_samples_are_refused(values):
    document = recorded(scaling(lambda n: 1 + n % 2), {"n": values})
    n = values[0] + 20
    assert run(document, {"x": np.ones(n)})["y"] == [1 + n % 2] * n
    with pytest.raises(ShapeError):
        run(document, {"x": np.ones(n + 1)})


def test_probes_without_a_formula_cost_only_their_own_size():
    free = {"n": [2, 4, 6, 8, 10, 3], "m": [4, 8, 12, 16, 20, 5, 19]}
    document = recorded(scaling(lambda n, m: n * math.exp(m % 4)), free)
    assert run(document, {"x": np.ones((5, 24))})["y"] == [[5] * 24] * 5
    with pytest.raises(ShapeError):
        run(document, {"x": np.ones((5, 25))})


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
    document = recorded(same_padded(side, stride), {"n": [12, 24, 36, 48, 60, 13, 59]})
    for n, sums in expected.items():
        assert run(document, {"x": [[np.arange(n) + 1]]})["y"] == [[sums]]


def test_padding_that_may_be_same_is_not_taken_for_a_constant():
    document = recorded(same_padded(2, 4), {"n": [4, 7, 8, 10, 14]})
    assert run(document, {"x": np.ones((1, 1, 6))})["y"] == [[[2, 2]]]
    with pytest.raises(ShapeError):
        run(document, {"x": np.ones((1, 1, 9))})


def adding(data):
    def model(n):
        x, table = T(0, (n,)), T(1, (n,))
        records = [op("Init", out=x), op("Init", out=table)]
        records.append(op("NumericFloat.Add", lhs=x, rhs=table, out=T(9, (n,))))
        return records, [value(1, np.float32(data(n)))]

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
        fm.load_graph(document | {"samples": document["samples"][:1]})
    with pytest.raises(fm.FormatError, match="newer fusion-mlir"):
        fm.load_graph(document | {"version": 2})


DOCUMENTS = [
    json.loads(json.dumps(recorded(model, ONE)))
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


def test_other_scalars_need_no_settling():
    records = [op("NumericFloat.MulScalar", lhs=X, rhs={"Float": 0.25}, out=T(1, (7, 3)))]
    assert run(records, {"t0": [[4, 8, 0]]}, **FREED) == {"t1": [[1, 2, 0]]}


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
