"""The kernels and schedules of `fused` text are verified, and then honoured."""

import re

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.cli.main import main
from fusion_mlir.kernels import schedules
from tests.dialect.samples import every_primitive
from tests.writes.programs import arguments, function_of, statements

RNG = np.random.default_rng(0)
X, W = RNG.random((40, 24), np.float32), RNG.random((24, 32), np.float32)


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "edited.mlir").write_text(text)
        return fm.load_graph(tmp_path / "edited.mlir", **options)

    return load


def normalise(x):
    return x / (x * x).sum(axis=-1, keepdims=True)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def many_kernels(x):
    y = x @ W
    return (
        np.maximum(y, 1).T + 1,
        normalise(y),
        x.var(0),
        x.sum(),
        np.cumsum(x, 1),
        np.sort(x),
        x[np.argmax(x, 0)],
    )


def schedules_of(graph, **options):
    return [kernel.schedule for kernel in fm.explain(graph, **options).kernels]


def line_of(text, fragment):
    return text[: text.index(fragment)].count("\n") + 1


def unedited_graphs():
    yield every_primitive()
    yield fm.record(many_kernels, fm.TensorSpec(("n", 24), "float32"))
    yield fm.record(lambda q: softmax(q @ q.T) @ q, fm.TensorSpec((256, 32), "float32"))
    for seed in range(6):
        function = function_of(statements(seed, (6, 9), may_reshape=True)[0])
        yield fm.record(function, *arguments(seed, (6, 9), np.int32))


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"target": "cuda"}], ids=str)
def test_unedited_text_keeps_its_kernels(load, options):
    for graph in unedited_graphs():
        text = fm.dump(graph, "fused", **options)
        again = fm.dump(load(text, constants=graph.constants), target=options.get("target", "cpu"))
        calls = [re.findall(r"call @(\w+)", each) for each in (text, again)]
        assert sorted(calls[0]) == sorted(calls[1])


@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(d, marks=pytest.mark.thorough) for d in fm.devices()[1:])]
)
@pytest.mark.parametrize(
    "swaps",
    [
        {"row_reduction": "column_reduction", "column_reduction": "row_reduction"}
        | {"transpose": "map", "contraction": "row_reduction"},
        pytest.param(
            {"contraction": "column_reduction", "scan": "portable"}, marks=pytest.mark.thorough
        ),
    ],
    ids=["other", "portable"],
)
def test_another_schedule_that_fits_is_used(load, swaps, device, tmp_path):
    graph = fm.record(many_kernels, X)
    text = fm.dump(graph, "fused", device)
    text = re.sub(r'schedule = "(\w+)"', lambda m: f'schedule = "{swaps.get(m[1], m[1])}"', text)
    load(text, constants=graph.constants).save(tmp_path / "edited.json")
    edited = fm.load_graph(tmp_path / "edited.json")
    wanted = {swaps.get(name, name) for name in schedules_of(graph, target=device)}
    assert set(schedules_of(edited, target=device)) == wanted
    assert fm.dump(edited, "lowered", device) != fm.dump(graph, "lowered", device)
    for found, expected in zip(fm.compile(edited, device)(X), many_kernels(X), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


BY_HAND = """
!X = tensor<40x24xf32>
!R = tensor<40x1xf32>
func.func @main(%x: !X) -> !X {
  %0 = "fusion.exp"(%x) : (!X) -> !X
  %1 = call @rows(%0) : (!X) -> !X
  %2 = call @helper(%1) : (!X) -> !X
  return %2 : !X
}
func.func private @helper(%x: !X) -> !X {
  %0 = "fusion.neg"(%x) : (!X) -> !X
  return %0 : !X
}
func.func private @rows(%x: !X) -> !X attributes {schedule = "row_reduction"} {
  %0 = "fusion.reduce"(%x) {axes = [1], kind = "sum"} : (!X) -> !R
  %1 = "fusion.broadcast"(%0) {shape = [40, 24]} : (!R) -> !X
  %2 = "fusion.div"(%x, %1) : (!X, !X) -> !X
  return %2 : !X
}
"""


def test_a_kernel_by_hand_gets_its_loop_nest_and_the_rest_is_fused_around_it(load):
    graph = load(BY_HAND)
    assert schedules_of(graph) == ["map", "row_reduction", "map"]
    assert len(schedules_of(graph, portable=True)) == 1
    expected = -np.exp(X) / np.exp(X).sum(1, keepdims=True)
    np.testing.assert_allclose(fm.compile(graph, "cpu-host")(X), expected, rtol=1e-5)


def test_operations_that_cannot_share_a_kernel_are_refused(load):
    both = (
        '%a = "fusion.scan"(%x) {axis = 0, kind = "sum"} : (!X) -> !X\n  %0 = "fusion.reduce"(%a)'
    )
    with pytest.raises(fm.FormatError, match=r"(?s)cannot be one kernel.*@rows at .*:14$"):
        load(BY_HAND.replace('%0 = "fusion.reduce"(%x)', both))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *(
            ('"row_reduction"', f'"{name}"', f"schedule '{name}'")
            for name in schedules.NAMES
            if name not in ("row_reduction", "column_reduction", "portable")
        ),
        ('"row_reduction"', '"fastest"', "no schedule 'fastest'; use one of map"),
        ('"row_reduction"', "7", "no schedule 7"),
        ("reduced = [1]", "reduced = [0]", "do not match the reduce"),
        ("reduced = [1]", "reduced = []", "do not match the reduce"),
        ("reduced = [1]", "reduced = [2]", "distinct axes"),
        ("reduced = [1]", 'reduced = "1"', "distinct axes"),
        ("layout0 = [0, 1]", "layout0 = [1, 0]", "not read once for each row"),
        ("layout0 = [0, 1]", "layout0 = [0]", "do not cover"),
        ("domain = [40, 24]", "domain = [41, 24]", "do not cover"),
        ("domain = [40, 24]", 'domain = ["a"]', "sizes of the loops"),
        ("domain = [40, 24]", "in_place = true, domain = [40, 24]", "is in_place"),
        ("axes = [1], kind", "axes = [1], bad = 1, kind", "takes the attributes"),
    ],
)
def test_a_misfit_is_an_error_with_its_line(load, old, new, message):
    text = fm.dump(normalise, X)
    assert old in text
    with pytest.raises(fm.FormatError, match=message) as caught:
        load(text.replace(old, new))
    if "attributes" not in message:
        assert str(caught.value).endswith(f"edited.mlir:{line_of(text, 'func.func private')}")


