"""Loops and branches in every form that a graph takes, and under every way of compiling it."""

import functools
import json
import subprocess
from pathlib import Path

import iree._runtime_libs
import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from fusion_mlir.compiler.standalone import build_vmfb
from fusion_mlir.ir import build, control, dtypes
from fusion_mlir.ir.values import CONTROL, constant
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor.batches import Batch
from tests import reference
from tests.dialect.samples import assert_identical
from tests.loops import ir_programs
from tests.loops.ir_programs import assert_results, graph_of, sample
from tests.tiers import tiered
from tools import generate


@pytest.fixture(scope="module")
def graph():
    return graph_of()


def assert_interpreted(graph):
    for x in (sample(12), sample(5, first=0.3)):
        assert_results(functools.partial(reference.evaluate, graph), x)


def assert_compiled(model):
    for x in (sample(12), sample(1, first=0.3), sample(40, first=0.3)):
        assert_results(model.run, x)
    with pytest.raises(IndexError, match=r"size 10\n.*ir_programs\.py"):
        model.run({"x": sample(3, first=1.5)})


def test_the_sample_has_every_control_operation(graph):
    assert {op.name for op in graph.walk()} >= set(CONTROL)
    assert_interpreted(graph)


def test_a_listing_numbers_values_across_regions():
    lines = [line.partition("  #")[0] for line in str(graph_of(ir_programs.branch)).splitlines()]
    assert lines[8:10] == ["%8: float32[n] = if(%7, %4)", "  then(%9: float32[n]):"]
    assert lines[-4:-1] == [
        "  else(%14: float32[n]):",
        "    %15: float32[n] = scan(%0, axis=0, kind=sum)",
        "    yield %15",
    ]


@pytest.mark.parametrize(
    ("stage", "target", "present"),
    tiered(
        [("kernels", "cpu", "parallel for i0 < n"), ("lowered", "cpu", "scf.while")],
        [
            ("linalg", "cpu", "linalg.generic"),
            ("flow", "cpu", "flow.dispatch"),
            ("stream", "cpu", "stream.cmd.dispatch"),
            ("hal", "cpu", "hal.executable"),
            ("asm", "cpu", "nest_"),
            ("asm", "cuda", ".entry"),
            ("asm", "vulkan", "spirv.mlir.loop"),
        ],
    ),
)
def test_stages(stage, target, present):
    assert present in fm.dump(graph_of(ir_programs.escape, ir_programs.halving), stage, target)


def test_a_graph_file_and_dialect_text_read_back_exactly(graph, tmp_path):
    graph.save(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text())["version"] == 2
    assert_identical(fm.load_graph(tmp_path / "graph.json"), graph, saved=True)
    assert_identical(fm.load_graph(fm.dump(graph, "dialect").encode()), graph)


def test_sizes_can_be_fixed_after_loading(graph, tmp_path):
    graph.save(tmp_path / "graph.json")
    assert fm.load_graph(tmp_path / "graph.json", shapes={"x": (9,)}) == graph_of(length=9)


@pytest.mark.parametrize("stage", ["dialect", "fused"])
def test_text_passes_irdl_and_an_edit_in_a_region_is_honoured(graph, stage):
    text = fm.dump(graph, stage)
    flags = "--allow-unregistered-dialect", f"--irdl-file={generate.ROOT}/dialects/fusion.irdl.mlir"
    subprocess.run([find_tool("iree-opt"), *flags, "-"], input=text.encode(), check=True)
    assert_interpreted(fm.load_graph(text.encode()))
    text = fm.dump(graph_of(ir_programs.recurrence), stage).replace("5.000000e-01", "1.0")
    found = fm.compile(fm.load_graph(text.encode()), "cpu-host").run({"x": sample(20)})
    np.testing.assert_allclose(found["recurrence"], sample(20).cumsum(), 1e-6)


def test_an_artifact(graph, tmp_path):
    fm.compile(graph, "cpu-host").save(tmp_path / "model.fusion")
    assert_compiled(fm.load(tmp_path / "model.fusion"))
    assert fm.load_graph(tmp_path / "model.fusion") == graph


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"fuse": False}, {"portable": True}], ids=str)
def test_other_builds(graph, options):
    assert_compiled(fm.compile(graph, "cpu-host", **options))


@pytest.mark.thorough
def test_fused_text_keeps_its_kernels_and_checks(graph):
    assert_compiled(fm.compile(fm.load_graph(fm.dump(graph, "fused").encode()), "cpu-host"))


@pytest.mark.thorough
def test_a_vmfb_file(graph, tmp_path):
    tool = Path(iree._runtime_libs.__path__[0], "iree-run-module")

    def run(inputs):
        np.save(tmp_path / "x.npy", inputs["x"])
        flags = ["--module=m.vmfb", "--device=local-sync", "--function=main", "--input=@x.npy"]
        flags += [f"--output=@{name}.npy" for name in graph.outputs]
        subprocess.run([tool, *flags], cwd=tmp_path, check=True, timeout=60)
        return {name: np.load(tmp_path / f"{name}.npy") for name in graph.outputs}

    (tmp_path / "m.vmfb").write_bytes(build_vmfb(graph))
    assert_results(run, sample(12))
    assert_results(run, sample(40, first=0.3))
    with pytest.raises(subprocess.CalledProcessError):
        run({"x": sample(3, first=1.5)})


