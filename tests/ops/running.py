"""Records operations on arrays, and runs many small graphs as one."""

import numpy as np

import fusion_mlir as fm
from fusion_mlir import ops
from fusion_mlir.ir import build
from fusion_mlir.ir.editing import replay
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.specs import TensorSpec
from tests.reference import evaluate

MODES = {"fused": {}, "unfused": {"fuse": False}, "portable": {"portable": True}}


def recorded(name, *arguments, symbolic_from=None, **options):
    """The graph of one call, and its inputs. Sizes from `symbolic_from` on become symbols."""
    values, arrays = {}, {}

    def lifted(x):
        if isinstance(x, list) and x and isinstance(x[0], np.ndarray):
            return [lifted(each) for each in x]
        if not isinstance(x, np.ndarray):
            return x
        shape = [f"n{n}" if symbolic_from and n >= symbolic_from else n for n in x.shape]
        key = f"x{len(values)}"
        arrays[key], values[key] = x, build.placeholder(TensorSpec(shape, x.dtype))
        return values[key]

    results = ops.REGISTRY[name](*map(lifted, arguments), **options)
    results = results if isinstance(results, tuple) else (results,)
    return collect(values, {f"y{n}": value for n, value in enumerate(results)}), arrays


def interpreted(name, *arguments, **options):
    results = list(evaluate(*recorded(name, *arguments, **options)).values())
    return results[0] if len(results) == 1 else results


def joined(jobs):
    """Several `(graph, inputs)` as one."""
    inputs, outputs, arrays = {}, {}, {}
    for number, (graph, given) in enumerate(jobs):
        own = {f"{number}_{name}": build.placeholder(spec) for name, spec in graph.inputs.items()}
        values = replay(graph, list(own.values()))
        inputs |= own
        arrays |= {f"{number}_{name}": given[name] for name in graph.inputs}
        outputs |= {f"{number}_{name}": values[tensor] for name, tensor in graph.results}
    return collect(inputs, outputs), arrays


def run_together(jobs, mode):
    """The outputs of each `(graph, inputs)`, from one compile."""
    whole, arrays = joined(jobs)
    results = fm.compile(whole, **MODES[mode]).run(arrays)
    return [
        {name: results[f"{number}_{name}"] for name in graph.outputs}
        for number, (graph, _) in enumerate(jobs)
    ]
