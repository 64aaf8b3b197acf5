"""The arguments, results and errors of np.linalg and scipy.linalg, against those libraries."""

import warnings

import numpy as np
import pytest
import scipy.linalg
from numpy import linalg

import fusion_mlir as fm
from tests.complex.lowered import interpreted, interpreting
from tests.linalg.problems import adjoint, check_svd, normal
from tests.tiers import exhaustive, thorough, tiered


def definite(a):
    return a @ adjoint(a) + np.eye(a.shape[-1], dtype=a.dtype)


def rank_two(a):
    return a[..., :2] @ a[..., :2, :]


def rebuilt_svd(a, **options):
    result = linalg.svd(a, **options)
    count = result.S.shape[-1]
    product = result.U[..., :count] * result.S[..., None, :] @ result.Vh[..., :count, :]
    return product, result.S, result.U * 0, result.Vh * 0


def rebuilt_eigh(a, triangle):
    result = linalg.eigh(a, triangle)
    vectors = result.eigenvectors
    return result.eigenvalues, vectors * result.eigenvalues[..., None, :] @ adjoint(vectors)


# A function, and the shapes of its arguments.
CASES = {
    "solve vector": (linalg.solve, (2, 3, 3), (3,)),
    "solve broadcast": (linalg.solve, (2, 1, 3, 3), (3, 3, 2)),
    "solve one for all": (linalg.solve, (3, 3), (2, 2, 3, 2)),
    "solve nothing": (linalg.solve, (2, 0, 0), (2, 0, 2)),
    "solve no side": (linalg.solve, (2, 2), (2, 0)),
    "inv": (linalg.inv, (2, 3, 3)),
    "tensorsolve": (lambda a, b: linalg.tensorsolve(a, b, axes=[0]), (4, 2, 2), (2, 2)),
    "tensorinv": (lambda a: linalg.tensorinv(a, 1), (4, 2, 2)),
    "matrix_power": (lambda a: linalg.matrix_power(a, -3), (3, 3)),
    "det": (linalg.det, (4, 5, 5)),
    "det empty": (lambda a: (linalg.det(a), linalg.slogdet(a)), (2, 0, 0)),
    "det singular": (lambda a: (linalg.det(a * 0), linalg.slogdet(a * 0)), (3, 3)),
    "slogdet": (linalg.slogdet, (4, 3, 3)),
    "cholesky": (lambda a: linalg.cholesky(definite(a) + np.triu(a, 1)), (2, 3, 3)),
    "cholesky upper": (lambda a: linalg.cholesky(definite(a) + np.tril(a, -1), upper=True), (3, 3)),
    **{
        f"qr {mode} {shape}": (lambda a, mode=mode: linalg.qr(a, mode), shape)
        for mode in ("reduced", "complete", "r", "raw")
        for shape in ((2, 4, 2), (2, 3), (0, 2))
    },
    "eigh lower": (lambda a: rebuilt_eigh(a, "L"), (3, 3)),
    "eigh upper": (lambda a: rebuilt_eigh(a, "U"), (2, 2, 2)),
    "eigvalsh": (linalg.eigvalsh, (3, 3)),
    "eigh empty": (linalg.eigh, (2, 0, 0)),
    "svd full": (rebuilt_svd, (2, 4)),
    "svd reduced": (lambda a: rebuilt_svd(a, full_matrices=False), (2, 3, 2)),
    "svd hermitian": (lambda a: rebuilt_svd(a + adjoint(a), hermitian=True), (2, 2)),
    "svd empty": (linalg.svd, (3, 0)),
    "svdvals": (linalg.svdvals, (3, 2)),
    "pinv": (lambda a: linalg.pinv(rank_two(a), 1e-5), (4, 3)),
    "pinv limits": (lambda a: linalg.pinv(a, rtol=np.array([0, 0.99])), (2, 2, 3)),
    "pinv empty": (linalg.pinv, (0, 2)),
    "matrix_rank": (lambda a: linalg.matrix_rank(rank_two(a), rtol=1e-5), (4, 3)),
    "matrix_rank default": (lambda a: linalg.matrix_rank(a * np.arange(2, dtype="f4")), (2, 3, 2)),
    "lstsq tall": (linalg.lstsq, (5, 2), (5, 3)),
    "lstsq wide": (linalg.lstsq, (2, 3), (2,)),
    "lstsq deficient": (lambda a, b: linalg.lstsq(rank_two(a), b, 1e-5), (5, 3), (5,)),
    "lstsq rcond of 1": (lambda a, b: linalg.lstsq(a, b, rcond=1), (5, 2), (5,)),
    "lstsq rcond of 0": (lambda a, b: linalg.lstsq(a * [1, 1e-20], b, 0)[2], (5, 2), (5,)),
    "lstsq empty": (linalg.lstsq, (0, 2), (0,)),
    "norms": (lambda a: [linalg.norm(a, p, (2, 0), True) for p in (2, -2, "nuc")], (2, 1, 2)),
    "cond": (lambda a: [linalg.cond(a, p) for p in (None, -2, 1, "fro")], (2, 2)),
    "cond singular": (lambda a: [linalg.cond(a * 0, p) for p in (None, 1)], (2, 2)),
    "polyfit": (lambda x, y: np.polyfit(x, y, 2), (9,), (9, 2)),
    "polyfit full": (lambda x, y: np.polyfit(x, y, 1, full=True, w=abs(x.real)), (9,), (9,)),
    "polyfit cov": (lambda x, y: np.polyfit(x.real, y.real, 1, cov=True), (9,), (9, 2)),
    "polyfit unscaled": (lambda x, y: np.polyfit(x.real, y, 1, cov="unscaled"), (9,), (9,)),
    **{
        f"solve_triangular {options}": (
            lambda a, b, options=options: scipy.linalg.solve_triangular(a, b, *options),
            (3, 3),
            (3, 2) if options[1] else (3,),
        )
        for options in ((0, False), ("N", True, True), (1, True), ("C", False), (2, True, True))
    },
    **{
        f"cho_solve {lower}": (
            lambda a, b, lower=lower: (
                # The other triangle is unspecified, and differs between versions of SciPy.
                (np.tril if lower else np.triu)(
                    (pair := scipy.linalg.cho_factor(definite(a), lower))[0]
                ),
                bool(pair[1]),
                scipy.linalg.cho_solve(pair, b),
                scipy.linalg.cholesky(definite(a), lower),
            ),
            (3, 3),
            (3,),
        )
        for lower in (False, True)
    },
    **{
        f"scipy solve {kind}": (
            lambda a, b, kind=kind: scipy.linalg.solve(
                definite(a) + np.tril(a, -1), b, assume_a=kind
            ),
            (3, 3),
            (3, 2),
        )
        for kind in ("gen", "pos", "sym", "her")
    },
    "scipy inv": (scipy.linalg.inv, (3, 3)),
}
QUICK = ("solve broadcast", "slogdet", "qr complete (2, 4, 2)", "lstsq tall", "cho_solve False")


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert isinstance(found, np.ndarray) == isinstance(expected, np.ndarray)
    tolerance = 2e-4 if np.asarray(expected).dtype.char in "fF" else 1e-10
    np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


