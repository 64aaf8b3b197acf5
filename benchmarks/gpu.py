"""Times CUDA and Vulkan against PyTorch and JAX on the same NVIDIA GPU, with data on the device.

    python -m benchmarks.gpu [--only TEXT ...] [--with NAME ...] [--jobs N]

Every result is first checked against PyTorch's in higher precision.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os

import numpy as np
import torch

import fusion_mlir as fm
from benchmarks import gpu_minilm, libraries, markdown, models, timing, torch_oracle, workloads
from benchmarks.workloads import Workload
from examples import minilm

CUDA, VULKAN = "CUDA", "Vulkan"
PEERS = ("PyTorch", "torch.compile", "jax.jit")
_ROUNDS, _SECONDS_PER_ROUND = 5, 0.02
_MANY = 1 << 26


def normal(*shapes, dtype=torch.float32, scale=1):
    return lambda: [torch.randn(shape, dtype=dtype, device="cuda") * scale for shape in shapes]


def integers(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, dtype=dtype, device="cuda")


def uniform(low, high):
    return torch.empty(_MANY + 37, dtype=torch.float64, device="cuda").uniform_(low, high)


# The fusion set at about 64M elements. Sizes that are ragged on the CPU are ragged here.
_INPUTS = {
    "bias + GELU": normal((12_001, 5531), 5531),
    "Adam step": lambda: [*normal(*[_MANY + 1] * 3)(), normal(_MANY + 1)()[0] ** 2],
    "Black-Scholes, float64": lambda: [uniform(5, 30), uniform(1, 100), uniform(1, 9)],
    "softmax": normal((86_371, 777)),
    "residual + layer norm": normal((87_000, 768), (87_000, 768), 768, 768),
    "cross-entropy": lambda: [*normal((67_099, 1000))(), integers(1000, 67_099)],
    "whole variance": normal(_MANY + 11),
    "column mean and variance": normal((16_100, 4130)),
    "transposed add": normal((8050, 8300), (8300, 8050)),
    "5-point stencil": normal((8051, 8307)),
    "cumsum": normal((8192, 8193)),
    "pairwise distances": normal((8400, 16), (8003, 16)),
    "embedding + sum": lambda: [*normal((500_000, 96))(), integers(500_000, 35_000, 20)],
    "argmax": normal((60_400, 1111)),
    "integer hash": lambda: [integers((1 << 31) - 1, _MANY + 1, dtype=torch.int32)],
}
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def _named(name):
    return next(each for each in workloads.WORKLOADS if each.name.startswith(name))


def _arithmetic(model, name, dtype, shapes, flops, scale=1):
    return dataclasses.replace(
        _named(model),
        name=f"{name}, {str(dtype).removeprefix('torch.')}",
        inputs=normal(*shapes, dtype=dtype, scale=scale),
        flops=flops,
        tolerance=_TOLERANCES[dtype],
    )


def _increment(_, x):
    return x * 2 + 1


def _with_4_bit_weights(rows, side=8192):
    """Blocks of 32 weights share a scale. Every contestant is given this same formula."""

    def inputs():
        x, scales = normal((rows, side), (side, side // 32, 1), dtype=torch.float16, scale=0.1)()
        return [x, integers(256, side, side // 32, 16, 1, dtype=torch.uint8), scales]

    def formula(np, x, packed, scales):
        steps = (packed >> np.arange(0, 8, 4, dtype="uint8") & 15).reshape(side, -1, 32)
        return x @ ((steps.astype(x.dtype) - 8) * scales).reshape(side, side).T

    def with_torch(_, x, packed, scales):
        steps = torch.cat([packed & 15, packed >> 4], -1).reshape(side, -1, 32)
        return x @ ((steps.to(x.dtype) - 8) * scales).reshape(side, side).T

    name = f"{rows}x{side} float16 times {side}² 4-bit weights"
    return Workload(name, "quantised", inputs, formula, with_torch, tolerance=4e-3)


def _scatter_add(rows, width):
    """We add in order, and the peers by atomics."""
    return Workload(
        f"4,096 rows of {width} added into {rows:,}",
        "scatter",
        lambda: [*normal((rows, width))(), integers(rows, 4096), *normal((4096, width))()],
        lambda np, start, places, x: np.added_at(start, places, x),
        lambda _, start, places, x: start.index_add(0, places, x),
    )


def _systems(count, side):
    def inputs():
        a, b = normal((count, side, side), (count, side, 1), dtype=torch.float64)()
        return [a + side * torch.eye(side, device="cuda"), b]

    def solve(library, a, b):
        return library.linalg.solve(a, b)

    name = f"solve {count:,} of {side}x{side}, float64"
    return Workload(name, "scientific", inputs, solve, solve, tolerance=1e-11)


def _spectrum(library, x):
    return abs(library.fft.rfft(x))


def _minilm_inputs():
    weights = gpu_minilm.random_weights(gpu_minilm.CONFIG, np.float16)
    arrays = *gpu_minilm.random_tokens(gpu_minilm.CONFIG, 64, 128), *weights.values()
    return [torch.from_numpy(array).cuda() for array in arrays]


def _jax_minilm(library, ids, mask, *weights):
    import jax

    named = dict(zip(_MINILM_NAMES, weights, strict=True))
    return minilm.encoder(gpu_minilm.CONFIG, named, jax.numpy, library.erf)(ids, mask)


def _torch_minilm(_, ids, mask, *weights):
    named = dict(zip(_MINILM_NAMES, weights, strict=True))
    return models.torch_minilm(gpu_minilm.CONFIG, named, ids, mask)


_MINILM_NAMES = list(gpu_minilm.weight_shapes(gpu_minilm.CONFIG))

WORKLOADS = [
    *(
        dataclasses.replace(each, inputs=_INPUTS[each.name])
        for each in workloads.WORKLOADS
        if each.group == "fusion"
    ),
    *(
        _arithmetic(
            "matmul 512", f"matmul {n}³ + bias + GELU", dtype, [(n, n), (n, n), n], 2 * n**3, 0.125
        )
        for dtype in (torch.float16, torch.bfloat16, torch.float32)
        for n in (4096, 8192)
    ),
    _arithmetic(
        "3x3",
        "3x3 convolution 64x128x56x56 + ReLU",
        torch.float16,
        [(64, 128, 56, 56), (128, 128, 3, 3)],
        2 * 64 * 56 * 56 * 128 * 128 * 9,
    ),
    _arithmetic(
        "attention",
        "attention 16x16x2048x64",
        torch.float16,
        [(256, 2048, 64)] * 3,
        4 * 256 * 2048 * 2048 * 64,
    ),
    Workload(
        "MiniLM 64x128, float16",
        "model",
        _minilm_inputs,
        _jax_minilm,
        _torch_minilm,
        tolerance=1e-2,
    ),
    Workload("a small call", "overhead", normal(1024), _increment, _increment),
    Workload(
        "matmul 4096³, int8",
        "quantised",
        lambda: [integers(256, 4096, 4096).to(torch.int8) for _ in range(2)],
        lambda _, x, weights: x.astype("int32") @ weights.T.astype("int32"),
        lambda _, x, weights: torch._int_mm(x, weights.T),
        tolerance=0,
    ),
    *map(_with_4_bit_weights, (1, 16)),
    Workload(
        "sort of 16M",
        "sorting",
        normal(1 << 24),
        lambda np, x: np.sort(x),
        lambda _, x: x.sort().values,
        tolerance=0,
    ),
    Workload(
        "median of 512 rows of 32,769",
        "sorting",
        normal((512, 32_769)),
        lambda np, x: np.median(x, axis=1),
        lambda _, x: x.median(1).values,
        tolerance=0,
    ),
    _scatter_add(30_000, 768),
    _scatter_add(2, 256),
    Workload(
        "spectra of 8,000 rows of 4,096", "scientific", normal((8000, 4096)), _spectrum, _spectrum
    ),
    _systems(100_000, 8),
    _systems(1, 1000),
]


def _ours(device, workload, tensors):
    library, arguments = libraries.for_ours(), [fm.from_dlpack(x).to(device) for x in tensors]
    if workload.group == "model":
        weights = dict(zip(_MINILM_NAMES, arguments[2:], strict=True))
        function, arguments = fm.jit(minilm.encoder(gpu_minilm.CONFIG, weights)), arguments[:2]
    else:
        function = fm.jit(functools.partial(workload.formula, library))

    def read(x):
        return torch.from_dlpack(x.to("cuda"))

    return (
        functools.partial(function, *arguments),
        lambda result: fm.sync(*timing.parts(result)),
        read,
    )


def _torch(workload, tensors, *, compiled):
    def function(*given):
        return workload.torch(torch, *given)

    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return functools.partial(function, *tensors), lambda _: torch.cuda.synchronize(), lambda x: x


def _jax(workload, tensors):
    import jax

    jax.config.update("jax_enable_x64", True)
    is_single = tensors[-1].dtype == torch.float32  # JAX would multiply these as TF32.
    jax.config.update("jax_default_matmul_precision", "highest" if is_single else None)
    function = jax.jit(functools.partial(workload.formula, libraries.for_jax()))
    arguments = [jax.numpy.from_dlpack(x) for x in tensors]
    return functools.partial(function, *arguments), jax.block_until_ready, torch.from_dlpack


# Each gives a call, a way to wait for its last result, and a way to make that a PyTorch tensor.
CONTESTANTS = {
    CUDA: functools.partial(_ours, "cuda"),
    VULKAN: functools.partial(_ours, "vulkan"),
    "PyTorch": functools.partial(_torch, compiled=False),
    "torch.compile": functools.partial(_torch, compiled=True),
    "jax.jit": _jax,
}


def _prepared(workload, names):
    """For each contestant, once its result is checked, a call and a way to wait for it."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    tensors = workload.inputs()
    expected = timing.parts(workload.torch(torch, *map(torch_oracle.widened, tensors)))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # The others allocate from the same memory.
    # Vulkan has no tensor cores here.
    for name in (n for n in names if n != VULKAN or workload.group in ("fusion", "overhead")):
        call, wait, read = CONTESTANTS[name](workload, tensors)
        torch_oracle.check(
            name, [read(part) for part in timing.parts(call())], expected, workload.tolerance
        )
        yield name, call, wait


