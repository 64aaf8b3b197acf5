"""Chains that compute shapes, with symbolic sizes, against the `onnx` package's own evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import fusion_mlir as fm
from tests.onnx.models import load, model, run_together
from tests.reference import evaluate
from tests.tiers import tiered

# Every body may use these.
PRELUDE = """
    zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()   first = Constant<value_ints = [0]>()
    second = Constant<value_ints = [1]>()  back = Constant<value_ints = [-1]>()
    end = Constant<value_ints = [9223372036854775807]>()
    shape = Shape(x)  rows = Gather(shape, zero)  columns = Gather(shape, one)
    row_list = Unsqueeze(rows, first)  column_list = Unsqueeze(columns, first)
"""
IMAGE = "axes = Constant<value_ints = [0, 1]>()  image = Unsqueeze(x, axes)"

# Each body, of `x: float[n, m]`, and the shape that it must be known to give.
CHAINS = {
    "reshape": ("s = Concat<axis = 0>(column_list, back)  y = Reshape(x, s)", "m, n"),
    "copied axis": ("s = Constant<value_ints = [0, 1, -1]>()  y = Reshape(x, s)", "n, 1, m"),
    "product": ("p = ReduceProd(shape)  y = Reshape(x, p)", "m*n"),
    "expand as TorchScript writes it": (
        """s = Concat<axis = 0>(column_list, back, back)  rank = Shape(s)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)  minus = Mul(ones, back)
        kept = Equal(s, minus)  t = Where(kept, ones, s)  y = Expand(x, t)""",
        "m, n, m",
    ),
    "range": ("r = Range(one, columns, two)  y = Cast<to = 1>(r)", "floordiv(m, 2)"),
    "float range": (
        """a = CastLike(zero, x)  b = CastLike(columns, x)  c = CastLike(one, x)
        y = Range(a, b, c)""",
        "m",
    ),
    "a size as data": ("f = Cast<to = 1>(columns)  r = Sqrt(f)  y = Div(x, r)", "n, m"),
    "a shape as data": ("y = Cast<to = 1>(shape)", "2"),
    "rotated": (
        """a = Slice(x, second, end, second)  b = Slice(x, first, second, second)
        y = Concat<axis = 1>(a, b)""",
        "n, m",
    ),
    "reversed": ("low = Neg(end)  y = Slice(x, back, low, second, back)", "n, m"),
    "at most three": (
        "k = Constant<value_ints = [3]>()  y = Slice(x, first, k, second)",
        "n, min(3, m)",
    ),
    "table of positions": (
        """t = Constant<value_floats = [1., 2., 3., 5., 8., 13., 21., 34., 55.]>()
        p = Slice(t, first, column_list)  y = Add(x, p)""",
        "n, m",
    ),
    "last column": ("k = Sub(columns, one)  y = Gather<axis = 1>(x, k)", "n"),
    "halved through floats": (
        """f = Cast<to = 1>(column_list)  h = Constant<value_float = 0.5>()  g = Mul(f, h)
        c = Ceil(g)  k = Cast<to = 7>(c)  y = Slice(x, first, k, second)""",
        "n, floordiv(m + 1, 2)",
    ),
    "second chunk as TorchScript writes it": (
        """more = Add(column_list, one)  half = Div(more, two)  both = Mul(half, two)
        y = Slice(x, half, both, second)""",
        "n, -floordiv(m + 1, 2) + m",
    ),
    "floor division as TorchScript writes it": (
        """q = Div(columns, two)  a = Less(columns, zero)  b = Less(two, zero)  signs = Xor(a, b)
        r = Mod(columns, two)  whole = Equal(r, zero)  rest = Not(whole)  low = And(signs, rest)
        p = Sub(q, one)  k = Where(low, p, q)  e = Unsqueeze(k, first)
        y = Slice(x, first, e, second)""",
        "n, floordiv(m, 2)",
    ),
    "padded to even": (
        """r = Mod(column_list, two)  p = Concat<axis = 0>(first, first, first, r)
        y = Pad(x, p)""",
        "n, -2*floordiv(m, 2) + 2*m",
    ),
    "causal mask": (
        """s = Concat<axis = 0>(column_list, column_list)
        ones = ConstantOfShape<value = float[1] {1}>(s)  t = Trilu(ones)  y = MatMul(x, t)""",
        "n, m",
    ),
    "branch": (
        """rank = Size(shape)  flat = Equal(rank, one)
        y = If(flat) <then_branch = a () => (float[] u) { u = Det(x) },
                      else_branch = b () => (float[] v) { v = Transpose(x) }>""",
        "m, n",
    ),
    "loop": (
        """go = Equal(one, one)
        y = Loop(two, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
            d = Identity(c)  t = Mul(s, x) }>""",
        "n, m",
    ),
    "upsampled": (
        IMAGE + ' s = Constant<value_floats = [1., 1., 2., 1.5]>()'
        ' y = Resize<mode = "linear">(image, , s)',
        "1, 1, 2*n, floordiv(3*m, 2)",
    ),
    "resized to the transpose": (
        IMAGE + " s = Concat<axis = 0>(second, second, column_list, row_list)"
        " y = Resize(image, , , s)",
        "1, 1, m, n",
    ),
    "a range as long as a convolution's result": (
        IMAGE + """ w = Constant<value = float[1, 1, 1, 2] {1., 2.}>()  c = Conv(image, w)
        s = Shape<start = 3>(c)  k = Squeeze(s)  r = Range(zero, k, one)  y = Cast<to = 1>(r)""",
        "m - 1",
    ),
    "pooled": (
        IMAGE + " y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1],"
        " strides = [2, 2]>(image)",
        "1, 1, floordiv(n + 1, 2), floordiv(m + 1, 2)",
    ),
}  # fmt: skip


def chain(body):
    return model(f"g (float[n, m] x) => (float[] y) {{ {PRELUDE} {body} }}")


@pytest.mark.parametrize("name", CHAINS)
def test_shape_is_resolved(name):
    body, shape = CHAINS[name]
    assert str(load(chain(body)).outputs["y"]) == f"float32[{shape}]"


def interpreted(jobs):
    return [evaluate(*job).values() for job in jobs]


@pytest.mark.parametrize("run", tiered([interpreted], [run_together]))
def test_values(run):
    models = {name: chain(body) for name, (body, _) in CHAINS.items()}
    graphs = [load(proto) for proto in models.values()]
    for shape in (3, 7), (4, 2):
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        results = run([(graph, feeds) for graph in graphs])
        for (name, proto), [got] in zip(models.items(), results, strict=True):
            [wanted] = ReferenceEvaluator(proto).run(None, feeds)
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, err_msg=name, strict=True)


def test_a_length_beyond_the_table_is_refused_at_the_call():
    artifact = fm.compile(load(chain(CHAINS["table of positions"][0])), targets=["cpu-host"])
    with pytest.raises(ValueError, match="m <= 9"):
        artifact.run({"x": np.zeros((1, 10), np.float32)})


@pytest.mark.parametrize(
    "body",
    [
        """c = Equal(rows, two)
        y = If(c) <then_branch = a () => (float[] u) { u = Neg(x) },
                   else_branch = b () => (float[] v) { v = Unsqueeze(x, first) }>""",
        "y = Slice(x, first, row_list, first, row_list)",
    ],
)
def test_what_depends_on_a_symbol_asks_for_its_value(body):
    with pytest.raises(fm.FormatError, match=r"depends on the size n; fix that with shapes="):
        load(chain(body))
    [wanted] = ReferenceEvaluator(chain(body)).run(None, {"x": np.ones((10, 3), np.float32)})
    assert load(chain(body), shapes={"x": (10, 3)}).outputs["y"].shape == wanted.shape


@pytest.mark.parametrize(
    ("options", "scale", "length", "wanted"),
    [
        ('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', 0.2, 30, 5),
        ('mode = "linear"', 1.2, 4, 1),
    ],
)
def test_resizing_steps_as_in_pytorch(options, scale, length, wanted):
    text = f"""g (float[{length}] x) => (float[] y) {{
        s = Constant<value_floats = [{scale}]>()  y = Resize<{options}>(x, , s) }}"""
    x = np.arange(length, dtype=np.float32)
    np.testing.assert_array_equal(evaluate(load(model(text)), {"x": x})["y"], x[::wanted])


def test_an_artifact_keeps_the_names_of_nodes(tmp_path):
    proto = model("g (float[3] x, int64[1] i) => (float[] y) { y = Gather(x, i) }")
    proto.graph.node[0].name = "/words/Gather"
    fm.compile(load(proto), targets=["cpu-host"]).save(tmp_path / "words.fusion")
    with pytest.raises(IndexError, match="node '/words/Gather'"):
        fm.load(tmp_path / "words.fusion")(np.ones(3, np.float32), np.array([3]))


def test_a_cache_may_be_empty():
    text = """g (float[past] cache, float[n] x) => (float[] y) {
        back = Constant<value_ints = [-1]>()  first = Constant<value_ints = [0]>()
        all = Concat<axis = 0>(cache, x)  y = Slice(all, first, back) }"""
    artifact = fm.compile(load(model(text)), targets=["cpu-host"])
    assert artifact.run({"cache": np.float32([]), "x": np.float32([1, 2])})["y"].tolist() == [1]


def test_indices_wrap_once_and_are_checked():
    text = """g (float[n, 2] x, int64[k] i, int64[k, 2] j) => (float[] y, float[] z) {
        y = Gather(x, i)  z = GatherND(x, j) }"""
    artifact = fm.compile(load(model(text)), targets=["cpu-host"])
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    good = {"x": x, "i": np.array([-3]), "j": np.array([[-1, -2]])}
    assert [y.tolist() for y in artifact.run(good).values()] == [[[0, 1]], [4]]
    for bad in ({"i": np.array([-4])}, {"i": np.array([3])}, {"j": np.array([[0, 2]])}):
        with pytest.raises(IndexError):
            artifact.run(good | bad)


def test_exported_layers_fuse():
    text = """g (float[b, 4, n, 32] q, float[b, 4, n, 32] k, float[b, 1, 1, n] mask)
        => (float[] y) {
        zero = Constant<value_float = 0.>()  two = Constant<value_float = 2.>()
        turned = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, turned)
        masked = Add(scores, mask)  weights = Softmax(masked)
        bad = IsNaN(weights)  clean = Where(bad, zero, weights)  mixed = MatMul(clean, k)
        mean = ReduceMean<axes = [-1]>(mixed)  centred = Sub(mixed, mean)
        squares = Pow(centred, two)  variance = ReduceMean<axes = [-1]>(squares)
        deviation = Sqrt(variance)  normal = Div(centred, deviation)
        error = Erf(normal)  y = Mul(normal, error) }"""
    kernels = fm.explain(load(model(text, opset=14))).kernels
    assert [kernel.schedule for kernel in kernels] == ["attention", "row_reduction"]
