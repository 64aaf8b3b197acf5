"""Times Python's share of a compile: everything from a graph to the input of `iree-compile`.

python -m benchmarks.compile_time

The loops take iterators, which keeps them unrolled.
"""

import time

import numpy as np

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.compiler import driver


def arithmetic(x, y):
    for step in iter(range(530)):
        x = x * (1 + step * 1e-4) + y if step % 2 else np.maximum(x - 0.5 * step, y) * x + step
    return x


def stencil(u, source):
    for _ in iter(range(182)):
        u = u.copy()
        u[1:-1] += 0.1 * (u[2:] + u[:-2] - 2 * u[1:-1]) + source[1:-1] * 0.5
    return u


def layers(x, weight, bias=lambda _: 1):
    for layer in iter(range(182)):
        x = np.tanh(x @ weight + bias(layer))
        x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).sum(-1, keepdims=True) + 1)
    return x


PROGRAMS = {
    "Element-wise arithmetic": arithmetic,
    "Steps of a stencil": stencil,
    "Equal layers": layers,
    "Layers that all differ": lambda x, weight: layers(x, weight, float),
}


def main():
    spec, options = fm.TensorSpec((64, 64), "float32"), targets.Options(targets.AVX2)
    print("| Graph | Operations | Seconds |\n|---|--:|--:|")
    for name, function in PROGRAMS.items():
        graph, times = fm.record(function, spec, spec), []
        for _ in range(3):
            start = time.process_time()
            driver.lowered(graph, options)
            times.append(time.process_time() - start)
        print(f"| {name} | {len(graph.operations):,} | {min(times):.2f} |", flush=True)


if __name__ == "__main__":
    main()
