"""A two-layer ONNX LSTM against ONNX Runtime, on equal threads: `python -m benchmarks.recurrent`.

It is compiled once for each width, with symbolic batch and length. Its weights are random.
"""

import argparse
import functools
import time

import numpy as np
import onnx.parser

import fusion_mlir as fm
from benchmarks import markdown, timing
from benchmarks.onnx_runtime import session_of

LAYERS = 2
WIDTHS = (64, 256, 512)
SIZES = ((1, 100), (1, 1000), (8, 100), (64, 50))  # Batch and length.
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def network(cell, width):
    """The layers as PyTorch exports them: each drops the axis of the directions."""
    options = f"hidden_size = {width}" + ", linear_before_reset = 1" * (cell == "GRU")
    layers = (
        f"y{n} = {cell}<{options}>(x{n}, w{n}, r{n}, b{n})  x{n + 1} = Squeeze(y{n}, axes)"
        for n in range(LAYERS)
    )
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        network (float[length, batch, {width}] x0) => (float[length, batch, {width}] x{LAYERS}) {{
            axes = Constant<value_ints = [1]>()  {" ".join(layers)} }}"""
    )
    rng, rows = np.random.default_rng(0), GATES[cell] * width
    for n in range(LAYERS):
        for name, shape in {"w": (rows, width), "r": (rows, width), "b": (2 * rows,)}.items():
            array = rng.uniform(-1, 1, (1, *shape)) / np.sqrt(width)
            tensor = onnx.numpy_helper.from_array(array.astype(np.float32), f"{name}{n}")
            model.graph.initializer.append(tensor)
    return model.SerializeToString()


def measure(cell, width):
    """For each batch and length: the seconds to compile, ours for a call, and ONNX Runtime's."""
    session = session_of(model := network(cell, width))
    start = time.perf_counter()
    artifact = fm.compile(fm.load_graph(model), targets=["cpu-host"])
    compiling = time.perf_counter() - start
    for batch, length in SIZES:
        feeds = {"x0": np.random.default_rng(0).standard_normal((length, batch, width), np.float32)}
        ours = functools.partial(artifact.run, feeds)
        theirs = functools.partial(session.run, None, feeds)
        timing.check("fusion-mlir", [*ours().values()], theirs(), 1e-4)
        yield batch, length, compiling, *timing.race({"ours": ours, "theirs": theirs}).values()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recurrent", description=__doc__)
    parser.add_argument("--cell", choices=GATES, default="LSTM")
    parser.add_argument("--width", type=int, action="append", help=f"by default {WIDTHS}")
    arguments, ratios = parser.parse_args(), []
    columns = "Compile, s", "fusion-mlir, ms", "ONNX Runtime, ms", "Speed-up"
    print(markdown.header("Width", "Batch, length", *columns, labels=2))
    for width in arguments.width or WIDTHS:
        for *sizes, compiling, ours, theirs in measure(arguments.cell, width):
            ratios.append(theirs / ours)
            cells = f"{compiling:.1f}", *map(markdown.milliseconds, (ours, theirs))
            print(markdown.row(width, markdown.shape(sizes), *cells, f"{ratios[-1]:.2f}"))
    print(markdown.summary(ratios))


if __name__ == "__main__":
    main()
