"""The command bench: the time of a call, and of each kernel by itself."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

import fusion_mlir as fm
from fusion_mlir.artifacts import Artifact
from fusion_mlir.cli import inputs, terminal
from fusion_mlir.cli.running import inputs_for, model_of
from fusion_mlir.inspection.control_reports import ControlReport, midway
from fusion_mlir.inspection.formatting import counted
from fusion_mlir.inspection.isolation import isolated, values_at_zero
from fusion_mlir.inspection.kernel_reports import KernelReport
from fusion_mlir.inspection.ranking import KernelGroup, group_equal, rank
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.container import is_artifact, read_manifest
from fusion_mlir.runtime.devices import get_device

if TYPE_CHECKING:
    from fusion_mlir.compiler.plans import Plan

_CALL_SECONDS = 0.5
_KERNEL_SECONDS = 0.1
_MIN_CALLS = 3
_COLUMNS = ("share", "calls", "time each", "GB/s", "GFLOP/s", "workgroups", "kernel")


def bench(arguments: argparse.Namespace) -> None:
    """Time a call, and rank its kernels by their share of the time.

    Times are medians. A call includes its copies to and from the device. Each kernel is compiled
    and called by itself on random data, so its time includes the cost of one call.
    """
    model = model_of(arguments)
    given = inputs_for(model, arguments, fill_random=True)
    given |= {name: np.array(given[name]) for name in model.writes}
    seconds = median_seconds(lambda: model.run(given), _CALL_SECONDS)
    symbols = inputs.symbol_values(arguments, model.inputs, given) | dict(model.capacities)
    built = read_manifest(arguments.graph) if is_artifact(arguments.graph) else vars(arguments)
    options = {name: built[name] for name in ("fuse", "portable")}
    groups, control = (
        ([], []) if arguments.no_kernels else profile(model, symbols, seconds, options)
    )
    if arguments.json:
        kernels = [_as_json(group, symbols) for group in groups]
        report = {"device": model.device, "seconds": seconds, "kernels": kernels}
        report["control"] = [x.as_json() | {"placement": x.placement_at(symbols)} for x in control]
        terminal.show(json.dumps(report, indent=2))
        return
    terminal.show(f"{_duration(seconds)} per call on {model.device}")
    if control:
        terminal.show("\n" + "\n".join(each.description(symbols) for each in control))
    if groups:
        rows = [_COLUMNS, *(_row(group, symbols) for group in groups)]
        terminal.show("\n" + terminal.table(rows, right=range(len(_COLUMNS) - 1)))


def _as_json(group: KernelGroup, symbols: Mapping[str, int]) -> dict[str, Any]:
    kernel = group.kernel
    static = kernel.as_json()
    return {
        **{key: static[key] for key in ("name", "schedule", "inputs", "outputs", "in_place")},
        "computes": kernel.summary,
        "source_lines": group.source_lines,
        "calls": group.runs,
        "seconds": group.seconds,
        "share": group.share,
        "bytes": kernel.evaluate(kernel.bytes_moved, symbols),
        "flops": kernel.evaluate(kernel.flops, symbols),
        "launches": kernel.launches,
        "workgroups": kernel.workgroups_at(symbols),
    }


def _row(group: KernelGroup, symbols: Mapping[str, int]) -> list[str]:
    kernel = _as_json(group, symbols)
    return [
        f"{group.share:.1%}",
        str(group.runs),
        _duration(group.seconds),
        *(f"{kernel[count] / group.seconds / 1e9:.1f}" for count in ("bytes", "flops")),
        "-" if kernel["workgroups"] is None else str(kernel["workgroups"]),
        "\n".join(group.description()),
    ]


def median_seconds(call: Callable[[], object], budget: float) -> float:
    call()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while (start := time.perf_counter()) < deadline or len(times) < _MIN_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def profile(
    model: Artifact,
    symbols: Mapping[str, int],
    seconds: float,
    options: Mapping[str, Any],
    budget: float = _KERNEL_SECONDS,
) -> tuple[list[KernelGroup], list[ControlReport]]:
    """Times each kernel for `budget` seconds, given that a whole call takes `seconds`.

    It leaves out the parts of a loop's own kernel, which take less time than a call does.
    """
    from fusion_mlir.compiler.plans import plan_for  # Every other command starts sooner without it.

    device = get_device(model.device)
    report = fm.explain(model.graph, target=device.target.name, **options)
    launched = [x for x in report.kernels if x.is_launched_at(symbols) and x.runs_at(symbols)]
    groups, flags = group_equal(launched), values_at_zero(report.main, symbols)
    terminal.note(f"timing {counted(len(groups), 'kernel')}")

    def compiled(kernel: KernelReport) -> tuple[Graph, Plan]:
        graph = isolated(kernel)
        return graph, plan_for(graph, device, **options, reason="timing one kernel")

    # Most of a compile is another process's work.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        plans = {id(calls[0]): threads.submit(compiled, calls[0]) for calls in groups}

    def seconds_of(kernel: KernelReport) -> float:
        graph, plan = plans[id(kernel)].result()
        sizes = midway(kernel.enclosing, symbols)
        return median_seconds(_call_alone(kernel, graph, plan, flags, sizes), budget)

    whole = seconds if len(launched) < len(report.kernels) else 0
    return rank(groups, seconds_of, symbols, whole), report.control


def _call_alone(
    kernel: KernelReport,
    graph: Graph,
    plan: Plan,
    flags: Mapping[Value, Any],
    symbols: Mapping[str, int],
) -> Callable[[], None]:
    device = plan.shared.device
    arrays = inputs.random_inputs(graph.inputs, symbols, None, lambda _: None)
    for number, value in enumerate(kernel.call.inputs):
        is_flag = value.size == 1 and value.dtype not in dtypes.INEXACT
        if is_flag and (name := f"in{number}") in arrays:
            arrays[name] = np.full_like(arrays[name], flags[value])
    buffers = [Buffer.copy_of(array, device) for array in arrays.values()]
    scalars = {**dict.fromkeys(graph.scalars, 1), **symbols}
    bound = plan.bind({})

    def call() -> None:
        bound(buffers, scalars)
        device.wait()

    return call


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