@pytest.mark.parametrize("passes", ["", "--pass vectorise-loops --pass drop-checks --pass fuse"])
def test_opt(graph, passes, tmp_path):
    (tmp_path / "in.mlir").write_text(fm.dump(graph, "dialect"))
    assert main(f"opt {tmp_path}/in.mlir {passes} -o {tmp_path}/out.mlir".split()) == 0
    assert_interpreted(fm.load_graph(tmp_path / "out.mlir"))


LOOP = """
func.func @main(%x: V, %flag: B) -> V {
  %0 = "fusion_cf.for"(%x, %flag) {count = 4, index = "i", regions = [@step]} : (V, B) -> V
  return %0 : V
}
func.func private @step(%x: V, %flag: B) -> (V {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [#fusion.expr<"i">], shape = [1], steps = [1]} : (V) -> S
  %1 = "fusion.update_slice"(%x, %0) {starts = [0], steps = [1]} : (V, S) -> V
  return %1 : V
}"""
ITSELF = '"fusion_cf.for"(%x, %flag) {count = 4, index = "j", regions = [@step]} : (V, B)'
MISTAKES = [
    ("count = 4, ", "", "takes the attributes"),
    ("count = 4", 'count = "4"', "its count is a size"),
    ("count = 4", 'count = #fusion.expr<"i">', "'i' is also used outside its loop"),
    ("count = 4", "count = 5", "can never hold"),
    ("count = 4", "count = 4, parallel = 1", "takes the attributes"),
    ('index = "i"', "index = 0", "is a name"),
    (", regions = [@step]", "", "must list functions"),
    ("[@step]", "[]", "has 1 region"),
    ("[@step]", "[@step, @step]", "nothing else uses"),
    ("[@step]", "[@missing]", "must be a function"),
    ("[@step]", '["step"]', "must be a function"),
    ("[@step]", "[@main]", "must be a private function"),
    ('"fusion.update_slice"(%x, %0) {starts = [0], steps = [1]} : (V, S)', ITSELF, "nothing else"),
    ("func.func private", "func.func", "must be a private function"),
    ('.for"', '.while"', "decided by bool"),
    ('.for"', '.bind_size"', "decided by int64"),
    ('.for"', '.if"', "takes the attributes"),
    ("@step(%x: V, %flag: B)", "@step(%x: V)", "must take its operands"),
    (' {fusion.writes = "in0"}', "", "and only write"),
    ('"in0"', '"in1"', "must write its first 1"),
    ("shape = [1]", "shape = [2]", "slice gives"),
    ('"in0"})', '"in0"}) attributes {fusion.assumed = [[#fusion.expr<"i">, "<=", 2]]}', "never"),
]


def loaded(text):
    for short, long in {"V": "tensor<4xf32>", "B": "tensor<i1>", "S": "tensor<1xf32>"}.items():
        text = text.replace(short, long)
    return fm.load_graph(text.encode())


def test_a_loop_written_by_hand():
    found = reference.evaluate(loaded(LOOP), {"in0": np.arange(4), "in1": True})
    assert found["out0"].tolist() == [3, 1, 2, 3]


@pytest.mark.parametrize(("old", "new", "cause"), MISTAKES)
def test_malformed_text(old, new, cause):
    assert old in LOOP
    with pytest.raises(fm.FormatError, match=cause):
        loaded(LOOP.replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda loop: loop.pop("regions"), "'regions' is missing"),
        (lambda loop: loop["regions"].append(loop["regions"][0]), "has 1 region"),
        (lambda loop: loop["regions"][0].pop("writes"), "must write"),
        (lambda loop: loop["regions"][0]["operations"].pop(0), "before it is defined"),
        (lambda loop: loop["inputs"].pop(), "must take its operands"),
        (lambda loop: loop["attributes"].update(count=[1]), "not a size"),
        (lambda loop: loop["attributes"].update(index=["i"]), "is a name"),
        (lambda loop: loop.update(regions=[3]), "'inputs' is missing"),
    ],
)
def test_malformed_graph_files(damage, cause, tmp_path):
    graph_of(ir_programs.recurrence).save(tmp_path / "graph.json")
    document = json.loads((tmp_path / "graph.json").read_text())
    damage(document["operations"][-1])
    with pytest.raises(fm.FormatError, match=cause):
        fm.load_graph(document)


def test_loops_of_literals_that_differ_only_in_their_steps_get_their_own_plans():
    def run(step):
        table = build.iota(4)
        [last] = control.for_loop(5, [constant(1, dtypes.INT64)], lambda i, k: [step(k, table)])
        return Batch([last]).run(get_device())[0].numpy()

    assert (run(lambda k, _: k * 2), run(lambda k, _: k * 3)) == (32, 243)
    compiles = fm.stats().compiles
    assert run(lambda k, _: k * 2) == 32
    assert fm.stats().compiles == compiles
    with pytest.raises(IndexError, match=r"size 4\n.*test_ir_stages\.py"):
        run(lambda k, table: build.take(table, k, 0) + 1)
