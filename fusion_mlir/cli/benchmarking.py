"""The command bench: the time of a call, and of each kernel by itself."""

from __future__ import annotations

import argparse
import json
import statistics
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fusion_mlir as fm
from fusion_mlir.artifacts import Artifact
from fusion_mlir.cli import inputs, terminal
from fusion_mlir.cli.running import inputs_for, model_of
from fusion_mlir.inspection.report import KernelReport, counted
from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import NO_ATTRIBUTES, Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.container import is_artifact, read_manifest
from fusion_mlir.runtime.devices import Device, get_device

_CALL_SECONDS = 0.5
_KERNEL_SECONDS = 0.1
_MIN_CALLS = 3


def bench(arguments: argparse.Namespace) -> None:
    """Time a call, and each kernel.

    Times are medians. A call includes its copies to and from the device. Each kernel is compiled
    and called by itself on random data, so its time includes the cost of one call.
    """
    model = model_of(arguments)
    given = inputs_for(model, arguments, fill_random=True)
    given |= {name: np.array(given[name]) for name in model.writes}
    seconds = median_seconds(lambda: model.run(given), _CALL_SECONDS)
    symbols = inputs.symbol_values(arguments, model.inputs, given)
    kernels = [] if arguments.no_kernels else _time_kernels(model, symbols, arguments)
    if arguments.json:
        report = {"device": model.device, "seconds": seconds, "kernels": kernels}
        terminal.show(json.dumps(report, indent=2))
        return
    terminal.show(f"{_duration(seconds)} per call on {model.device}")
    rows = [["kernel", "schedule", "calls", "time each", "GB/s", "GFLOP/s", "computes"]]
    for kernel in kernels:
        rates = (f"{kernel[count] / kernel['seconds'] / 1e9:.1f}" for count in ("bytes", "flops"))
        name, schedule, calls = f"@{kernel['name']}", kernel["schedule"], str(kernel["calls"])
        computes = textwrap.shorten(kernel["computes"], 44, placeholder=" ...")
        rows.append([name, schedule, calls, _duration(kernel["seconds"]), *rates, computes])
    if kernels:
        terminal.show("\n" + terminal.table(rows, right=range(2, 6)))


def median_seconds(call: Callable[[], object], budget: float) -> float:
    call()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while (start := time.perf_counter()) < deadline or len(times) < _MIN_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _time_kernels(
    model: Artifact, symbols: Mapping[str, int], arguments: argparse.Namespace
) -> list[dict[str, Any]]:
    built = read_manifest(arguments.graph) if is_artifact(arguments.graph) else vars(arguments)
    device, options = get_device(model.device), {name: built[name] for name in ("fuse", "portable")}
    calls: dict[str, list[KernelReport]] = {}
    for kernel in fm.explain(model.graph, target=device.target.name, **options).kernels:
        calls.setdefault(kernel.name, []).append(kernel)
    terminal.note(f"timing {counted(len(calls), 'kernel')}")
    return [
        {
            "name": kernel.name,
            "schedule": kernel.schedule,
            "computes": kernel.summary,
            "calls": 1 + len(repeats),
            "seconds": _time_alone(kernel.body, symbols, device, options),
            "bytes": sizes.evaluate(kernel.bytes_moved, symbols),
            "flops": sizes.evaluate(kernel.flops, symbols),
        }
        for kernel, *repeats in calls.values()
    ]


def _unchecked(op: Operation, operands: tuple[Value, ...]) -> Sequence[Value]:
    """The whole graph checks its indices in kernels of their own."""
    held = {name: False if name == "checked" else value for name, value in op.attributes.items()}
    return attrs.evolve(op, inputs=operands, attributes=Attributes(held)).outputs


def _time_alone(
    body: Graph, symbols: Mapping[str, int], device: Device, options: Mapping[str, Any]
) -> float:
    from fusion_mlir.compiler.plans import plan_for  # Every other command starts sooner without it.

    graph = attrs.evolve(body.clone(_unchecked), attributes=NO_ATTRIBUTES)
    graph = attrs.evolve(graph, parameters=graph.parameters + graph.weights, weights=())
    arrays = inputs.random_inputs(graph.inputs, symbols, None, lambda _: None)
    buffers = [Buffer.copy_of(array, device) for array in arrays.values()]
    bound = plan_for(graph, device, **options, reason="timing one kernel").bind({})

    def call() -> None:
        bound(buffers, symbols)
        device.wait()

    return median_seconds(call, _KERNEL_SECONDS)


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
