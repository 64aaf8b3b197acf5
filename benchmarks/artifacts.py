"""What an artifact costs: symbolic sizes, its file, starting a process, and gigabytes of weights.

python -m benchmarks.artifacts [--gigabytes 3] [--only minilm|large]
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np

import fusion_mlir as fm
from benchmarks import timing
from examples import minilm

STARTS = 7
LAYER_WIDTH = 2048

# Linux's count of the most memory that was resident. `getrusage` would include the parent's.
_PEAK = """
print([int(line.split()[1]) * 1024 for line in open("/proc/self/status") if "VmHWM" in line][0])
"""
_TOKENS = """
import sys
import numpy as np
ids = np.arange(1000, 1016)[None]
mask = np.ones_like(ids)
"""
_FIRST_ANSWERS = {
    "fusion-mlir": """
        import fusion_mlir as fm
        fm.load(sys.argv[1])(ids, mask)
    """,
    "ONNX Runtime": """
        import onnxruntime
        session = onnxruntime.InferenceSession(sys.argv[2], providers=["CPUExecutionProvider"])
        session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    """,
}
_LARGE = """
import sys
import numpy as np
import fusion_mlir as fm
path, layers, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
x = np.ones((4, width), np.float32)
def weights():
    for n in range(layers):
        yield np.random.default_rng(n).random((width, width), np.float32) * 2 - 1
def forward(x, weights):
    for weight in weights:
        x = x @ weight * (3 / width) ** 0.5
    return x
"""
_BUILD_LARGE = """
held = list(map({holder}, weights()))
graph = fm.record(lambda x: forward(x, held), fm.TensorSpec(("rows", width), "float32"))
fm.compile(graph, "cpu").save(path)
np.save(path + ".npy", forward(x, weights()))
"""
_LOAD_LARGE = """
expected = np.load(path + ".npy")
np.testing.assert_allclose(fm.load(path)(x), expected, rtol=0, atol=1e-3 * abs(expected).max())
"""


def in_new_process(source, *arguments):
    """Seconds from its start until `source` is done, and its peak memory in bytes."""
    start = time.perf_counter()
    command = [sys.executable, "-u", "-c", source + _PEAK, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "a measured process")
    return seconds, int(peak)


def measure_minilm(folder):
    encode = minilm.encoder(*minilm.load())
    paths = {name: folder / f"{name}.fusion" for name in ("symbolic", "static")}
    for name, shape in (("symbolic", ("batch", "length")), ("static", (8, 128))):
        tokens = fm.TensorSpec(shape, "int64")
        graph = fm.record(encode, tokens, tokens)
        fm.compile(graph, "cpu").save(paths[name])

    ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
    calls = {n: functools.partial(fm.load(p), ids, np.ones_like(ids)) for n, p in paths.items()}
    timing.check("symbolic", calls["symbolic"](), [calls["static"]()], 1e-5)
    symbolic, static = timing.race(calls).values()
    print(
        f"MiniLM at 8x128: symbolic {symbolic * 1e3:.1f} ms, static {static * 1e3:.1f} ms "
        f"({symbolic / static:.2f}x)"
    )
    size, weights = (
        paths["symbolic"].stat().st_size,
        sum(w.nbytes for w in graph.constants.values()),
    )
    print(
        f"File: {size / 1e6:.1f} MB for {weights / 1e6:.1f} MB of weights ({size / weights:.3f}x)"
    )

    files = paths["symbolic"], minilm.find("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    runs = {name: [] for name in _FIRST_ANSWERS}
    for _ in range(STARTS):
        for name, source in _FIRST_ANSWERS.items():
            runs[name].append(in_new_process(_TOKENS + textwrap.dedent(source), *files))
    print(f"Process start to first answer at 1x16, median of {STARTS}:")
    for name, measured in runs.items():
        seconds, peak = map(statistics.median, zip(*measured, strict=True))
        print(f"  {name:12} {seconds * 1e3:5.0f} ms, peak memory {peak / 1e6:.0f} MB")


def measure_large(folder, gigabytes):
    layer_bytes = 4 * LAYER_WIDTH**2
    layers = max(round(gigabytes * 1e9 / layer_bytes), 1)
    weights = layers * layer_bytes
    print(f"{weights / 1e9:.2f} GB of weights in {layers} layers:")
    for name, source in (
        ("build from Tensors", _BUILD_LARGE.format(holder="fm.asarray")),
        ("build from ndarrays, which are copied", _BUILD_LARGE.format(holder="np.asarray")),
        ("load and run", _LOAD_LARGE),
    ):
        seconds, peak = in_new_process(_LARGE + source, folder / "large", layers, LAYER_WIDTH)
        print(f"  {name}: {seconds:.1f} s, peak memory {peak / 1e9:.2f} GB ({peak / weights:.2f}x)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=3, help="of the large model's weights")
    parser.add_argument("--only", choices=("minilm", "large"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "large":
            measure_minilm(Path(folder))
        if arguments.only != "minilm":
            measure_large(Path(folder), arguments.gigabytes)


if __name__ == "__main__":
    main()