def jitted(function):
    return fm.jit(lambda *operands: function(*operands))


@pytest.mark.parametrize(
    ("name", "dtype"),
    tiered(
        [(name, "float64") for name in QUICK],
        [(name, dtype) for name in CASES for dtype in ("float64", "complex128")],
        [(name, dtype) for name in CASES for dtype in ("float32", "complex64")],
    ),
)
def test_results(name, dtype):
    (function, *shapes), rng = CASES[name], np.random.default_rng(1)
    operands = [normal(rng, shape, dtype) for shape in shapes]
    with interpreting(), np.errstate(all="ignore"):
        assert_same(jitted(function)(*operands), function(*operands))


@pytest.mark.parametrize(
    "name", tiered(thorough=["lstsq tall"], exhaustive=[x for x in CASES if x != "lstsq tall"])
)
def test_compiled_results(name):
    (function, *shapes), rng = CASES[name], np.random.default_rng(1)
    operands = [normal(rng, shape) for shape in shapes]
    with np.errstate(all="ignore"):
        assert_same(jitted(function)(*operands), function(*operands))


@thorough
@pytest.mark.parametrize("name", ["polyfit", "lstsq", "svd", "pinv"])
def test_rows_that_a_mask_selects(name):
    function = {
        "polyfit": lambda a: np.polyfit(a[:, 0], a[:, 1], 1, full=True)[:4],
        "lstsq": lambda a: linalg.lstsq(a[:, :2].T, np.ones(2)),
        "svd": lambda a: linalg.svdvals(a),
        "pinv": linalg.pinv,
    }[name]
    a, compiled = normal(np.random.default_rng(0), (7, 3)), fm.jit(lambda a, m: function(a[m]))
    with interpreting():
        for count in (1, 2, 3, 6):
            assert_same(compiled(a, np.arange(7) < count), function(a[:count]))


@thorough
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [("n", 3), (3, "n")])
def test_one_svd_serves_tall_and_wide_matrices(shape, full):
    graph = fm.record(lambda a: tuple(linalg.svd(a, full)), fm.TensorSpec(shape, "float64"))
    for n in (1, 2, 5):
        a = np.ones([n if size == "n" else size for size in shape])
        found = list(interpreted(graph, {"a": a}).values())
        assert [x.shape for x in found] == [x.shape for x in linalg.svd(a, full)]
        check_svd(a, *found)