def measure(workload, names):
    """Seconds per call for each contestant: the median of rounds of many calls and one wait."""
    calls = {name: (call, wait) for name, call, wait in _prepared(workload, names)}
    return timing.race_queued(calls, _ROUNDS, _SECONDS_PER_ROUND)


def _fill_caches(number, names):
    """Compiles into the disk caches. JAX is left out: it would tune its kernels on a busy GPU."""
    for _ in _prepared(WORKLOADS[number], [name for name in names if name != "jax.jit"]):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", nargs="+", default=[""], help="parts of workloads' names or groups"
    )
    parser.add_argument("--with", dest="others", nargs="+", choices=[VULKAN, *PEERS])
    parser.add_argument("--jobs", type=int, default=0, help="processes that compile beforehand")
    options = parser.parse_args()
    names = [CUDA, *(options.others or [VULKAN, *PEERS])]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    chosen = [w for w in WORKLOADS if any(part in f"{w.group} {w.name}" for part in options.only)]
    if options.jobs:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool:
            for workload in reversed(chosen):
                pool.submit(_fill_caches, WORKLOADS.index(workload), names)
    print(f"{torch.cuda.get_device_name()}, milliseconds per call\n")
    print(markdown.header("Work", *names, "CUDA's speed over the best peer's"))
    fusion_set = []
    for workload in chosen:
        times = measure(workload, names)
        speed = min((times[n] for n in PEERS if n in times), default=np.nan) / times[CUDA]
        cells = [markdown.milliseconds(times[n]) if n in times else "" for n in names]
        print(markdown.row(workload.name, *cells, f"{speed:.2f}"), flush=True)
        if workload.group == "fusion":
            fusion_set.append((speed, times[CUDA] / times.get(VULKAN, np.nan)))
    if fusion_set:
        over_peers, over_cuda = np.exp(np.log(fusion_set).mean(axis=0))
        print(f"\nThe fusion set's geometric mean: CUDA {over_peers:.2f} of the best peer's speed,")
        print(f"Vulkan {over_cuda:.2f} of CUDA's.")


if __name__ == "__main__":
    main()
