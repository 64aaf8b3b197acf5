"""The graph file, and `load_graph` on our own formats."""

import copy
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from fusion_mlir.ir import build, graph_reader, graph_writer
from fusion_mlir.ir.graph import collect
from tests.dialect.samples import assert_identical, every_primitive, every_value

VERSION_1 = Path(__file__).with_name("version1.json")
TABLE = np.arange(100, dtype="float32")


def small_graph():
    x = build.placeholder(fm.TensorSpec(("rows", 100), "float32"))
    gain = build.placeholder(fm.TensorSpec((), "float32"))
    y = x * gain + build.weight(TABLE)
    total = build.reduce(build.narrow(y, 0, 1, 1), [0, 1], "sum", keepdims=False)
    return collect({"x": x, "gain": gain}, {"y": y, "total": total})


@pytest.fixture
def saved(tmp_path):
    small_graph().save(tmp_path / "small.json")
    return tmp_path / "small.json"


@pytest.mark.parametrize("make", [every_primitive, every_value])
def test_round_trip_is_exact_and_strict_json(make, tmp_path):
    graph = make()
    graph.save(tmp_path / "graph")
    json.loads((tmp_path / "graph").read_text(), parse_constant=pytest.fail)
    assert_identical(fm.load_graph(tmp_path / "graph"), graph, saved=True)
    assert os.listdir(tmp_path) == ["graph"]


def test_a_version_1_file_still_runs():
    found = fm.compile(fm.load_graph(VERSION_1))(np.array([[1, -2], [3, 4]], "float32"))
    assert list(found) == ["y"]
    np.testing.assert_array_equal(found["y"], [[11, -math.inf], [13, 24]])


def test_reading_a_graph_does_not_import_mlir():
    code = "import sys, fusion_mlir as fm; fm.load_graph(sys.argv[1]); print('iree' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, VERSION_1], text=True) == "False\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("stage", ["saved", "dialect"])
def test_encodings_and_line_ends_do_not_matter(encoding, stage, tmp_path):
    graph = fm.load_graph(VERSION_1)
    text = VERSION_1.read_text() if stage == "saved" else "// Edited.\n" + fm.dump(graph, stage)
    (tmp_path / "graph.txt").write_text(f"\n {text}", encoding, newline="\r\n")
    assert_identical(fm.load_graph(tmp_path / "graph.txt"), graph, saved=True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "has version 3"),
        ('"name": "add"', '"name": "plus"', r"operations\[\d+\]: 'plus' is not a primitive"),
        ('"name": "add"', '"name": "and"', "and takes bool"),
        ('"id": 1,', '"id": 0,', "tensor 0 is defined twice"),
        ('"inputs": [0]', '"inputs": [99]', "tensor 99 is used before"),
        ('"data": "', '"data": "AAAA', "8 bytes of float32"),
        ('"origins"', '"places"', "'origins' is missing"),
        ('"-inf"', "null", "must be a string"),
        ('["tensor", "y"]', '["tensor", "z"]', "structure"),
        ("\n}", "", "truncated"),
    ],
)
def test_malformed_files_say_what_is_wrong(old, new, cause, tmp_path):
    text = VERSION_1.read_text()
    assert old in text
    (tmp_path / "bad.json").write_text(text.replace(old, new))
    with pytest.raises(fm.FormatError, match=f"bad.json: .*{cause}"):
        fm.load_graph(tmp_path / "bad.json")


