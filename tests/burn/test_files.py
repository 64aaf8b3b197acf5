"""Containers, encodings, and what is said about bad files."""

import json
import math
from pathlib import Path

import msgpack
import msgpack.fallback
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from fusion_mlir.frontends import documents
from fusion_mlir.frontends.burn import load, wire
from tests.burn.records import T, ids, op, run, scaled_sums, value
from tests.effort import calls_in
from tests.ops import oracles
from tests.tiers import thorough

EXAMPLE = Path(__file__).parents[2] / "examples" / "burn"
X, OUT = T(0, (2, 3)), T(1, (2, 3))
RECORDS = scaled_sums()
GRAPH_IR = {"operations": RECORDS, "inputs": ids(0), "outputs": ids(2)}
CAPTURE = {"graph": GRAPH_IR, "values": [value(0, np.ones((2, 3), np.float32))]}
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def load_bytes(tmp_path):
    def loaded(data, **options):
        (tmp_path / "model.txt").write_bytes(data)
        return fm.load_graph(tmp_path / "model.txt", **options)

    return loaded


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_in_any_container_and_encoding(load_bytes, encoding):
    texts = [json.dumps(each, indent="\t") for each in (RECORDS, GRAPH_IR, CAPTURE)]
    for text in (*texts, LINES, f"\n{LINES}\n\n"):
        assert load_bytes(text.replace("\n", "\r\n").encode(encoding)) == fm.load_graph(RECORDS)


def test_json_lines_with_one_line(load_bytes):
    assert load_bytes(LINES.splitlines()[0].encode()) == fm.load_graph(RECORDS[:1])


def test_messagepack(load_bytes):
    stream = b"".join(map(msgpack.packb, RECORDS))
    for data in (*map(msgpack.packb, (RECORDS, GRAPH_IR, CAPTURE)), stream):
        assert load_bytes(data) == fm.load_graph(RECORDS)


@pytest.mark.parametrize("reader", [msgpack.Unpacker, msgpack.fallback.Unpacker])
def test_messagepack_values_as_a_map_with_binary_data(load_bytes, monkeypatch, reader):
    monkeypatch.setattr(msgpack, "Unpacker", reader)
    packer, data = msgpack.Packer(), {"bytes": bytes(24), "shape": [2, 3], "dtype": "F32"}
    head = packer.pack_map_header(2) + b"".join(map(packer.pack, ("graph", RECORDS, "values")))
    graph = load_bytes(head + packer.pack_map_pairs([({"value": 0}, data)]))
    assert (list(graph.inputs), list(graph.constants)) == ([], ["t0"])


def test_infinity_is_kept_by_messagepack_and_supplied_for_json():
    def fill(number):
        return [op("NumericFloat.Full", out=T(0, (1,)), value={"Float": number})]

    assert run(msgpack.packb(fill(-math.inf)), {}) == {"t0": [-math.inf]}
    assert run(json.dumps(fill(None)).encode(), {}, null_as=-math.inf) == {"t0": [-math.inf]}


def without(record, field):
    del next(iter(record.values()))["Relu"][field]
    return record


def relu(source, result):
    return op("Activation.Relu", input=source, out=result)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (op("Float.Frobnicate", input=X), r"\(Frobnicate\): unknown variant"),
        ({"Complex": {}}, "unknown variant 'Complex'"),
        (without(relu(X, T(5, (2, 3))), "input"), r"\(Relu\): the field `input` is missing"),
        (relu(X, T(5, (3, 2))), r"\(Relu\): wrong shape.*\[3, 2\].*\[2, 3\]"),
        (relu(X, T(5, (2, 3), "F64")), r"\(Relu\): wrong dtype"),
        (relu(T(0, (6,)), T(5, (6,))), r"\(Relu\): in `input`, wrong shape: t0"),
        (relu(X, OUT), r"\(Relu\): t1 is produced twice"),
        (relu(X, X), r"\(Relu\): t0 is produced here, but was read before"),
        (op("Init", out=OUT), r"\(Init\): t1 is produced twice"),
        (relu(T(4, (1,) * 33), T(5, (1,))), "rank 33 is above the limit of 32"),
        (relu(T(4, (2**40, 2**40)), T(5, (1,))), "above the limit"),
        (relu(T(4, (1,), {"QFloat": {}}), T(5, (1,))), "QFloat"),
        (op("Activation.Softmax", input=X, out=T(5, (2, 3)), axis=-1), "cannot be negative"),
        (op("Float.Matmul", lhs=X, rhs=X, out=T(5, (2, 3))), r"\(Matmul\): cannot multiply"),
        (op("Float.PowfScalar", lhs=X, rhs={"Float": None}, out=T(5, (2, 3))), "infinity.*null_as"),
        (
            op("Float.PowfScalar", version=14, lhs=X, rhs=None, out=T(5, (2, 3))),
            "infinity.*null_as",
        ),
        (op("Float.Random", out=T(5, (1,)), distribution={"Normal": [0.0]}), "not a distribution"),
        (op("Activation.Relu", [X, OUT]), "named fields"),
        (op("Custom", id="mine", inputs=[], outputs=[]), "Custom 'mine' is not supported"),
        (op("Distributed.AllReduce", tensor=X), "AllReduce is not supported"),
    ],
)
def test_a_bad_record_is_named_with_its_file_position_and_cause(load_bytes, record, cause):
    with pytest.raises(fm.FormatError, match=rf"model\.txt: operation 2\b.*{cause}"):
        load_bytes(json.dumps([*RECORDS, record]).encode())


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "no outputs"),
        ({"a": 1, "b": 2}, "not a Burn recording"),
        ({**GRAPH_IR, "outputs": ids(8)}, "t8 is in the boundary"),
        ({**GRAPH_IR, "inputs": ids(1)}, "t1 is computed here"),
        ({**CAPTURE, "values": [value(0, np.ones((2, 3)))]}, "takes 24 bytes, not 48"),
        ({**CAPTURE, "values": [value(0, np.ones(6, np.float32))]}, r"its value is float32\[6\]"),
        ({**CAPTURE, "values": CAPTURE["values"] * 2}, "two values"),
    ],
)
def test_bad_containers(document, cause):
    with pytest.raises(fm.FormatError, match=cause):
        fm.load_graph(document)


