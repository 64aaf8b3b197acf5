"""Complex arrays and numbers at the boundary: calls, writes, loops, gradients and files."""

import cmath
import copy
import pickle

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from tests.complex.lowered import interpreting, normal
from tests.jit.helpers import compiling_at_most, tracing_exactly
from tests.tiers import thorough

Z, TABLE = normal((6, 5)), normal(5, np.complex64, seed=1)


def assert_close(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, tuple | list):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
    elif wanted is not None:
        np.testing.assert_allclose(found, wanted, 1e-12, 1e-12, strict=True)


def compare(function, *args):
    copies = copy.deepcopy(args)
    assert_close((fm.jit(function)(*args), args), (function(*copies), copies))


def scalars(z, c, k):
    turn = cmath.exp(2j * np.pi * k) * c.conjugate()
    return z * turn + TABLE + complex(k, c.imag), turn, z[0, 0], complex(z[1, 1]) * 2, z.sum().imag


def escape_times(z, c, k):
    counts, last = np.zeros(5, int), 0
    for i in range(12):
        w, n, shift = 0j, 0, complex(z[i % 6, 0].real, i / 30) * k
        while abs(w) <= 2 and n < 9:
            w, n = w * w + shift * c, n + 1
        counts[i % 5] += n
        last = w.real if w.imag > 0 else -w.imag
    return counts, last > 0


def naive_transform(z, c, k):
    x = z.ravel()
    spectrum = np.zeros(10, complex)
    for f in range(10):
        total = 0
        for t in range(10):
            total += x[t] * cmath.exp(-2j * cmath.pi * f * t / 10) * np.exp(1j * t)
        spectrum[f] = total
    return spectrum


def recurrence(z, c, k):
    state, history = z[0], []
    for _ in range(20):
        state = state * c / 2 + z[1] if abs(state).sum() < 6 else state.conj() / 3
        history.append(state[0])
    return state, np.array(history)


def writes_in_a_loop(z, c, k):
    for i in range(1, 30):
        z[i % 6, i % 5] += z[i % 6 - 1, 0] * c / 4
        z.imag[0, i % 5] = i


def writes(z, c, k):
    z[1:3] *= c
    z.real[0, 2] = k
    z[np.array([4, 4]), np.array([0, 1])] = 1j
    z[abs(z) > 2] = 0
    return z, z.imag


def sizes_from_data(z, c, k):
    return z[z.real > 0] * c, np.unique(z.round())


PROGRAMS = scalars, escape_times, naive_transform, recurrence, writes_in_a_loop, writes
PROGRAMS += (sizes_from_data,)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_recorded_and_lowered(program):
    with interpreting():
        compare(program, Z.copy(), 0.5 - 1j, 0.3)


@thorough
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_compiled(program):
    compare(program, Z.copy(), 0.5 - 1j, 0.3)


@pytest.mark.parametrize("program", [escape_times, naive_transform, recurrence, writes_in_a_loop])
def test_loops_stay_loops(program):
    graph = fm.record(program, Z.copy(), 0.5 - 1j, 0.3)
    assert any(op.is_control for op in graph.operations)
    assert len(list(graph.walk())) < 500


def test_complex_numbers_are_arguments_of_one_compile():
    jitted = fm.jit(scalars)
    with compiling_at_most(1), tracing_exactly(1):
        for c, k in ((1j, 0.1), (2 - 3j, 0.7), (-0.5 + 0j, 0.2)):
            assert_close(jitted(Z, c, k), scalars(Z, c, k))


def test_errors_from_data_are_raised():
    def lookup(z, places):
        return (z * 2).ravel()[places].imag, 1 / complex(z[0, 0])

    with interpreting():
        with pytest.raises(IndexError):
            fm.jit(lookup)(Z, np.array([30]))
        with pytest.raises(ZeroDivisionError):
            fm.jit(lookup)(Z * 0, np.array([3]))


def test_a_write_reaches_any_layout_and_only_its_elements():
    @fm.jit
    def bump(z, places):
        z[places] += 1j
        z.imag[0] = 7

    places = np.array([3, 100])
    misaligned = np.zeros(8 + 16 * 400, np.uint8)[8:].view(complex)
    for z in (np.zeros(800, complex)[::2], np.zeros(400, ">c16"), misaligned):
        z[:] = wanted = normal(400)
        bump(z, places)
        bump.__wrapped__(wanted, places)
        np.testing.assert_array_equal(z, wanted)
        with pytest.raises(IndexError):
            bump(z, places * 5)
        np.testing.assert_array_equal(z, wanted)


