"""Small ONNX models from text, and a way to run many graphs with one compile."""

import numpy as np
import onnx
import onnx.parser

import fusion_mlir as fm
from fusion_mlir.ir import build, sizes
from fusion_mlir.ir.bounds import CAPACITY
from fusion_mlir.ir.editing import replay
from fusion_mlir.ir.graph import collect


def model(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    return onnx.parser.parse_model(header + text)


def load(proto, **options):
    return fm.load_graph(proto, **options)


def run_together(jobs):
    """The outputs of each `(graph, feeds)`, in order. Symbolic sizes stay symbolic."""
    inputs, feeds, outputs, results = {}, {}, {}, {}
    for number, (graph, given) in enumerate(jobs):
        if graph.padding or any(symbol.name.startswith(CAPACITY) for symbol in graph.symbols):
            alone = fm.compile(graph, "cpu-host").run(
                {n: np.asarray(given[n]) for n in graph.inputs}
            )
            results |= {f"{number}.{name}": array for name, array in alone.items()}
            continue
        own = {symbol: sizes.symbol(f"{symbol.name}@{number}") for symbol in graph.symbols}
        values = []
        for name, spec in graph.inputs.items():
            shape = [sizes.substitute(size, own) for size in spec.shape]
            values.append(build.placeholder(fm.TensorSpec(shape, spec.dtype)))
            inputs[f"{number}.{name}"] = values[-1]
            feeds[f"{number}.{name}"] = np.asarray(given[name])
        replayed = replay(graph, values, own)
        outputs |= {f"{number}.{name}": replayed[tensor] for name, tensor in graph.results}
    if outputs:
        results |= fm.compile(collect(inputs, outputs), targets=["cpu-host"]).run(feeds)
    return [[results[f"{n}.{name}"] for name in graph.outputs] for n, (graph, _) in enumerate(jobs)]
