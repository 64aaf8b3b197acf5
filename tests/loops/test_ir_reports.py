"""What `explain`, `bench` and the picture say about loops and branches."""

import json
import shutil
import xml.etree.ElementTree as ElementTree

import pytest

import fusion_mlir as fm
from fusion_mlir.cli import benchmarking
from fusion_mlir.cli.main import main
from fusion_mlir.inspection.picture import save_picture
from fusion_mlir.ir import build, control
from tests.loops.ir_programs import escape, graph_of, halving, recurrence, total, zeros

LARGE = 1 << 22


def triangle(x):
    def step(i, sum_):
        return [sum_ * 0.5 + total(build.narrow(x, 0, i, x.shape[0] - i))]

    return control.for_loop(x.shape[0], [zeros()], step)[0]


@pytest.mark.parametrize(
    ("program", "length", "target", "placements"),
    [
        (recurrence, LARGE, "cpu", [("kernel",)]),
        (recurrence, LARGE, "vulkan", [("chunks",)]),
        (escape, 1000, "cuda", [("parallel",), ("kernel",)]),
        (halving, 100, "cpu", [("kernel",)]),
        (halving, LARGE, "cpu", [("host",)]),
        (halving, "n", "cpu", [("kernel", "host")]),
    ],
)
def test_where_a_loop_runs(program, length, target, placements):
    report = fm.explain(graph_of(program, length=length), target=target)
    assert [each.placements for each in report.control] == placements
    described = json.loads(json.dumps(report.as_json()))["control"]
    assert [tuple(each["placements"]) for each in described] == placements
    inside = [kernel for kernel in report.kernels if kernel.enclosing]
    assert any(kernel.launches for kernel in inside) == ("host" in placements[0])


def test_a_choice_by_size():
    report = fm.explain(graph_of(halving))
    [loop], kernel = report.control, report.ranking[0].kernel
    assert [loop.placement_at({"n": n}) for n in (100, LARGE)] == ["kernel", "host"]
    assert kernel.workgroups_at({"n": 100}) is None
    assert kernel.workgroups_at({"n": LARGE}) > 1
    assert "inside one kernel (other sizes: on the host, around launches)" in str(report)


def test_a_kernel_counts_once_for_each_step():
    report = fm.explain(graph_of(triangle, length=1000))
    first = report.ranking[0]
    assert (first.runs, first.kernel.enclosing) == (1000, tuple(report.control))
    assert "a call moves 1.9 MiB" in str(report)  # Half of the input at each step.
    assert "  inside    for i0 < 1000\n  launches  none of its own" in str(report)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"portable": True}], ids=str)
def test_a_report_on_every_control_operation(options):
    report = fm.explain(graph_of(), **options)
    assert {each.name for each in report.control} == {"for", "while", "if", "bind_size"}
    assert sum(group.share for group in report.ranking) == pytest.approx(1)
    assert report.text(full=True).count("  boundary  ") == len(report.kernels)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_picture_frames_each_loop(tmp_path):
    save_picture(report := fm.explain(graph_of(escape)), tmp_path / "kernels.svg")
    titles = [x.text for x in ElementTree.parse(tmp_path / "kernels.svg").iterfind(".//{*}title")]
    assert {"cluster0", "cluster1"} <= set(titles)
    [innermost] = (n for n, x in enumerate(report.kernels) if "lt" in x.operations)
    assert f"kernel{innermost}->kernel{innermost}" in titles
    assert any(title.endswith("->output0") for title in titles)


@pytest.mark.thorough
def test_bench_times_the_kernels_that_are_launched(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benchmarking, "_CALL_SECONDS", 0)
    monkeypatch.setattr(benchmarking, "_KERNEL_SECONDS", 0)

    def few_steps(x):
        def step(i, sum_):
            return [sum_ * 0.5 + total(build.narrow(x, 0, i, LARGE - i))]

        return control.for_loop(5, [zeros()], step)[0]

    graph_of(recurrence, few_steps, length=LARGE).save(tmp_path / "graph.json")
    assert main(f"bench {tmp_path}/graph.json --device cpu --json".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert [each["placement"] for each in report["control"]] == ["kernel", "host"]
    [reduction] = (each for each in report["kernels"] if "reduce" in each["computes"])
    assert reduction["calls"] == 5
    assert not any(
        "update_slice" in x["computes"] or "store" in x["computes"] for x in report["kernels"]
    )
    assert main(f"bench {tmp_path}/graph.json --device cpu".split()) == 0
    assert "for i0 < 5 at test_ir_reports.py" in capsys.readouterr().out
