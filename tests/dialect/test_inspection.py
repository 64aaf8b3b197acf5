"""`fm.dump` and `fm.explain`."""

import inspect
import json
import shutil
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.codegen import grid
from fusion_mlir.codegen.gpu.batching import Batcher
from fusion_mlir.compiler import driver
from fusion_mlir.inspection.arguments import options_for
from fusion_mlir.inspection.isolation import isolated
from fusion_mlir.inspection.picture import save_picture
from fusion_mlir.ir import sizes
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
    table, rows = fm.TensorSpec((1000, 8), "float32"), fm.TensorSpec(("n",), "int32")
    kernels = fm.explain(lambda x, i: x[i], table, rows).kernels
    [moved] = (kernel.bytes_moved for kernel in kernels if "float32" in str(kernel.call.outputs))
    assert sizes.evaluate(moved, {"n": 2}) == 2 * (32 + 4 + 32)


def of_many_schedules(cache, other, x, w, rows):
    np.add.at(cache, rows, x[:4, :64])
    cache[7] = w[0]
    other[...], w[...] = w.copy(), other.copy()
    return np.tanh(x @ w), x.sum(), np.cumsum(x.reshape(-1)), x[:0] + 1


def graph_of_many_schedules(rows):
    shapes = (5000, 64), (128, 64), (128, 64)
    cache, other, w = (fm.TensorSpec(shape, "float32") for shape in shapes)
    x, indices = fm.TensorSpec((rows, 128), "float32"), fm.TensorSpec((4,), "int32")
    return fm.record(of_many_schedules, cache, other, x, w, indices)


@pytest.mark.parametrize(
    ("target", "rows", "portable"),
    [("cpu-avx2", 3000, False), ("cuda", 3000, False), ("vulkan", "n", False), ("cpu", 30, True)],
)
def test_launches_are_those_that_lowering_emits(target, rows, portable, monkeypatch):
    emitted = []  # The bodies are left out, since they take most of the time.
    monkeypatch.setattr(grid, "for_each_workgroup", lambda _, count, *__: emitted.append(count))
    monkeypatch.setattr(Batcher, "batched", lambda _, calls: calls)  # It joins kernels' launches.
    graph = graph_of_many_schedules(rows)
    kernels = fm.explain(graph, target=target, portable=portable).kernels
    assert not emitted
    lowered = driver.lowered(graph, options_for(target, fuse=True, portable=portable))
    assert sum(kernel.launches for kernel in kernels) == lowered.launches
    reported = {count for kernel in kernels for count in kernel.workgroups_per_launch}
    # Lowering may add kernels that only log the indices of a scatter.
    assert set(emitted) - {1} <= reported - {None} <= set(emitted)
    assert any(kernel.name == "copy" for kernel in kernels)
    for kernel in kernels:
        assert (kernel.workgroups is None) == (kernel.schedule == "portable")


def test_a_kernels_axes_are_told_from_the_index_of_its_loop():
    def lagged(x):
        total = x[:5]
        for step in range(20):
            total = total * x[step : step + 5]
        return total

    text = fm.dump(lagged, fm.TensorSpec((24,), "float32"), stage="kernels")
    assert "parallel i0_ < 5" in text
    assert "[i0 + i0_]" in text


def test_the_workgroups_of_several_launches_are_those_of_the_largest():
    report = fm.explain(np.sum, fm.TensorSpec((1 << 24,), "float32"))
    [kernel], [described] = report.kernels, json.loads(json.dumps(report.as_json()))["kernels"]
    partial, final = kernel.workgroups_per_launch
    assert kernel.workgroups == described["workgroups"] == partial > final == 1
    assert (described["launches"], described["workgroups_per_launch"]) == (2, [partial, final])
    [symbolic] = fm.explain(np.exp, fm.TensorSpec(("n",), "float32")).kernels
    assert symbolic.workgroups_at({"n": 1 << 24}) > symbolic.workgroups_at({"n": 1}) == 1
    assert "n" in symbolic.as_json()["workgroups"]


def deep_network(x, w, *small):
    total = sum(each.max(axis=0).sum() for each in small)
    for layer in [w] * 20:
        x = np.tanh(x @ layer)
    return x, total


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_report_opens_with_a_short_ranking(target):
    small = [fm.TensorSpec((3, 20 + n), "float32") for n in range(12)]
    x, w = fm.TensorSpec((512, 256), "float32"), fm.TensorSpec((256, 256), "float32")
    report = fm.explain(deep_network, x, w, *small, target=target)
    shares = [group.share for group in report.ranking]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    assert sum(len(group.calls) for group in report.ranking) == len(report.kernels)
    assert report.as_json()["ranking"][0]["calls"] == 20
    lines = str(report).splitlines()
    assert len(lines) < 40 and "other kernels" in lines[-3] and "--all" in lines[-1]
    assert "matmul, tanh" in lines[4] and "float32[256, 256]" in lines[5]
    assert lines[6].endswith(lines_of(deep_network, 3)[0].rpartition("/")[2])
    assert report.text(full=True).count("  boundary  ") == len(report.kernels)


def test_a_report_says_what_is_written_in_place():
    report = fm.explain(graph_of_many_schedules(30))
    assert "inputs written in place: cache, other, w" in str(report)
    assert report.as_json()["writes"] == ["cache", "other", "w"]
    scatter, store = (kernel for kernel in report.kernels if kernel.writes == ("cache",))
    assert scatter.in_place and store.in_place
    assert 3 * 4 * 64 * 4 <= scatter.bytes_moved < 4 * 4 * 64 * 4
    assert 2 * 64 * 4 <= store.bytes_moved < 3 * 64 * 4
    assert "written" not in str(fm.explain(softmax, SPEC))


def test_a_kernel_alone_is_launched_as_in_its_graph():
    def launched(kernel):
        return kernel.schedule, kernel.aliases, kernel.workgroups_per_launch, kernel.bytes_moved

    def attend(q, k, v):
        scores = softmax(q @ k.T) @ v
        scores[3] = 0
        return scores + fm.random.uniform(size=scores.shape, dtype="float32")

    tall = fm.TensorSpec((2048, 32), "float32")
    for graph in (graph_of_many_schedules("n"), fm.record(attend, tall, tall, tall)):
        for kernel in fm.explain(graph).kernels:
            if kernel.bytes_moved != 0:
                [alone] = fm.explain(isolated(kernel)).kernels
                assert launched(alone) == launched(kernel)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_a_picture(tmp_path):
    names = ['"]; injected [label="', "<b>&lt;\\N", AWKWARD]
    save_picture(fm.explain(lambda x: dict.fromkeys(names, -x), SPEC), tmp_path / "kernels.svg")
    drawn = ElementTree.parse(tmp_path / "kernels.svg")
    assert set(names[:2]) <= {node.text for node in drawn.iterfind(".//{*}text")}
    assert "injected" not in {node.text for node in drawn.iterfind(".//{*}title")}