def test_an_argument_is_read_where_it_lies():
    report = fm.explain(lambda z, w: z * w + z.conj(), Z, Z + 1)
    assert [kernel.bytes_moved for kernel in report.kernels] == [3 * Z.nbytes]


def test_lazy_tensors_and_dlpack():
    t = fm.asarray(Z)
    part = t.imag
    t[0] = t[1] * 1j
    wanted = Z.copy()
    wanted[0] = wanted[1] * 1j
    assert_close((t.numpy(), part.numpy(), t[2, 2].item()), (wanted, wanted.imag, Z[2, 2].item()))
    assert_close(pickle.loads(pickle.dumps(t)).numpy(), wanted)
    if t.device == "cpu":
        assert_close((np.from_dlpack(t), np.from_dlpack(part)), (wanted, wanted.imag))
        assert np.shares_memory(np.from_dlpack(part, copy=False), np.from_dlpack(t))
    assert_close(fm.from_dlpack(Z).numpy(), Z)


@thorough
def test_graph_files_artifacts_and_the_command_line(tmp_path):
    def filtered(z):
        return np.fft.ifft(np.fft.fft(z) * TABLE) + 1j

    fm.record(filtered, fm.TensorSpec(("rows", 5), complex)).save(tmp_path / "graph.json")
    graph = fm.load_graph(tmp_path / "graph.json")
    assert [spec.dtype for spec in (*graph.inputs.values(), *graph.outputs.values())] == [
        complex
    ] * 2
    fm.compile(graph).save(tmp_path / "model.fusion")
    assert_close(fm.load(tmp_path / "model.fusion")(Z), filtered(Z))
    np.save(tmp_path / "z.npy", Z)
    arguments = ["--input", f"z={tmp_path}/z.npy", "-o", f"{tmp_path}/out.npy"]
    assert main(["run", str(tmp_path / "model.fusion"), *arguments]) == 0
    assert_close(np.load(tmp_path / "out.npy"), filtered(Z))
    assert main(
        ["run", str(tmp_path / "model.fusion"), *arguments[:-1], f"{tmp_path}/z.safetensors"]
    )
    assert main(["verify", str(tmp_path / "graph.json")]) == 0
    (tmp_path / "graph.mlir").write_text(fm.dump(graph, stage="dialect"))
    assert fm.load_graph(tmp_path / "graph.mlir").inputs["z"].shape[1:] == (5, 2)


def in_a_loop(z):
    state = z[0]
    for i in range(12):
        state = np.tanh(state * z[i % 6]) / 2 + 0.1j
        state[i % 5] *= z[0, 0]
    return abs(state).sum()


UNARY = np.exp, np.log, np.sqrt, np.sin, np.tan, np.cosh, np.arcsin, np.arcsinh, np.arccosh, np.sign
LOSSES = {
    "maths": lambda z: sum((f(z) * TABLE).real.sum() for f in UNARY),
    "arithmetic": lambda z: (abs(z) ** 2 + np.angle(z) + (z**z / z.conj() + z**3).imag).sum(),
    "products": lambda z: abs(z @ z.T.conj()).sum() + z.prod(1).real.sum() + z.cumsum().var(),
    "indexing": lambda z: np.where(z.real > 0, np.log(z), 1j)[[0, 0, 2], 1:].imag.sum(),
    "transforms": lambda z: abs(np.fft.fft2(z)).sum() + (np.fft.irfft(z) ** 3).sum(),
    "reals": lambda z: abs(np.fft.rfft(z.imag, axis=0) + np.exp(1j * z.real[:4])).sum(),
    "loop": in_a_loop,
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_the_direction_of_steepest_ascent(name):
    loss, step = LOSSES[name], 1e-6
    with interpreting():
        gradient = fm.grad(loss)(Z)
    for direction in (normal(Z.shape, seed=seed) for seed in (1, 2)):
        slope = (loss(Z + step * direction) - loss(Z - step * direction)) / (2 * step)
        np.testing.assert_allclose(np.vdot(gradient, direction).real, slope, 1e-6)


def test_grad_needs_a_real_result():
    with pytest.raises(TypeError, match="real result"):
        fm.grad(np.sum)(Z)