def places(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


JUNK = [None, True, -1, 0, 3, 2**70, 0.5, "", "n", "n +", "\ud800", "int8", [], [[]], [0, 9], {}]
DOCUMENTS = [graph_writer.to_document(every_primitive()), json.loads(VERSION_1.read_text())]


@settings(max_examples=300)
@given(st.randoms(use_true_random=True))
def test_mutated_documents_raise_nothing_but_format_errors(random):
    document = copy.deepcopy(random.choice(DOCUMENTS))
    container, key = random.choice(list(places(document)))
    if random.random() < 0.2:
        del container[key]
    else:
        container[key] = random.choice(JUNK)
    try:
        graph = graph_reader.from_document(document, "mutant")
    except fm.FormatError as error:
        assert str(error).startswith("mutant: ")
    else:
        assert (
            graph_reader.from_document(graph_writer.to_document(graph, weights=False), "again")
            == graph
        )


TEXTS = {}


@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_mutated_text_raises_nothing_but_format_errors(random):
    stage = random.choice(["dialect", "fused"])
    if stage not in TEXTS:
        TEXTS[stage] = fm.dump(fm.load_graph(VERSION_1), stage)
    text = TEXTS[stage]
    at = random.randrange(len(text))
    junk = random.choice(["", "0", "-1", "?", "x", '"', "\\FF", "[]", "i1", "%0", "\0", "9" * 20])
    try:
        graph = fm.load_graph((text[:at] + junk + text[at + random.randrange(4) :]).encode())
    except fm.FormatError as error:
        assert len(str(error)) < 600
    else:
        assert fm.dump(graph, "dialect").startswith("module")


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"hello", "not a saved graph"), (b"\x08\xff", "not a")]
)
def test_other_files_are_refused(content, cause, tmp_path):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(fm.FormatError, match=cause):
        fm.load_graph(tmp_path / "other")


def test_file_system_errors_are_ours_and_the_built_in(tmp_path):
    for fails, built_in in [
        (lambda: fm.load_graph(tmp_path / "absent"), FileNotFoundError),
        (lambda: fm.load_graph(tmp_path), OSError),
        (lambda: small_graph().save(tmp_path / "absent" / "graph.json"), OSError),
    ]:
        with pytest.raises(built_in) as caught:
            fails()
        assert isinstance(caught.value, fm.FusionError)


def test_options_change_the_boundary(saved):
    graph = fm.load_graph(
        saved,
        names={"x": "image", "total": "sum"},
        shapes={"x": (3, 100)},
        constants={"gain": 2.0},
        outputs=["sum"],
    )
    assert dict(graph.inputs) == {"image": fm.TensorSpec((3, 100), "float32")}
    assert fm.compile(graph).run({"image": np.ones((3, 100), "float32")}) == {"sum": 5150}
    renamed = fm.load_graph(saved, shapes={"x": ("batch", 100)})
    assert renamed.outputs["y"] == fm.TensorSpec(("batch", 100), "float32")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": {"z": "w"}}, "no 'z'"),
        ({"names": {"x": "gain"}}, "same name"),
        ({"outputs": "y"}, "must look like"),
        ({"shapes": {"x": (3, 99)}}, "only a symbolic size"),
        ({"shapes": {"x": (1, 100)}}, "the graph needs"),
        ({"constants": {"gain": np.float64(1)}}, "must be float32"),
        ({"constants": {"gian": 1.0}}, "no 'gian'"),
        ({"null_as": -math.inf}, "for Burn"),
    ],
)
def test_options_that_do_not_fit(saved, options, cause):
    with pytest.raises(fm.FusionError, match=cause):
        fm.load_graph(saved, **options)


@pytest.mark.parametrize("stage", ["dialect", "fused"])
def test_edited_text_runs_with_the_weights_given(stage, saved, tmp_path):
    path = tmp_path / "edited.mlir"
    path.write_text(fm.dump(small_graph(), stage).replace('"fusion.add"', '"fusion.sub"'))
    with pytest.raises(fm.FormatError, match=r"weight0.*constants="):
        fm.load_graph(path)
    safetensors.numpy.save_file({"weight0": TABLE, "spare": TABLE[:2]}, tmp_path / "weights")
    np.savez(tmp_path / "weights.npz", weight0=TABLE)
    for constants in (
        small_graph().constants,
        saved,
        tmp_path / "weights",
        tmp_path / "weights.npz",
    ):
        model = fm.compile(fm.load_graph(path, constants=constants))
        y, _ = model(np.ones((2, 100), "float32"), np.float32(3))
        np.testing.assert_array_equal(y, [3 - TABLE] * 2)
