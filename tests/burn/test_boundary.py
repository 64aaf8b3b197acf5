"""Which tensors are inputs, weights and outputs, and the options that change that."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import save_file

import fusion_mlir as fm
from tests.burn.records import T, ids, op, run, scaled_sums, value

A, B, SUM, PRODUCT = (T(number, (2,)) for number in (7, 3, 5, 4))
RECORDS = [
    op("NumericFloat.Add", lhs=A, rhs=B, out=SUM),
    op("NumericFloat.Mul", lhs=SUM, rhs=B, out=PRODUCT),
]
PAIR = np.array([2, 3], np.float32)


def boundary(source, **options):
    graph = fm.load_graph(source, **options)
    return list(graph.inputs), list(graph.outputs)


def test_burns_rule():
    assert boundary(RECORDS) == (["t7", "t3"], ["t5", "t4"])
    assert boundary([op("Init", out=B), *RECORDS]) == (["t3", "t7"], ["t5", "t4"])
    assert boundary([*RECORDS, op("Drop", SUM.consumed)]) == (["t7", "t3"], ["t4"])
    assert boundary(scaled_sums()) == (["t0"], ["t2"])


def test_a_declared_boundary_keeps_its_order():
    graph = {"operations": RECORDS, "inputs": ids(3, 7), "outputs": ids(4, 5, 7)}
    assert boundary(graph) == (["t3", "t7"], ["t4", "t5", "t7"])


def test_declared_inputs_stay_inputs_and_other_values_are_weights():
    graph = {"operations": RECORDS, "inputs": ids(7), "outputs": ids(4)}
    capture = {"graph": graph, "values": [value(7, PAIR * 0), value(3, PAIR)]}
    assert run(capture, {"t7": [1, 1]}) == {"t4": [6, 12]}
    assert run(capture, {"t7": [1, 1]}, constants={"t3": -PAIR}) == {"t4": [2, 6]}


@pytest.mark.parametrize(("store", "dtype"), [("Native", "u1"), ("U8", "u1"), ("U32", "<u4")])
def test_stored_bools(store, dtype):
    mask = T(0, (2,), {"Bool": store})
    graph = [op("Bool.Not", input=mask, out=mask._replace(id=1))]
    values = [value(0, np.array([0, 1], dtype), {"Bool": store})]
    assert run({"graph": graph, "values": values}, {}) == {"t1": [True, False]}


def test_options_take_old_and_new_names(tmp_path):
    save_file({"gain": PAIR}, tmp_path / "weights")
    names = {"t7": "x", "t3": "gain", "t5": "y"}
    for constants in ({"t3": PAIR}, {"gain": [2, 3]}, tmp_path / "weights"):
        results = run(RECORDS, {"x": [1, 1]}, names=names, outputs=["t4", "y"], constants=constants)
        assert list(results.items()) == [("t4", [6, 12]), ("y", [3, 4])]


def test_constants_are_copied():
    given = PAIR.copy()
    graph = fm.load_graph(RECORDS, constants={"t3": given})
    given[:] = 0
    assert graph.constants["t3"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": {"t9": "x"}}, "t9 is not a tensor"),
        ({"names": {"t7": "t3"}}, "both t3"),
        ({"outputs": ["y"]}, "no tensor is named 'y'"),
        ({"constants": {"t5": PAIR}}, "t5 is not an input"),
        ({"constants": {"t3": PAIR[:1]}}, "has shape"),
        ({"constants": {"t3": PAIR.astype(float)}}, "float64"),
        ({"shapes": {"t5": ("n",)}}, "t5 is not an input"),
        ({"shapes": {"t7": ("n", 1)}}, "another rank"),
        ({"shapes": {"t7": ("n",)}}, r"operation 0 \(Add\): this operation ties n to 2"),
        ({"float_dtype": "int8"}, "float_dtype must be"),
        ({"null_as": "inf"}, "null_as must be"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(fm.FusionError, match=cause):
        fm.load_graph(RECORDS, **options)


def reshapes(*shapes):
    tensors = [T(number, shape, status="ReadWrite") for number, shape in enumerate(shapes)]
    return [op("BaseFloat.Reshape", input=a, out=b) for a, b in itertools.pairwise(tensors)]


@pytest.mark.parametrize(
    ("recorded", "freed", "result"),
    [
        ([(4, 2, 2), (4, 4)], ("b", 2, 2), "b, 4"),
        ([(1, 784), (1, 1, 28, 28)], ("b", 784), "b, 1, 28, 28"),
        ([(4, 6), (12, 2)], ("b", 6), "3*b, 2"),
        ([(4, 6), (1, 4, 6)], ("b", 6), "1, b, 6"),
        ([(1, 5, 8), (5, 8)], ("b", 5, 8), "5*b, 8"),
        ([(1, 5, 8), (5, 8), (1, 5, 2, 4)], ("b", 5, 8), "b, 5, 2, 4"),
        ([(3, 5, 8), (15, 8), (3, 5, 8)], ("b", "t", 8), "b, t, 8"),
        ([(4, 4, 8), (16, 8), (4, 4, 8)], ("b", 4, 8), "b, 4, 8"),
        ([(4, 2, 3), (4, 6)], (9, 2, 3), "9, 6"),
    ],
)
def test_freed_sizes_pass_through_reshapes(recorded, freed, result):
    [spec] = fm.load_graph(reshapes(*recorded), shapes={"t0": freed}).outputs.values()
    assert str(spec) == f"float32[{result}]"


def test_freed_sizes_pass_through_slices_expansion_and_means():
    whole, column = {"start": 0, "end": 2, "step": 1}, {"start": 1, "end": 2, "step": 1}
    records = [
        op("BaseFloat.Slice", tensor=T(0, (2, 3)), ranges=[whole, column], out=T(1, (2, 1))),
        op("BaseFloat.Expand", input=T(1, (2, 1)).consumed, out=T(2, (2, 4))),
        op("NumericFloat.MeanDim", input=T(2, (2, 4)).consumed, out=T(3, (1, 4)), axis=0),
    ]
    x = np.arange(15).reshape(5, 3)
    for shape in (("batch", 3), (5, 3)):
        assert run(records, {"t0": x}, shapes={"t0": shape}) == {"t3": [[7] * 4]}


@pytest.mark.parametrize(
    "record",
    [
        *reshapes((4, 3), (2, 6)),
        op(
            "BaseFloat.Slice",
            tensor=T(0, (4, 3)),
            ranges=[{"start": 3, "end": 4}],
            out=T(1, (1, 3)),
        ),
        op("Float.Matmul", lhs=T(1, (1, 4)), rhs=T(0, (4, 3)), out=T(2, (1, 3))),
    ],
)
def test_the_operation_that_ties_a_size_is_named(record):
    with pytest.raises(
        fm.FormatError, match=r"operation 0 \(\w+\): this operation ties batch to 4"
    ):
        fm.load_graph([record], shapes={"t0": ("batch", 3)})
