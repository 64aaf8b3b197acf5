"""`explain`: which kernels a graph becomes, and why."""

from __future__ import annotations

import collections
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from fusion_mlir.inspection import costs
from fusion_mlir.inspection.arguments import graph_and_settings, options_for
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation


@attrs.frozen
class KernelReport:
    """One call of a kernel. Sizes are expressions where the graph has symbolic ones."""

    name: str
    schedule: str
    operations: tuple[str, ...]  # Its primitives, in order.
    source_lines: tuple[str, ...]  # Each as "file:line".
    bytes_moved: Size
    flops: Size
    boundary: str  # Why it was not fused further.
    call: Operation = attrs.field(repr=False)
    body: Graph = attrs.field(repr=False)

    @property
    def summary(self) -> str:
        """The primitives that compute something, with their counts."""
        working = [name for name in self.operations if name not in (*VIEWS, "constant")]
        counts = collections.Counter(working or self.operations)
        return ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items()) or "copy"

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "schedule": self.schedule,
            "operations": list(self.operations),
            "source_lines": list(self.source_lines),
            "bytes_moved": _json_size(self.bytes_moved),
            "flops": _json_size(self.flops),
            "boundary": self.boundary,
            "inputs": [str(value.spec) for value in self.call.inputs],
            "outputs": [str(value.spec) for value in self.call.outputs],
        }


@attrs.frozen(repr=False)
class Report:
    """`kernels` run at each call, in order. `preparation` runs once, on the weights."""

    target: str
    operation_count: int
    kernels: list[KernelReport]
    preparation: list[KernelReport]
    main: Graph

    def as_json(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "operation_count": self.operation_count,
            "kernels": [kernel.as_json() for kernel in self.kernels],
            "preparation": [kernel.as_json() for kernel in self.preparation],
        }

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        moved = sum((kernel.bytes_moved for kernel in self.kernels), start=0)
        yield (
            f"{counted(self.operation_count, 'operation')} in "
            f"{counted(len(self.kernels), 'kernel')} for {self.target}; "
            f"a call moves {format_bytes(moved)}"
        )
        for number, kernel in enumerate(self.kernels):
            yield f"\nkernel {number}: {kernel.schedule} (@{kernel.name})"
            fields = {
                "computes": kernel.summary,
                "gives": ", ".join(str(value.spec) for value in kernel.call.outputs),
                "moves": format_bytes(kernel.bytes_moved),
                "from": format_places(kernel.source_lines),
                "boundary": kernel.boundary,
            }
            for label, text in fields.items():
                yield from textwrap.wrap(
                    text,
                    100,
                    initial_indent=f"  {label:10}",
                    subsequent_indent=" " * 12,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
        if self.preparation:
            moved = sum((kernel.bytes_moved for kernel in self.preparation), start=0)
            count = counted(len(self.preparation), "kernel")
            yield f"\nat load: {count} on the weights, moving {format_bytes(moved)}"


def explain(
    graph: Graph | Callable[..., Any],
    *args: Any,
    target: str = "cpu",
    fuse: bool = True,
    portable: bool = False,
    **kwargs: Any,
) -> Report:
    """A printable report on the kernels of a graph, or of a function on example arguments.

    Each of its `kernels` has `schedule`, `operations`, `source_lines`, `bytes_moved` and
    `boundary`, which says why it was not fused further.
    """
    from fusion_mlir.compiler.driver import fused
    from fusion_mlir.dialect import read_module

    graph, (target,) = graph_and_settings(graph, args, kwargs, {"target": target})
    options = options_for(target, fuse=fuse, portable=portable)
    functions = read_module(fused(graph, options))
    return Report(
        target=options.target.name,
        operation_count=len(graph.operations),
        kernels=_kernels(functions["main"]),
        preparation=_kernels(functions["prepare"]) if "prepare" in functions else [],
        main=functions["main"],
    )


def _kernels(caller: Graph) -> list[KernelReport]:
    return [_kernel(op) for op in caller.operations if op.regions]


def _kernel(call: Operation) -> KernelReport:
    [function] = call.regions
    body = inline_calls(function)
    # Equal kernels share one body, so each call lists the lines that it stands for.
    places = call.attributes.get("lines") or [op.location.place for op in body.operations]
    return KernelReport(
        name=call.attributes["callee"],
        schedule=function.attributes["schedule"],
        operations=tuple(op.name for op in body.operations),
        source_lines=tuple(dict.fromkeys(filter(None, places))),
        bytes_moved=costs.bytes_moved(body),
        flops=costs.flops(body),
        boundary=call.attributes.get("boundary", "it was given so"),
        call=call,
        body=body,
    )


def _json_size(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size: Size) -> str:
    if isinstance(size, int):
        for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
            if size >= 1 << power:
                return f"{size / (1 << power):.1f} {unit}"
    return f"{size} bytes"


def format_places(places: Iterable[str]) -> str:
    """`model.py:3, 4, 9`, without the folder where that is the current one."""
    lines: dict[str, list[int]] = {}
    for place in places:
        file, _, line = place.rpartition(":")
        if line.isdecimal():
            lines.setdefault(file, []).append(int(line))
        else:
            lines.setdefault(place, [])
    return "; ".join(
        f"{file.removeprefix(os.getcwd() + os.sep)}:{', '.join(map(str, sorted(ns)))}".rstrip(":")
        for file, ns in lines.items()
    )
