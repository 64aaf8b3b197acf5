"""Generated programs that write their arguments, against plain NumPy."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.values import constant
from fusion_mlir.passes.narrow_writes import narrow_writes
from tests.reference import evaluate
from tests.writes.programs import LAYOUTS, arguments, function_of, in_layout, statements

SHAPES = [(37,), (6, 9), (4, 5, 6), (300, 256), (70_000,)]


def touched(graph, inputs):
    """The elements that the stores and scatters of `x` write, by running them on a mask."""
    [(_, final)], chain = graph.writes, []
    while (op := final.defining_op) and op.name in ("store", "scatter", "reshape"):
        chain.append(op)
        final = op.inputs[0]
    if final is not dict(graph.parameters)["x"]:
        return np.ones(final.size, bool)
    marks = constant(0, final.dtype).broadcast_to(final.shape)
    for op in reversed(chain):
        operands = list(op.inputs)
        if op.name != "reshape":
            position = 2 if op.name == "scatter" else 1
            operands[position] = constant(1, final.dtype).broadcast_to(operands[position].shape)
        [marks] = op.with_inputs((marks, *operands[1:])).outputs
    marking = Graph(
        graph.parameters, graph.weights, tuple(toposort([marks])[0]), (("marks", marks),)
    )
    return evaluate(marking, inputs)["marks"].ravel() != 0


def check_narrowing(seed):
    shape = SHAPES[seed % len(SHAPES)]
    lines, marking = statements(seed, shape, may_reshape=True)
    x, i, m = arguments(seed, shape, np.int64)
    module = {"main": fm.record(function_of(lines), x, i, m)}
    narrow_writes(module, targets.Options(targets.AVX2))
    inputs = {"x": x.copy(), "i": i, "m": m}
    found, total = evaluate(module["main"], inputs), function_of(lines)(x, i, m)
    assert found["out0"] == total and np.array_equal(found["x"], x), lines
    function_of(marking)(marks := np.zeros(shape, bool), i, m)
    assert np.array_equal(touched(module["main"], inputs), marks.ravel()), lines


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2, 3))]
)
def test_the_stores_touch_exactly_what_the_program_writes(first):
    for seed in range(150 * first, 150 * (first + 1)):
        check_narrowing(seed)


def check_compiled(seeds, device, *, may_reshape=False, **options):
    """One artifact for several programs, each on an array of its own."""
    cases = [
        (seed, SHAPES[seed % len(SHAPES)], ("int32", "int64", "int16")[seed % 3]) for seed in seeds
    ]
    sources = [statements(seed, shape, may_reshape=may_reshape)[0] for seed, shape, _ in cases]
    functions = list(map(function_of, sources))

    def together(*each):
        return [function(*given) for function, given in zip(functions, each, strict=True)]

    given = [arguments(*case) for case in cases]
    expected = [(x.copy(), i, m) for x, i, m in given]
    totals = together(*expected)
    model = fm.compile(fm.record(together, *given), device, **options)
    for layout in (*LAYOUTS, "tensor"):
        place = (lambda x: fm.asarray(x, device=device)) if layout == "tensor" else None
        placed = [(place(x) if place else in_layout(x, layout), i, m) for x, i, m in given]
        found = model(*placed)
        for n, lines in enumerate(sources):
            assert np.array_equal(placed[n][0], expected[n][0]), (layout, lines)
            assert np.asarray(found[n]) == totals[n], (layout, lines)


@pytest.mark.thorough
def test_artifacts_write_as_numpy_does_in_every_layout():
    check_compiled(range(10), "cpu", may_reshape=True)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"portable": True}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("device", fm.devices())
def test_on_every_device_and_path(device, options):
    first = 100 + 10 * len(str((device, options)))
    check_compiled(
        range(first, first + (4 if options else 10)), device, may_reshape=True, **options
    )


@pytest.mark.parametrize(
    "seed", [3, 8, *(pytest.param(n, marks=pytest.mark.thorough) for n in (13, 14, 18))]
)
def test_tensors_are_written_as_arrays_are(seed):
    shape = SHAPES[seed % len(SHAPES)]
    function = function_of(statements(seed, shape, may_reshape=True)[0])
    x, i, m = arguments(seed, shape, np.int64)
    eager, jitted = fm.asarray(x), fm.asarray(x)
    before = eager.copy(), jitted.copy(), x.copy()
    compiled = fm.jit(function)
    for _ in range(2):
        total = function(x, i, m)
        assert function(eager, fm.asarray(i), fm.asarray(m)) == total == compiled(jitted, i, m)
        assert np.array_equal(eager, x) and np.array_equal(jitted, x)
    assert np.array_equal(before[0], before[2]) and np.array_equal(before[1], before[2])