@pytest.mark.parametrize(
    "dtypes", ["ii", "??", "fd", "ff", "bf", "fF", "dF"], ids=lambda codes: codes.replace("?", "x")
)
def test_promotion(dtypes):
    a, b = np.tri(2).astype(dtypes[0]), np.ones(2, dtypes[1])

    def program(a, b):
        return linalg.solve(a, b), scipy.linalg.solve_triangular(a, b, lower=True)

    with interpreting():
        assert_same(fm.jit(program)(a, b), program(a, b))


SINGULAR, NAN = np.array([np.eye(2), [[1.0, 2], [2, 4]]]), np.full((3, 3), np.nan)
FAILURES = {
    "singular": (linalg.solve, SINGULAR, np.ones(2)),
    "unused": (lambda a: (linalg.inv(a), a)[1], SINGULAR),
    "indefinite": (linalg.cholesky, SINGULAR),
    "negative": (scipy.linalg.cho_factor, -np.eye(2)),
    "zero diagonal": (scipy.linalg.solve_triangular, np.eye(2, k=1), np.ones(2)),
    "not finite": (scipy.linalg.solve_triangular, np.eye(2), np.array([1, np.inf])),
    "svd of NaN": (linalg.svdvals, NAN),
    "eigh of NaN": (linalg.eigvalsh, NAN),
    "not square": (linalg.det, np.ones((2, 3))),
    "vector": (linalg.qr, np.ones(3)),
    "mismatch": (linalg.solve, np.eye(2), np.ones(3)),
    "float16": (linalg.inv, np.eye(2, dtype=np.float16)),
    "mode": (lambda a: linalg.qr(a, "half"), np.eye(2)),
    "triangle": (lambda a: linalg.eigh(a, "X"), np.eye(2)),
    "stacked lstsq": (linalg.lstsq, SINGULAR, np.ones(2)),
    "empty cond": (linalg.cond, np.ones((0, 0))),
    "lengths": (lambda x, y: np.polyfit(x, y, 1), np.ones(3), np.ones(4)),
}


@pytest.mark.parametrize("name", FAILURES)
def test_errors(name):
    function, *operands = FAILURES[name]
    with pytest.raises(Exception) as expected, warnings.catch_warnings(action="ignore"):
        function(*operands)
    with interpreting(), pytest.raises(expected.type) as found:
        jitted(function)(*operands)
    assert isinstance(found.value, fm.FusionError)


def test_nan_spreads_without_an_error():
    with interpreting():
        for function in (linalg.inv, linalg.det, linalg.cholesky, lambda a: linalg.qr(a).R):
            assert np.isnan(jitted(function)(NAN)).any()


@thorough
def test_an_error_in_a_loop_names_its_line():
    @fm.jit
    def powers(a, x):
        for shift in range(20):
            x = linalg.solve(a - shift * np.eye(2), x)
        return x

    assert_same(
        powers(np.diag([0.5, 30]), np.ones(2)), powers.__wrapped__(np.diag([0.5, 30]), np.ones(2))
    )
    with pytest.raises(linalg.LinAlgError, match=r"(?s)Singular matrix.*test_functions\.py"):
        powers(np.diag([0.5, 13]), np.ones(2))


@thorough
def test_lazy_tensors():
    a = definite(normal(np.random.default_rng(0), (5, 5)))
    assert_same(np.asarray(linalg.cholesky(fm.asarray(a))), linalg.cholesky(a))
    with pytest.raises(linalg.LinAlgError):
        np.asarray(linalg.cholesky(fm.asarray(-a)))


@thorough
def test_a_graph_file_and_an_artifact_for_every_target(tmp_path):
    graph = fm.record(lambda a: linalg.inv(a), fm.TensorSpec(("count", 5, 5), "float64"))
    graph.save(tmp_path / "inv.json")
    loaded = fm.load_graph(tmp_path / "inv.json")
    assert loaded == graph
    fm.compile(loaded, ["cpu-host", "cuda", "vulkan"]).save(tmp_path / "inv.fusion")
    artifact, a = fm.load(tmp_path / "inv.fusion"), normal(np.random.default_rng(0), (21, 5, 5))
    assert_same(artifact(a), linalg.inv(a))
    with pytest.raises(linalg.LinAlgError):
        artifact(a * 0)


@exhaustive
def test_the_svd_of_stacks_of_changing_shapes():
    function = fm.jit(lambda a: linalg.svdvals(a))
    for shape in [(3, 4, 4), (3, 40, 40), (5, 40, 40), (2, 33, 41)]:
        a = np.random.default_rng(0).normal(size=shape)
        np.testing.assert_allclose(function(a), linalg.svdvals(a), atol=1e-12)
