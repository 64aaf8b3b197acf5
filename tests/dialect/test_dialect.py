"""Graphs survive MLIR and its text; malformed modules are refused, by us and by IREE's tools."""

import copy
import functools
import operator
import pickle
import subprocess

import attrs
import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

import fusion_mlir as fm
from fusion_mlir import dialect
from fusion_mlir.dialect import companions
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.primitives import REAL_PRIMITIVES
from fusion_mlir.ir.sizes import symbol
from tests.dialect.samples import assert_identical, every_primitive, every_value
from tools import generate

IRDL = generate.ROOT / "dialects" / "fusion.irdl.mlir"


def iree_opt(text):
    command = [find_tool("iree-opt"), f"--irdl-file={IRDL}", "--mlir-print-debuginfo", "-"]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", timeout=60)


def test_the_sample_has_every_primitive():
    assert {op.name for op in every_primitive().operations} == set(REAL_PRIMITIVES)


def read(text):
    return dialect.read_graph(dialect.verify(dialect.parse(text)))


@pytest.mark.parametrize("make", [every_primitive, every_value])
def test_a_graph_survives_text(make):
    graph = make()
    module = dialect.serialise(graph)
    companions.attach(module, graph)
    parsed = dialect.parse(dialect.text_of(module))
    assert_identical(companions.restore(parsed, dialect.read_graph(dialect.verify(parsed))), graph)


def test_function_attributes_keep_their_kinds():
    attributes = {"a": "n", "b": symbol("n"), "c": (1, True, (symbol("n") // 2, "")), "d": -1}
    kernel = attrs.evolve(every_primitive(), attributes=Attributes(attributes))
    module = dialect.write_module({"main": every_primitive(), "kernel": kernel})
    functions = dialect.verify(dialect.parse(dialect.text_of(module)))
    assert list(functions) == ["main", "kernel"]
    assert repr(functions["kernel"].attributes) == repr(attributes)


def test_a_long_graph_pickles_and_copies():
    graph = fm.record(lambda x: functools.reduce(operator.add, [x] * 3000), np.ones(2))
    assert_identical(pickle.loads(pickle.dumps(graph)), graph)
    assert_identical(copy.deepcopy(graph), graph)


@pytest.mark.parametrize("name", generate.FILES)
def test_generated_files_are_current(name):
    written = (generate.ROOT / name).read_text(encoding="utf-8")
    assert written == generate.contents(name), "run python -m tools.generate"


@pytest.mark.parametrize("stage", ["dialect", "fused"])
@pytest.mark.parametrize("make", [every_primitive, every_value])
def test_iree_opt_accepts_our_modules_and_we_read_what_it_prints(make, stage):
    text = fm.dump(make(), stage)
    done = iree_opt(text)
    assert done.returncode == 0, done.stderr
    assert read(done.stdout) == read(text)


def module_with(line):
    arguments = "%v: tensor<4xf32>, %w: tensor<5xf32>, %i: tensor<4xi32>, %s: tensor<f32>"
    line = line.replace("V", "tensor<4xf32>").replace("I", "tensor<4xi32>")
    return f"func.func @main({arguments}) {{\n  %0 = {line}\n  return\n}}"


PAD = "{low = [0], high = [0], interior = [0]}"
AGAINST_IRDL = [
    '"fusion.frobnicate"(%v) : (V) -> V',
    '"fusion.add"(%v) : (V) -> V',
    '"fusion.add"(%v, %w) : (V, tensor<5xf32>) -> V',
    '"fusion.add"(%v, %i) : (V, I) -> V',
    '"fusion.neg"(%v) : (V) -> I',
    '"fusion.lt"(%v, %v) : (V, V) -> i1',
    '"fusion.scan"(%v) {axis = 0} : (V) -> V',
    '"fusion.scan"(%v) {axis = 0, kind = "mean"} : (V) -> V',
    '"fusion.scan"(%v) {axis = "0", kind = "sum"} : (V) -> V',
    '"fusion.sort"(%v) {axis = 0, descending = true} : (V) -> V',
    '"fusion.iota"() {length = "4", dtype = i32} : () -> I',
    '"fusion.iota"() {length = 4, dtype = f32} : () -> V',
    '"fusion.constant"() {value = 1.0 : f32} : () -> tensor<f32>',
    '"fusion.constant"() {value = dense<1.0> : tensor<f32>} : () -> V',
    f'"fusion.pad"(%v, %v) {PAD} : (V, V) -> V',
    '"fusion.neg"(%v) ({}) : (V) -> V',
]
AGAINST_THE_VERIFIER = [
    '"fusion.exp"(%i) : (I) -> I',
    '"fusion.reshape"(%v) {shape = [5]} : (V) -> tensor<5xf32>',
    '"fusion.slice"(%w) {starts = [2], shape = [4], steps = [1]} : (tensor<5xf32>) -> V',
    '"fusion.iota"() {length = #fusion.expr<"n">, dtype = i32} : () -> tensor<?xi32>',
    '"fusion.iota"() {length = #fusion.expr<"n +">, dtype = i32} : () -> I',
    '"fusion.cast"(%v) {dtype = i7} : (V) -> tensor<4xi7>',
    '"fusion.neg"(%v) {extra} : (V) -> V',
    '"fusion.neg"(%0) : (V) -> V',
    '"fusion.neg"(%v : (V) -> V',
    "arith.addf %v, %v : V",
    "call @absent(%v) : (V) -> V",
]


def test_the_frame_of_the_malformed_cases_is_sound():
    text = module_with(f'"fusion.pad"(%v, %s) {PAD} : (V, tensor<f32>) -> V')
    assert iree_opt(text).returncode == 0
    assert len(read(text).operations) == 1


@pytest.mark.parametrize("line", AGAINST_IRDL)
def test_iree_opt_rejects(line):
    done = iree_opt(module_with(line))
    assert done.returncode == 1
    assert "<stdin>:2:" in done.stderr


@pytest.mark.parametrize("line", AGAINST_IRDL + AGAINST_THE_VERIFIER)
def test_the_verifier_rejects_briefly_and_names_the_line(line):
    with pytest.raises(fm.FormatError, match="<text>:2") as caught:
        read(module_with(line))
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("module attributes {a = " + "[" * 100_000, "nest deeper"),
        ("func.func @main() {\n call @main() : () -> ()\n return\n}", "recursive"),
        ("func.func @other() {\n return\n}", "no function @main"),
        ('func.func @main() {\n "\\FF"() : () -> ()\n return\n}', "not UTF-8"),
        ('func.func @main() attributes {a = loc("b")} {\n return\n}', "unknown kind"),
        ("func.func private @main()", "one block"),
        ("module @a {}\nmodule @b {}", "only functions"),
    ],
    ids=range(7),
)
def test_modules_that_are_no_graph(text, cause):
    with pytest.raises(fm.FormatError, match=cause):
        read(text)