@pytest.mark.parametrize("data", [json.dumps(CAPTURE).encode(), msgpack.packb(CAPTURE)])
def test_truncated(data):
    for end in range(1, len(data), 7):
        with pytest.raises(fm.FormatError, match=r"model\.bin: .*truncated"):
            load(data[:end], path="model.bin")


def test_limits(monkeypatch, load_bytes):
    for data in (b"[" * 1_000_000, b"\x91" * 1_000_000):
        with pytest.raises(fm.FormatError, match="nested deeper than the limit"):
            load(data)
    assert documents.decode(json.dumps(['\\"' + "[" * 999]).encode(), "") == ['\\"' + "[" * 999]
    with pytest.raises(fm.FormatError, match="operations are above the limit"):
        load([None] * (wire.MAX_OPERATIONS + 1))
    monkeypatch.setattr(documents, "MAX_BYTES", 10)
    with pytest.raises(fm.FormatError, match="above the limit"):
        load_bytes(LINES.encode())


@settings(max_examples=300)
@given(
    st.sampled_from([json.dumps(CAPTURE).encode(), msgpack.packb(CAPTURE), LINES.encode("utf-16")]),
    st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 3), st.binary(max_size=3)), max_size=3),
)
def test_mutated_files_raise_only_our_errors(data, edits):
    for position, removed, inserted in edits:
        position %= len(data)
        data = data[:position] + inserted + data[position + removed :]
    try:
        graph = fm.load_graph(data)
    except fm.FusionError as error:
        assert len(str(error)) < 1000
    else:
        assert graph.outputs


@thorough
def test_loading_grows_linearly():
    def check(data, count):
        assert list(fm.load_graph(data).outputs) == [f"t{count}"]

    def chain(count):
        records = [
            op("NumericFloat.AddScalar", lhs=T(n, (2,)).consumed, rhs=n % 9, out=T(n + 1, (2,)))
            for n in range(count)
        ]
        return json.dumps(records).encode(), count

    assert calls_in(check, *chain(10_000)) < 11 * calls_in(check, *chain(1000))
    check(*chain(100_000))


@thorough
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("convnet.msgpack", {}),
        ("convnet.json", {"names": {"t0": "image"}, "shapes": {"t0": ("batch", 1, 12, 12)}}),
    ],
)
def test_the_example_runs_on_any_batch(name, options):
    graph = fm.load_graph(EXAMPLE / name, **options)
    across = np.zeros((1, 12, 12), np.float32)
    across[0, 5] = 1
    [falling] = np.load(EXAMPLE / "image.npy")
    x = images = np.stack([across, across.swapaxes(1, 2), falling, falling[:, ::-1]])
    w1, b1, w2, b2, w3, b3 = graph.constants.values()
    x = oracles.max_pool(oracles.conv(x, w1, b1, padding=1).clip(0), 2, 2, 0, 1, False)[0]
    want = oracles.softmax(oracles.conv(x, w2, b2, padding=1).clip(0).mean((2, 3)) @ w3 + b3, 1)
    [got] = fm.compile(graph).run({"image": images}).values()
    np.testing.assert_allclose(got, want, atol=1e-6)
    assert got.argmax(1).tolist() == [0, 1, 2, 3]
