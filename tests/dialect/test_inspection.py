"""`fm.dump` and `fm.explain`."""

import inspect
import json
import shutil
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.inspection.picture import save_picture
from tests.dialect.samples import AWKWARD


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def two_layers(x, w):
    h = np.tanh(x @ w)
    return np.tanh(h @ w)


def lines_of(function, *offsets):
    first = inspect.getsourcelines(function)[1]
    return tuple(f"{__file__}:{first + offset}" for offset in offsets)


SPEC = fm.TensorSpec((64, 128), "float32")


@pytest.mark.parametrize(
    ("stage", "target", "present", "absent"),
    [
        ("graph", "cpu", "exp(%", "fusion.exp"),
        ("dialect", "cpu", f'loc("np.exp"("{__file__}"', "func.func private"),
        ("fused", "cpu", "schedule = ", "vector<"),
        ("linalg", "cpu", "linalg.generic", "fusion.exp"),
        ("lowered", "cpu", "vector<", "fusion.exp"),
        ("flow", "cpu", "flow.dispatch", "stream.cmd"),
        ("stream", "cpu", "stream.cmd.dispatch", "flow.dispatch"),
        ("hal", "cpu", "hal.executable", "stream.cmd"),
        ("asm", "cpu-aarch64", "fmla", "module {"),
        ("asm", "cuda", ".entry", "module {"),
        ("asm", "vulkan", "spirv.", "linalg."),
    ],
)
def test_stages(stage, target, present, absent):
    text = fm.dump(fm.record(softmax, SPEC), stage, target)
    assert present in text
    assert absent not in text


def test_a_function_with_examples_stands_for_its_graph():
    graph, example = fm.record(softmax, SPEC), np.zeros(SPEC.shape, "float32")
    assert fm.dump(softmax, example) == fm.dump(fm.jit(softmax), x=SPEC) == fm.dump(graph)
    assert str(fm.explain(softmax, example)) == str(fm.explain(graph))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda graph: fm.dump(graph, "llvm"), "no stage 'llvm'"),
        (lambda graph: fm.dump(graph, target="tpu"), "no target 'tpu'"),
        (lambda graph: fm.explain(graph, np.zeros(3)), "no example arguments"),
        (lambda _: fm.dump("model.json"), "load_graph"),
    ],
)
def test_mistakes(call, cause):
    with pytest.raises(fm.FusionError, match=cause):
        call(fm.record(softmax, SPEC))


def test_a_report_describes_the_kernel():
    report = fm.explain(softmax, SPEC)
    [kernel] = report.kernels
    assert kernel.operations.count("reduce") == 2
    assert kernel.source_lines == lines_of(softmax, 1, 2)
    assert kernel.bytes_moved == 2 * 64 * 128 * 4
    assert kernel.schedule in str(report)
    assert kernel.boundary in str(report)
    assert len(fm.explain(softmax, SPEC, fuse=False).kernels) >= 5
    assert fm.explain(softmax, SPEC, portable=True).kernels[0].schedule != kernel.schedule


def test_calls_of_one_kernel_keep_their_own_lines():
    report = fm.explain(two_layers, SPEC, fm.TensorSpec((128, 128), "float32"))
    first, second = (kernel for kernel in report.kernels if "matmul" in kernel.operations)
    assert first.source_lines + second.source_lines == lines_of(two_layers, 1, 2)
    assert first.flops == 64 * 128 * (2 * 128 + 1)


def test_only_what_is_read_counts_as_moved():
    [kernel] = fm.explain(lambda x: -x[:, :2], fm.TensorSpec(("n", 1000), "float32")).kernels
    assert json.loads(json.dumps(kernel.as_json()))["bytes_moved"] == "16*n"


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_a_picture(tmp_path):
    names = ['"]; injected [label="', "<b>&lt;\\N", AWKWARD]
    save_picture(fm.explain(lambda x: dict.fromkeys(names, -x), SPEC), tmp_path / "kernels.svg")
    drawn = ElementTree.parse(tmp_path / "kernels.svg")
    assert set(names[:2]) <= {node.text for node in drawn.iterfind(".//{*}text")}
    assert "injected" not in {node.text for node in drawn.iterfind(".//{*}title")}