def test_kernels_that_do_not_suit_another_target_or_size_are_fused_afresh(load):
    graph = fm.record(lambda x: np.cumprod(x), fm.TensorSpec(("n",), "float32"))
    loaded = load(fm.dump(graph))
    assert schedules_of(loaded, target="vulkan") == schedules_of(graph, target="vulkan")
    assert schedules_of(load(fm.dump(graph), shapes={"x": (1,)})) == ["map"]
    assert targets.host_cpu().name in fm.dump(graph)


def test_a_checked_index_in_a_given_kernel_is_still_checked(load):
    graph = load(fm.dump(lambda x, i: x[i] + 1, X, np.zeros(3, np.int64)))
    model = fm.compile(graph, "cpu-host")
    assert np.array_equal(model(X, np.array([0, -1, 2])), X[[0, -1, 2]] + 1)
    with pytest.raises(IndexError):
        model(X, np.array([0, 40, 2]))


def test_an_error_from_data_survives_the_text(load):
    model = fm.compile(
        load(fm.dump(lambda x, y: x**y, np.ones(3, int), np.ones(3, int))), "cpu-host"
    )
    assert model(np.arange(3), np.full(3, 2)).tolist() == [0, 1, 4]
    with pytest.raises(ValueError, match="negative"):
        model(np.arange(3), np.full(3, -2))


def test_the_kernels_stage_shows_loops_terms_and_buffers():
    text = fm.dump(normalise, X, stage="kernels")
    for line in (
        "%out0 = @row_reduction0(%x)",
        "parallel i0 < 40",
        "reduction r0 < 24",
        "reduce.sum(",
    ):
        assert line in text


def test_a_misspelt_pass_is_answered_with_the_nearest(capsys):
    assert main(["opt", "-", "--pass", "simplfy"]) != 0
    assert "there is no 'simplfy' among simplify," in capsys.readouterr().err


@pytest.mark.parametrize("command", ["dump", "opt"])
def test_the_module_and_the_time_are_printed_after_each_pass(command, tmp_path, capsys):
    (path := tmp_path / "model.mlir").write_text(fm.dump(normalise, X, stage="dialect"))
    passes = ["--pass", "cse", "--pass", "fuse"] if command == "opt" else []
    assert main([command, str(path), *passes]) == 0
    plain = capsys.readouterr()
    assert main([command, str(path), *passes, "--print-ir-after-all"]) == 0
    printed = capsys.readouterr()
    names = re.findall(r"IR Dump After (\S+) \(\d+\.\d+ ms\)", printed.err)
    assert printed.out == plain.out and names.index("cse") < names.index("fuse")
    assert printed.err.count("func.func @main") == len(names)
