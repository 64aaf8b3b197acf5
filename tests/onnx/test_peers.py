"""Programs from `torch.export`, and `verify --against onnxruntime`."""

import numpy as np
import onnx
import pytest

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from tests.onnx.models import model
from tests.onnx.oracle import normal
from tests.tiers import thorough

LAYERS = """g (float[n, 4] x, float[4] shift) => (float[] y) {
    a = MatMul(x, w)  b = Add(a, shift)  dead = Det(b)  c = %s(b)  d = Mul(c, a)  y = Tanh(d) }"""


def saved(folder, operator):
    proto = model(LAYERS % operator)
    proto.graph.node[3].name = "/middle"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 4), "w"))
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    return str(folder / "m.onnx")


def test_verify_agrees_with_onnxruntime(tmp_path, capsys):
    np.save(tmp_path / "shift.npy", normal(4))
    flags = ["--name", "x=image,y=score", "--constant", f"shift={tmp_path / 'shift.npy'}"]
    assert main(["verify", saved(tmp_path, "Relu"), "--against", "onnxruntime", *flags]) == 0
    row = capsys.readouterr().out.splitlines()[1].split()
    assert (row[0], row[1], row[-1]) == ("score", "onnxruntime", "ok")


@thorough
def test_verify_names_the_first_node_that_differs(tmp_path, capsys):
    """The two runtimes draw different random numbers."""
    path = saved(tmp_path, "RandomNormalLike")
    assert main(["verify", path, "--against", "onnxruntime", "--name", "x=image,y=score"]) == 1
    assert "differs is '/middle' (RandomNormalLike): 'c' by " in capsys.readouterr().out


def test_verify_against_onnxruntime_needs_an_onnx_file(tmp_path, capsys):
    fm.load_graph(saved(tmp_path, "Relu")).save(tmp_path / "graph.json")
    assert main(["verify", str(tmp_path / "graph.json"), "--against", "onnxruntime"]) == 1
    assert "needs an ONNX file" in capsys.readouterr().err


@thorough
@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_keeps_its_dynamic_sizes():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(20, 16)
            self.layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, ids, gain):
            states = self.layer(self.words(ids)) * gain
            return states, states.mean(1)

    def inputs(batch, length):
        return torch.randint(20, (batch, length)), torch.rand(batch, 1, 1)

    module, batch = Encoder().eval(), torch.export.Dim("batch")
    dynamic = {"ids": {0: batch, 1: torch.export.Dim("length")}, "gain": {0: batch}}
    graph = fm.load_graph(torch.export.export(module, inputs(2, 5), dynamic_shapes=dynamic))
    assert list(graph.inputs) == ["ids", "gain"]
    artifact = fm.compile(graph, "cpu-host")
    for given in inputs(3, 9), inputs(1, 1):
        for got, wanted in zip(artifact(*(x.numpy() for x in given)), module(*given), strict=True):
            np.testing.assert_allclose(got, wanted.detach().numpy(), 1e-4, 1e-5, strict=True)
    with pytest.raises(ValueError, match=r"torch\.export\.export"):
        fm.load_graph(module)
    training = torch.export.export(torch.nn.BatchNorm1d(3), (torch.rand(4, 3),))
    with pytest.raises(fm.FormatError, match=r"writes to .*running_mean"):
        fm.load_graph(training)
