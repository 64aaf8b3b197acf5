"""Times fusion-mlir beside its peers on the CPU, in one run, and prints ratios as Markdown."""

import argparse
import importlib.metadata
import sys

from benchmarks import chart, contestants, models, overheads, peaks, throughput
from benchmarks.workloads import WORKLOADS
from fusion_mlir import settings, targets

GROUPS = ("basic", "fusion", "arithmetic", "models", "overheads")
EVERYONE = (*contestants.CONTESTANTS, "ONNX Runtime")


def _results(group, words, names):
    def wanted(name):
        return not words or any(word.lower() in name.lower() for word in words)

    if group == "models":
        yield from (throughput.run_model(name, names) for name in models.MODELS if wanted(name))
    for workload in WORKLOADS:
        if workload.group == group and wanted(workload.name):
            yield throughput.run_workload(
                workload, [n for n in names if n in contestants.CONTESTANTS]
            )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS, help="the default is all")
    parser.add_argument("--only", action="append", metavar="WORD", help="workloads named so")
    parser.add_argument("--without", action="append", default=[], choices=EVERYONE[1:])
    parser.add_argument("--chart", metavar="FILE.svg", help="also draw the ratios")
    arguments = parser.parse_args()
    names = [name for name in EVERYONE if name not in arguments.without]

    packages = ("numpy", "torch", "jax", "onnxruntime")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{targets.host_cpu().name}, {settings.threads()} threads; {versions}.")
    print(f"Peaks: {peaks.arithmetic() / 1e9:.0f} GFLOP/s, {peaks.memory(1 << 29) / 1e9:.0f} GB/s.")
    drawn = []
    for group in arguments.group or GROUPS:
        results = []
        for result in _results(group, arguments.only, names):
            print(f"{result.name}: {result.ratio:.2f} of {result.best_peer}", file=sys.stderr)
            results.append(result)
        if results:
            print(f"\n### {group.capitalize()}\n\n{throughput.table(results)}", flush=True)
            drawn += results if group != "basic" else []
        if group == "overheads":
            print("\n### Overheads")
            for measure in overheads.MEASUREMENTS:
                print(f"\n{measure()}", flush=True)
    if arguments.chart:
        chart.draw(drawn, arguments.chart)


if __name__ == "__main__":
    main()
