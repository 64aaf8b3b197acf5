"""If, Loop, Scan and the recurrent layers at free lengths, against ONNX Runtime."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests import reference
from tests.onnx.models import load, model
from tests.tiers import tiered

runtime = pytest.importorskip("onnxruntime")

PRELUDE = """
zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  three = Constant<value_int = 3>()
first = Constant<value_ints = [0]>()  second = Constant<value_ints = [1]>()
most = Constant<value_int = 9223372036854775807>()  half = Constant<value_float = 0.5>()
yes = Equal(one, one)  shape = Shape(x)  n = Gather(shape, zero)
sums = ReduceSum<keepdims = 0>(x, first)  total = ReduceSum<keepdims = 0>(x)
is_positive = Greater(total, half)
"""


def loop(operands, step, outputs="y, z", given="float[] t, float[] o"):
    """A Loop that carries `s` to `t`, and whose scan output is `o`."""
    return (
        f"{outputs} = Loop({operands}) <body = b (int64 i, bool c, float[] s) => (bool d, {given})"
        f" {{ {step} }}>"
    )


def branch(output, condition, then, otherwise):
    """An If whose branches give `u` and `v`."""
    return (
        f"{output} = If({condition}) <then_branch = p () => (float[] u) {{ {then} }},"
        f" else_branch = q () => (float[] v) {{ {otherwise} }}>"
    )


STEP = "r = Gather(x, i)  h = Mul(s, half)  t = Add(h, r)  o = Tanh(t)"
HALVE = "t = Mul(s, half)  o = Neg(t)  a = Abs(t)  m = ReduceMax<keepdims = 0>(a)"
GO_ON, Z = " d = Identity(c)", " z = Identity(x)"
# Each has the inputs `x` and `k`, and the outputs `y` and `z`.
CASES = {
    "if on data": branch("y", "is_positive", "u = Neg(x)", "v = CumSum(x, zero)") + Z,
    "if on a size": "e = Equal(n, three) " + branch("y", "e", "u = Neg(x)", "v = Abs(x)") + Z,
    "if of two shapes": branch(
        "y", "is_positive", "u = Concat<axis = 0>(x, x)", "v = Transpose(x)"
    ) + " z = Relu(y)",
    "if of a size from data": "e = Greater(x, half) " + branch(
        "y", "is_positive", "j = NonZero(e)  u = Cast<to = 1>(j)", "v = Identity(x)"
    ) + Z,
    "if that guards an index": "e = Less(k, n) " + branch(
        "y", "e", "u = Gather(x, k)", "v = Identity(sums)"
    ) + Z,
    "counted by a size": loop("n, yes, sums", STEP + GO_ON),
    "without a condition": loop("n, , sums", STEP + GO_ON),
    "a break, with no first condition": loop("n, , sums", HALVE + " d = Greater(m, half)"),
    "counted by data": "least = Min(k, n) " + loop("least, yes, sums", STEP + GO_ON),
    "slices by the index": loop(
        "n, yes, sums",
        """j = Unsqueeze(i, first)  l = Add(j, second)  o = Slice(x, j, l, first)
        p = Slice(x, first, l, first)  r = ReduceSum<keepdims = 0>(p, first)
        t = Add(s, r)""" + GO_ON,
    ),
    "while": loop("most, yes, sums", HALVE + " d = Greater(m, half)"),
    "while without a count": loop(", is_positive, sums", HALVE + " d = Greater(m, half)"),
    "while with a limit": loop("n, yes, sums", HALVE + " d = Greater(m, half)"),
    "while of many steps": "many = Constant<value_int = 3000>() " + loop(
        ", yes, sums", "t = Add(s, half)  o = Identity(s)  d = Less(i, many)"
    ),
    "while that ends before a bad index": "some = Less(zero, n) " + loop(
        "most, some, sums", STEP + " j = Add(i, one)  d = Less(j, n)"
    ),
    "branch on the index": loop(
        "n, yes, sums",
        "e = Greater(i, zero) "
        + branch("o", "e", "j = Sub(i, one)  u = Gather(x, j)", "v = Neg(s)")
        + " t = Add(s, o)" + GO_ON,
    ),
    "nested": loop(
        "n, yes, sums",
        """t = Loop(i, yes, s) <body = inner (int64 j, bool e, float[] u) => (bool f, float[] v) {
            f = Identity(e)  r = Gather(x, j)  h = Mul(u, half)  v = Add(h, r) }>
        o = Identity(t)""" + GO_ON,
    ),
    "a size from data in each step": loop(
        "n, yes, total",
        """r = Gather(x, i)  e = Greater(r, half)  p = Compress(r, e)
        o = ReduceSum<keepdims = 0>(p)  t = Add(s, o)""" + GO_ON,
    ),
    "a shape that grows": loop(
        "three, yes, sums", "t = Concat<axis = 0>(s, s)" + GO_ON, "y", "float[] t"
    ) + Z,
    "no step of a shape that grows": loop(
        "zero, yes, sums", "t = Concat<axis = 0>(s, s)  o = Neg(sums)" + GO_ON
    ),
    "appends rows": loop(
        "n, yes, x",
        "r = Gather(x, i)  o = Neg(r)  u = Unsqueeze(o, first)  t = Concat<axis = 0>(s, u, u)"
        + GO_ON,
    ),
    "appends columns, counted by data": """y, z = Loop(k, yes, x, total)
        <body = b (int64 i, bool c, float[] s, float[] a) => (bool d, float[] t, float[] e) {
            e = Mul(a, half)  u = Add(x, e)  v = Cast<to = 1>(s)
            t = Concat<axis = -1>(v, u)  d = Identity(c) }>""",
    "appends parts of a width from data": loop(
        "n, yes, x",
        """j = Unsqueeze(i, first)  l = Add(j, second)  r = Slice(x, j, l, first)
        w = Add(k, three)  e = Unsqueeze(w, first)  u = Slice(r, first, e, second)
        t = Concat<axis = 0>(s, u)""" + GO_ON, "y", "float[] t"
    ) + Z,
    "appends longer and longer parts": loop(
        "three, yes, x",
        "j = Unsqueeze(i, first)  u = Tile(sums, j)  a = Constant<value_ints = [-1, 2]>()"
        " r = Reshape(u, a)  t = Concat<axis = 0>(s, r)" + GO_ON, "y", "float[] t"
    ) + Z,
    "appends to what it reads": loop(
        "three, yes, sums",
        "o = ReduceSum(s)  t = Concat<axis = 0>(s, o)" + GO_ON,
    ),
    "a sequence": """empty = SequenceEmpty()
        all = Loop(three, yes, empty) <body = b (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) t) {
            f = Cast<to = 1>(i)  r = Mul(x, f)  t = SequenceInsert(s, r)  d = Identity(c) }>
        y = ConcatFromSequence<axis = 0>(all)""" + Z,
    "scan": """y, z = Scan(sums, x, x) <num_scan_inputs = 2, scan_input_directions = [0, 1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[] s, float[] a, float[] e) => (float[] t, float[] o) {
            h = Mul(s, half)  t = Add(h, a)  o = Mul(t, e) }>""",
    "scan of columns": """start = ReduceSum<keepdims = 0>(x, second)
        y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
        body = b (float[] s, float[] a) => (float[] t, float[] o) {
            t = Sub(a, s)  o = Identity(s) }>""",
}  # fmt: skip
UNROLLED = (
    "a shape that grows",
    "no step of a shape that grows",
    "appends longer and longer parts",
    "appends to what it reads",
    "a sequence",
)


def proto_of(body):
    return model(f"g (float[n, 2] x, int64 k) => (float[] y, float[] z) {{ {PRELUDE} {body} }}")


def session_of(proto):
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return runtime.InferenceSession(proto.SerializeToString(), options)


def feeds_of(length, k):
    x = np.random.default_rng([length, k]).integers(-3, 9, (length, 2)) * (-1) ** k
    return {"x": x.astype(np.float32), "k": np.array(k)}


def assert_agrees(run, proto, *calls):
    session = session_of(proto)
    for feeds in calls:
        for got, wanted in zip(run(feeds).values(), session.run(None, feeds), strict=True):
            if got.size or wanted.size:  # ONNX Runtime does not know the shape of no steps.
                np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


def interpreted(graph):
    return lambda feeds: reference.evaluate(graph, feeds)


def compiled(graph):
    return fm.compile(graph, "cpu-host").run


@pytest.mark.parametrize(
    ("name", "runner"),
    tiered(
        [(name, interpreted) for name in CASES if name != "while of many steps"],
        [(name, compiled) for name in CASES if name.startswith(("while of", "if of", "nested"))],
        [(name, compiled) for name in CASES],
    ),
)
def test_control(name, runner):
    graph = load(proto := proto_of(CASES[name]))
    assert any(op.is_control for op in graph.operations) == (name not in UNROLLED)
    calls = [feeds_of(3, 2), feeds_of(1, 0), feeds_of(6, 9), feeds_of(6, 4)]
    assert_agrees(runner(graph), proto, *calls, *[feeds_of(0, 0)] * (not name.startswith("scan")))


def test_an_index_out_of_range_names_its_node():
    run = compiled(load(proto_of(loop("k, yes, sums", STEP + GO_ON))))
    with pytest.raises(IndexError, match="Gather at node 0"):
        run(feeds_of(2, 3))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (branch("y", "is_positive", "u = Neg(x)", "v = Neg(sums)") + Z, "ranks.*depends on 'x'"),
        (branch("y", "total", "u = Neg(x)", "v = Abs(x)") + Z, "dtype of the condition"),
        (
            "e = Less(three, n) " + branch("y", "e", "u = Gather(x, three)", "v = Neg(sums)") + Z,
            "only for some sizes.*shapes=",
        ),
        (CASES["a shape that grows"].replace("three", "k"), r"changes from float32\[2\] to"),
        (CASES["a sequence"].replace("three", "n"), "other than a tensor.*depends on the size n"),
        (loop(", , sums", HALVE + GO_ON), "never ends"),
        (loop("n, yes, sums", "t = Cast<to = 11>(s)  o = Neg(s)" + GO_ON), "float32 to float64"),
        (loop("n, yes, sums", "t = Det(s)  o = Neg(s)" + GO_ON), "unsupported operators: Det"),
        (CASES["slices by the index"].replace("(x, j, l", "(x, first, l"), "may change from step"),
        (loop("n, yes, sums", GO_ON, "y", "float[] t").replace(", float[] t", "") + Z, "gives 1"),
    ],
)
def test_refusals(body, cause):
    with pytest.raises(fm.FormatError, match=cause):
        load(proto_of(body))


def layer(cell, options, *, has_lengths):
    """A model of one layer, whose weights and initial state are inputs, and feeds for it."""
    ways, gates = 1 + ("bidirectional" in options), {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]
    shapes = {
        "x": ("t", "n", 3),
        "w": (ways, gates * 8, 3),
        "r": (ways, gates * 8, 8),
        "b": (ways, gates * 16),
        "h": (ways, "n", 8),
        **({"c": (ways, "n", 8), "p": (ways, 24)} if cell == "LSTM" else {}),
    }
    declared = [f"float[{', '.join(map(str, shape))}] {name}" for name, shape in shapes.items()]
    operands, results = [*shapes], ["y", "last", "memory"][: 2 + (cell == "LSTM")]
    operands.insert(4, "lengths" * has_lengths)
    proto = model(
        f"""g ({", ".join(declared)}, int32[n] lengths) => (float[] {", float[] ".join(results)}) {{
            {", ".join(results)} = {cell}<hidden_size = 8{options}>({", ".join(operands)}) }}"""
    )

    def feeds(t, n):
        rng = np.random.default_rng(0)
        found = {"lengths": rng.integers(1, t + 1, n, np.int32)}
        for name, shape in shapes.items():
            sizes = [{"t": t, "n": n}.get(size, size) for size in shape]
            found[name] = rng.uniform(-0.5, 0.5, sizes).astype(np.float32)
        return found

    return proto, feeds


BOTH, BACK = ', direction = "bidirectional"', ', direction = "reverse"'
LAYERS = [
    ("LSTM", BOTH, True),
    ("LSTM", "", False),
    ("GRU", BACK, False),
    ("GRU", ", linear_before_reset = 1", True),
    ("RNN", BOTH, False),
]


@pytest.mark.parametrize(("cell", "options", "has_lengths"), LAYERS)
def test_recurrent_layers(cell, options, has_lengths):
    proto, feeds = layer(cell, options, has_lengths=has_lengths)
    assert_agrees(interpreted(load(proto)), proto, feeds(1, 1), feeds(7, 3))


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_input_is_refused(length):
    proto, feeds = layer("RNN", "", has_lengths=True)
    reverse = model("g (float[t, n, 3] x, int64[n] l) => (float[] y) { y = ReverseSequence(x, l) }")
    given = feeds(3, 2) | {"lengths": np.int32([3, length]), "l": np.int64([3, length])}
    for graph in load(proto), load(reverse):
        with pytest.raises(ValueError, match="sequence_lens must lie between 0 and"):
            reference.evaluate(graph, {name: given[name] for name in graph.inputs})


@pytest.mark.parametrize(
    ("cell", "options", "has_lengths"), tiered([LAYERS[2]], LAYERS[:1], LAYERS)
)
def test_a_layer_with_packed_weights_runs_at_any_length_and_batch(cell, options, has_lengths):
    proto, feeds = layer(cell, options, has_lengths=has_lengths)
    weights = {name: feeds(1, 1)[name] for name in "wrb"}
    graph = load(proto, constants=weights)
    report = fm.explain(graph)
    assert report.preparation
    assert not any(
        "permute" in x.operations and "matmul" not in x.operations and x.enclosing
        for x in report.kernels
    )
    run = compiled(graph)
    calls = [feeds(t, n) | weights for t, n in ((1, 1), (300, 2), (5, 3), (4, 8), (2, 4000))]
    assert_agrees(lambda given: run({name: given[name] for name in graph.inputs}), proto, *calls)
