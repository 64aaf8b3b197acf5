"""Files of weights, what a saved file tells of its source, and what saving over one keeps."""

import json
import os
import re
import runpy
import stat
import threading

import numpy as np
import onnx
import pytest

import fusion_mlir as fm
from fusion_mlir.frontends import documents
from tests.burn.records import T, op
from tests.onnx.models import model

PAIR = np.array([2, -3], "bfloat16")


def write_safetensors(path, name, spare_bytes=2):
    """`PAIR`, and a tensor of a dtype that we lack, as a hole in the file."""
    header = {
        name: {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]},
        "t9": {"dtype": "F8_E4M3", "shape": [spare_bytes], "data_offsets": [4, 4 + spare_bytes]},
    }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + PAIR.tobytes())
        file.truncate(file.tell() + spare_bytes)
    return path


@pytest.fixture(params=["graph", "onnx", "burn"])
def source(request, tmp_path):
    """`t0 + t1` in each format."""
    path, spec = tmp_path / "model", fm.TensorSpec((2,), "bfloat16")
    if request.param == "graph":
        fm.record(lambda t0, t1: t0 + t1, spec, spec).save(path)
    elif request.param == "onnx":
        text = "g (bfloat16[2] t0, bfloat16[2] t1) => (bfloat16[2] y) { y = Add(t0, t1) }"
        onnx.save(model(text), path)
    else:
        lhs, rhs, out = (T(number, (2,), "BF16") for number in range(3))
        path.write_text(json.dumps([op("NumericFloat.Add", lhs=lhs, rhs=rhs, out=out)]))
    return path


def test_only_the_weights_that_are_used_are_read(source, tmp_path):
    np.savez(tmp_path / "weights.npz", t1=PAIR, pickled=np.array([{}]))
    huge = write_safetensors(tmp_path / "weights", "t1", spare_bytes=5 << 30)
    for path in (huge, tmp_path / "weights.npz"):
        graph = fm.load_graph(source, constants=path)
        assert list(graph.inputs) == ["t0"]
        np.testing.assert_array_equal(graph.constants["t1"], PAIR, strict=True)
    huge.unlink()


def test_a_file_with_no_known_weight_is_refused(source, tmp_path):
    with pytest.raises(ValueError, match=r"constants: .*('other'|'t9')"):
        fm.load_graph(source, constants=write_safetensors(tmp_path / "weights", "other"))


def test_a_weight_that_cannot_be_read_is_named(source, tmp_path):
    np.savez(tmp_path / "weights.npz", t1=np.array([{}]))
    with pytest.raises(fm.FormatError, match=r"weights\.npz: cannot read the array 't1'"):
        fm.load_graph(source, constants=tmp_path / "weights.npz")


def test_a_pointer_to_weights_in_git_lfs_is_recognised(source, tmp_path):
    (tmp_path / "weights").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(fm.FormatError, match="git lfs pull"):
        fm.load_graph(source, constants=tmp_path / "weights")


def test_weights_from_a_pipe(source, tmp_path):
    data = write_safetensors(tmp_path / "weights", "t1").read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    assert fm.load_graph(source, constants=pipe).constants["t1"].tolist() == [2, -3]


def test_a_saved_graph_has_no_limit_on_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_BYTES", 10)
    fm.record(lambda x: x + PAIR, PAIR).save(tmp_path / "graph")
    assert [w.tolist() for w in fm.load_graph(tmp_path / "graph").constants.values()] == [[2, -3]]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o750])
def test_saving_over_a_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "graph"
    path.write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    if os.geteuid() == 0:
        os.chown(path, 12, 34)
    before = path.stat()
    fm.record(lambda x: -x, PAIR).save(path)
    after = path.stat()
    assert stat.S_IMODE(after.st_mode) == mode
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)
    assert after.st_mtime > 0 and list(fm.load_graph(path).inputs) == ["x"]


def saved_forms(folder):
    """The bytes of graphs and an artifact whose sources lie in `folder`."""
    folder.mkdir(parents=True)
    (folder / "source.py").write_text("def pick(x, i):\n    return x[i] * 2\n")
    graph = fm.record(runpy.run_path(str(folder / "source.py"))["pick"], PAIR, np.arange(1))
    records = [op("Activation.Relu", input=T(0, (2,)), out=T(1, (2,)))]
    (folder / "burn.json").write_text(json.dumps(records))
    (folder / "fused.mlir").write_text(fm.dump(graph, "fused"))
    (folder / "bare.mlir").write_text(re.sub(r" loc\(.*", "", fm.dump(graph, "dialect")))
    loaded = [fm.load_graph(folder / name) for name in ("burn.json", "fused.mlir", "bare.mlir")]
    for each in (graph, *loaded, fm.compile(graph, "cpu-host")):
        each.save(folder / "saved")
        yield (folder / "saved").read_bytes()


def test_saved_files_are_the_same_wherever_their_source_lies(tmp_path):
    first, second = (list(saved_forms(tmp_path / name)) for name in ("private", "other/place"))
    assert first == second
    assert b'"source.py", 2' in first[0] and b"burn.json, operation 0" in first[1]
