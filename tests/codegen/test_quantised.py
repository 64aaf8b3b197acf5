"""Products of narrow integers, and of weights that a contraction's loader widens."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.ir import build
from fusion_mlir.ops import quantisation
from tests.codegen.graphs import assert_exact, compiled, device_or_skip, graph_of, whole_numbers
from tests.tiers import tiered

BYTES = [np.dtype(np.int8), np.dtype(np.uint8)]
F32, I32 = np.dtype(np.float32), np.dtype(np.int32)
HOST = targets.host_cpu()
OTHERS = [t for t in (targets.AVX2, targets.X86_64) if t != HOST and targets.runs_here(t)]


class Cases:
    """Draws the operands of several products, each an argument or a weight."""

    def __init__(self, seed):
        self.rng, self.arrays, self.specs, self.functions = np.random.default_rng(seed), [], [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def extremes(self, shape, dtype):
        """Mostly at the ends of the range, where sums of pairs would saturate."""
        limits = np.iinfo(dtype)
        x = self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        ends = np.array([limits.min, limits.max], dtype)[self.rng.integers(2, size=shape)]
        return np.where(self.rng.random(shape) < 0.6, ends, x)

    def scales(self, shape):
        return (2.0 ** self.rng.integers(-3, 2, shape)).astype(F32)

    def operand(self, array, is_weight, *names):
        """A function from the graph's inputs to the array. `names` are of leading sizes."""
        if is_weight:
            return lambda inputs: build.weight(array)
        number = len(self.arrays)
        self.arrays.append(array)
        shape = [name and f"{name}{number}" for name in names]
        shape = [name or size for name, size in zip(shape, array.shape, strict=False)]
        self.specs.append(((*shape, *array.shape[len(shape) :]), array.dtype))
        return lambda inputs: inputs[number]

    def quantised(self, shape, axis, is_weight, is_real, *names):
        dtype = self.pick(*BYTES)
        each = [n if a == axis and self.pick(0, 1) else 1 for a, n in enumerate(shape)]
        x = self.operand(self.extremes(shape, dtype), is_weight, *names)
        zero = self.pick(None, self.operand(self.extremes(each, dtype), is_weight))
        scale = self.operand(self.scales(each), is_weight)

        def value(inputs):
            z = zero and zero(inputs)
            if is_real:
                return quantisation.dequantize(x(inputs), scale(inputs), z)
            return quantisation.centred(x(inputs), z)

        return value

    def matmul(self):
        rows, columns = self.pick(1, 2, 5, 13, 70), self.pick(1, 5, 16, 70, 300)
        is_real, is_free = self.pick(True, False), self.pick(True, False)
        # Sums of floats are exact, in any order, up to a depth of 256.
        depth = self.pick(3, 4, 27, 64, 130, *[] if is_real else [2100])
        names = ["m"] * is_free
        left = self.quantised((rows, depth), None if is_free else 0, False, is_real, *names)
        is_weight = self.pick(True, True, False)
        if self.pick(True, False):
            right = self.quantised((depth, columns), 1, is_weight, is_real)
            self.functions.append(lambda xs: build.matmul(left(xs), right(xs)))
        else:
            right = self.quantised((columns, depth), 0, is_weight, is_real)
            self.functions.append(lambda xs: build.matmul(left(xs), right(xs).permute((1, 0))))

    def conv(self):
        groups, channels, outputs = self.pick(1, 1, 2), self.pick(1, 3, 6, 16), self.pick(3, 20)
        if self.pick(0, 0, 1):
            groups, channels, outputs = self.pick(5, 72), 1, self.pick(1, 2)
        kernel, is_real = self.pick((1, 1), (3, 3), (2, 1)), self.pick(True, False)
        shape = (2, groups * channels, 6, 7)
        x = self.quantised(shape, None, False, is_real, *self.pick([], ["n"]))
        w = self.quantised((groups * outputs, channels, *kernel), 0, True, is_real)
        options = {name: (self.pick(1, 2), 1) for name in ("strides", "dilations")}
        options |= {"low": (self.pick(0, 1), 1), "high": (0, self.pick(0, 2)), "groups": groups}
        self.functions.append(lambda xs: build.conv(x(xs), w(xs), **options))

    def widened(self):
        rows, columns = self.pick(1, 1, 2, 7, 40, 130), self.pick(64, 130, 300)
        block, is_weight = self.pick(16, 32), self.pick(True, True, False)
        depth, bits = block * self.pick(5, 33, 64), self.pick(2, 4, 4, 8)
        dtype, axis = self.pick(*BYTES, np.dtype(np.uint32)), self.pick(0, 1)

        def shape(length):
            return (length, columns) if axis == 0 else (columns, length)

        packed = self.extremes(shape(depth * bits // (8 * dtype.itemsize)), dtype)
        words = self.operand(packed, is_weight)
        scales = self.operand(self.scales(shape(depth // block)), is_weight)
        zeros = self.operand(whole_numbers(shape(depth // block), np.int8), is_weight)
        x = self.operand(whole_numbers((rows, depth), F32, 0, -2, 3), False, *self.pick([], ["m"]))

        def product(xs):
            fields = quantisation.unpack(words(xs), bits, axis)
            each = (quantisation.per_block(p(xs), fields, axis, block) for p in (scales, zeros))
            weight = quantisation.dequantize(fields, *each)
            return build.matmul(x(xs), weight.permute((1, 0)) if axis else weight)

        self.functions.append(product)

    def graph(self):
        return graph_of(lambda *xs: [each(xs) for each in self.functions], *self.specs)


def drawn(kind, seed, count=6):
    cases = Cases(seed)
    for _ in range(count):
        getattr(cases, kind)()
    return cases


@pytest.mark.parametrize("kind", ["matmul", "conv", "widened"])
@pytest.mark.parametrize("seed", tiered([0], thorough=[1, 2], exhaustive=range(3, 30)))
def test_generated_products(kind, seed):
    cases, device = (
        drawn(kind, seed, 6 if seed else 3),
        device_or_skip(fm.settings.default_device()),
    )
    graph = cases.graph()
    target = [HOST, *OTHERS][seed % (1 + len(OTHERS))] if device.is_host else None
    assert_exact(graph, compiled(graph, device, target), *cases.arrays)


@pytest.mark.parametrize(
    ("target", "instruction"),
    tiered(
        thorough=[
            (targets.VNNI, "vpdpbusd"),
            (targets.AVX2, "vpmaddwd"),
            (targets.DOTPROD, "sdot"),
            (targets.NEON, "smull"),
        ]
    ),
)
def test_bytes_are_multiplied_by_the_dot_product_instruction(target, instruction):
    weight = fm.asarray(whole_numbers((64, 32), np.int8))
    graph = fm.record(
        lambda x: (x.astype(I32) - 3) @ weight.astype(I32), fm.TensorSpec((12, 64), "uint8")
    )
    assert instruction in fm.dump(graph, stage="asm", target=target.name)


@pytest.mark.thorough
def test_other_spellings_multiply_bytes_too():
    cases = Cases(0)
    x, w = cases.extremes((7, 70), np.uint8), cases.extremes((70, 20), np.int8)

    def products(x, w, offset):
        return [
            (x.astype(np.int16) - np.uint8(200)).astype(I32) @ w,
            (x.astype(I32) + offset) @ (-3 + w.astype(I32)),
            (x.astype(np.int16) - 255) @ w,
            (x.astype(np.float64) + -255) @ (w.astype(np.float64) + 128),
        ]

    def near_misses(x, w, offset):
        return [
            (x.astype(np.int16) + offset.astype(np.int16)).astype(I32) @ w,
            (x.astype(np.float64) + 0.5) @ w,
            (x.astype(I32) + x[::-1]) @ w,
        ]

    arrays = x, w, np.array(32700, I32)
    both = fm.jit(lambda *xs: products(*xs) + near_misses(*xs))
    for found, wanted in zip(both(*arrays), products(*arrays) + near_misses(*arrays), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    for number in range(4):
        graph = fm.record(lambda *xs, number=number: products(*xs)[number], *arrays)
        assert "vpdpbusd" in fm.dump(graph, stage="lowered", target=targets.VNNI.name)


def test_a_sum_too_deep_for_int32_stays_in_floats():
    x = np.full((2, 40_000), 255, np.uint8)
    product = fm.jit(lambda a, b: a.astype(np.float64) @ b.astype(np.float64).T)
    np.testing.assert_array_equal(product(x, x), np.full((2, 2), 255.0**2 * 40_000))


def test_weights_stay_narrow_and_are_held_once():
    rng = np.random.default_rng(0)
    packed = rng.integers(0, 256, (2048, 128), np.uint8)
    scales = (2.0 ** rng.integers(-2, 2, (2048, 8, 1))).astype(F32)

    def tied(ids, packed, scales):
        fields = np.stack([packed & 15, packed >> 4], axis=-1).reshape(2048, 8, 32)
        table = ((fields.astype(F32) - 8) * scales).reshape(2048, 256)
        return table[ids] @ table.T

    ids = np.array([5, 2047, 0])
    artifact = fm.compile(fm.record(lambda ids: tied(ids, packed, scales), ids), "cpu-host")
    np.testing.assert_array_equal(artifact(ids), tied(ids, packed, scales))
    weights = artifact._ensure_bound().executable.program.main.weights
    assert sum(spec.nbytes for _, spec in weights) == packed.nbytes + scales.nbytes


@pytest.mark.parametrize("columns", tiered([352], thorough=[320]))
def test_blocks_may_run_along_the_columns(columns):
    rng = np.random.default_rng(0)
    numbers = rng.integers(-128, 128, (300, columns), np.int8)
    scales = (2.0 ** rng.integers(-2, 2, (300, columns // 32))).astype(F32)

    def layer(x):
        return x @ (numbers.astype(F32) * np.repeat(scales, 32, axis=1))

    graph = fm.record(layer, fm.TensorSpec(("n", 300), F32))
    artifact, [kernel] = fm.compile(graph, "cpu-host"), fm.explain(graph, target="cpu-host").kernels
    assert len(kernel.launch_sizes) == 1  # None stores the widened weights.
    for rows in (1, 9):
        x = whole_numbers((rows, 300), F32)
        np.testing.assert_array_equal(artifact(x), layer(x))
