"""Burn models against Burn's Flex back end, on equal threads: `python -m benchmarks.burn_models`.

The models are those of crates/models, which this builds with Cargo. Each is recorded and compiled
once, with its free sizes, and run at one or two sets of them.
"""

import argparse
import functools
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import attrs
import msgpack
import numpy as np

import fusion_mlir as fm
from benchmarks import markdown, processes, timing
from fusion_mlir import settings
from fusion_mlir.frontends.burn import wire
from fusion_mlir.ir import sizes

CRATES = Path(__file__).parents[1] / "crates"
TOLERANCE = 1e-4
SIZES = {
    "convnet": ({"batch": 1}, {"batch": 32}),
    "transformer": ({"batch": 1, "length": 32}, {"batch": 16, "length": 128}),
    "lstm": ({"batch": 1}, {"batch": 64}),
    "integers": ({"batch": 8}, {"batch": 512}),
    "training": ({"batch": 16}, {"batch": 128}),
}
# It shows how an unrolled recurrence grows, and runs only when it is named.
_ALL_SIZES = SIZES | {"long_lstm": ({"batch": 64},)}
# The integers of an input lie below this.
_LIMITS = {"tokens": 256, "labels": 10}
_DTYPES = {"float32": "F32", "int32": "I32", "bool": {"Bool": "Native"}}


@attrs.frozen
class Burn:
    """The program that crates/models builds, and a folder for its files."""

    program: Path
    folder: Path

    def call(self, *words, threads=1):
        environment = os.environ | {"RAYON_NUM_THREADS": str(threads)}
        return subprocess.check_output([self.program, *words], env=environment, text=True)

    def record(self, model):
        self.call("record", model, path := self.folder / f"{model}.msgpack")
        return path

    def run(self, model, inputs):
        """The model's outputs on Flex."""
        self.call("run", model, self._written(inputs), path := self.folder / "outputs")
        outputs = msgpack.unpackb(path.read_bytes())
        return {name: wire.tensor_data(data) for name, data in outputs.items()}

    def seconds(self, model, inputs, threads):
        """The median time of a call on Flex."""
        return float(self.call("time", model, self._written(inputs), "0.15", threads=threads))

    def _written(self, inputs):
        tensors = {
            name: {"bytes": x.tobytes(), "shape": x.shape, "dtype": _DTYPES[x.dtype.name]}
            for name, x in inputs.items()
        }
        (path := self.folder / "inputs").write_bytes(msgpack.packb(tensors))
        return path


def random_inputs(graph, values, seed=0):
    """Data for each input, with these values for the free sizes."""
    random, inputs = np.random.default_rng(seed), {}
    for name, spec in graph.inputs.items():
        shape = [sizes.evaluate(size, values) for size in spec.shape]
        if spec.dtype.kind == "f":
            data = random.standard_normal(shape) * (0.1 if "." in name else 1)
        elif spec.dtype.kind == "b":
            data = random.random(shape) < 0.3
        else:
            data = random.integers(_LIMITS.get(name, 200), size=shape)
        if name == "tokens":  # Every text starts with a token, and all but the first are padded.
            data[:, 0] |= 1
            data[1:, shape[1] * 3 // 4 + 1 :] = 0
        inputs[name] = data.astype(spec.dtype)
    return inputs


def build():
    """Builds Flex with its SIMD, its threads and AVX-512, for this processor."""
    environment = {"RUSTFLAGS": "-C target-cpu=native", **os.environ}
    command = "cargo build --release --locked -p models --features fast"
    command += " --message-format json-render-diagnostics"
    lines = subprocess.check_output(command.split(), cwd=CRATES, env=environment).splitlines()
    return next(Path(path) for line in lines if (path := json.loads(line).get("executable")))


def measure(burn, model):
    """For each set of sizes: the seconds to load and compile, ours for a call, and Flex's."""
    path, start = burn.record(model), time.perf_counter()
    with processes.empty_caches():
        artifact = fm.compile(graph := fm.load_graph(path), targets=["cpu-host"])
    compiling = time.perf_counter() - start
    for values in _ALL_SIZES[model]:
        inputs = random_inputs(graph, values)
        call = functools.partial(artifact.run, inputs)
        ours, expected = call(), burn.run(model, inputs)
        timing.check(model, [ours[name] for name in expected], expected.values(), TOLERANCE)
        choices = [*{1, settings.threads()}] * 3
        theirs = min(burn.seconds(model, inputs, threads) for threads in choices)
        yield values, compiling, timing.race({"ours": call})["ours"], theirs


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.burn_models", description=__doc__)
    parser.add_argument(
        "model", nargs="?", choices=_ALL_SIZES, help="by default the five short ones"
    )
    parser.add_argument("--program", type=Path, help="crates/models, if it is built already")
    arguments = parser.parse_args()
    columns = "Compile, s", "fusion-mlir, ms", "Flex, ms", "Speed-up"
    print(markdown.header("Model", "Batch, length", *columns, labels=2))
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        burn = Burn(arguments.program or build(), Path(folder))
        for model in [arguments.model] if arguments.model else SIZES:
            for values, compiling, ours, theirs in measure(burn, model):
                ratios.append(theirs / ours)
                cells = f"{compiling:.1f}", *map(markdown.milliseconds, (ours, theirs))
                sizes = markdown.shape(values.values())
                print(markdown.row(model, sizes, *cells, f"{ratios[-1]:.1f}"), flush=True)
    print(markdown.summary(ratios))


if __name__ == "__main__":
    main()
