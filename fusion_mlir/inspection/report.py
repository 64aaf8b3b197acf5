"""`explain`: which kernels a graph becomes, which of them take the time, and why each ends."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from fusion_mlir.inspection import costs
from fusion_mlir.inspection.arguments import graph_and_settings, options_for
from fusion_mlir.inspection.control_reports import ControlReport, midway
from fusion_mlir.inspection.formatting import counted, format_bytes, format_list, format_places
from fusion_mlir.inspection.kernel_reports import KernelReport
from fusion_mlir.inspection.ranking import KernelGroup, group_equal, rank
from fusion_mlir.ir.graph import Graph
from fusion_mlir.targets import Target

# Unless all are asked for, the most kernels that are ranked, and that are listed in full.
_MAX_SHOWN = 10


@attrs.frozen(repr=False)
class Report:
    """`kernels` run at each call, in order. `preparation` runs once, on the weights."""

    target: str
    operation_count: int
    kernels: list[KernelReport]
    preparation: list[KernelReport]
    ranking: list[KernelGroup]  # By estimated share of the time.
    main: Graph
    control: list[ControlReport]  # The loops and branches that the passes leave, in order.

    @property
    def writes(self) -> tuple[str, ...]:
        """The inputs that a call writes in place."""
        return tuple(name for name, _ in self.main.writes)

    def as_json(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "operation_count": self.operation_count,
            "writes": list(self.writes),
            "ranking": [
                {"name": group.kernel.name, "calls": group.runs, "share": group.share}
                for group in self.ranking
            ],
            "kernels": [kernel.as_json() for kernel in self.kernels],
            "control": [each.as_json() for each in self.control],
            "preparation": [kernel.as_json() for kernel in self.preparation],
        }

    def text(self, *, full: bool = False) -> str:
        """The ranking, and then each kernel if there are few of them or with `full`."""
        return "\n".join(self._lines(full))

    def __repr__(self) -> str:
        return self.text()

    def _lines(self, full: bool) -> Iterator[str]:
        typical = costs.typical_sizes()
        assumed = ", ".join(f"{each.name} = {typical[each.name]}" for each in self.main.symbols)
        yield (
            f"{counted(self.operation_count, 'operation')} in "
            f"{counted(len(self.kernels), 'kernel')} for {self.target}; "
            f"a call moves {_bytes_moved(self.kernels)}{f' with {assumed}' if assumed else ''}"
        )
        if self.writes:
            names = format_list(self.writes, None if full else _MAX_SHOWN)
            yield f"inputs written in place: {names}"
        if self.control:
            yield "\nloops and branches:"
            shown = self.control[: None if full else _MAX_SHOWN]
            yield from (f"  {each.description(typical)}" for each in shown)
            yield from ["  ..."] * (len(shown) < len(self.control))
        if self.kernels:
            yield from self._ranking_lines(len(self.ranking) if full else _MAX_SHOWN)
        if full or len(self.kernels) <= _MAX_SHOWN:
            for number, kernel in enumerate(self.kernels):
                yield from _kernel_lines(number, kernel)
        else:
            yield "\nto list every kernel and why it ends, use --all or report.text(full=True)"
        if self.preparation:
            count = counted(len(self.preparation), "kernel")
            yield f"\nat load: {count} on the weights, moving {_bytes_moved(self.preparation)}"

    def _ranking_lines(self, limit: int) -> Iterator[str]:
        typical = costs.typical_sizes()
        yield "\nby estimated share of the time:"
        row = "{:>6}  {:>5}  {:>10}  {}".format
        yield row("share", "calls", "workgroups", "kernel")
        for group in self.ranking[:limit]:
            first, *others = group.description()
            count = group.kernel.workgroups_at(typical)
            yield row(f"{group.share:.1%}", group.runs, "-" if count is None else count, first)
            yield from (row("", "", "", line) for line in others)
        if rest := self.ranking[limit:]:
            share, calls = sum(g.share for g in rest), sum(g.runs for g in rest)
            yield row(f"{share:.1%}", calls, "", counted(len(rest), "other kernel"))


def _bytes_moved(kernels: Sequence[KernelReport]) -> str:
    typical = costs.typical_sizes()
    return format_bytes(
        sum(each.runs_at(typical) * each.evaluate(each.bytes_moved, typical) for each in kernels)
    )


def _kernel_lines(number: int, kernel: KernelReport) -> Iterator[str]:
    yield f"\nkernel {number}: {kernel.schedule} (@{kernel.name})"
    counts = kernel.workgroups_per_launch
    workgroups = "workgroups that IREE chooses"
    if None not in counts:
        workgroups = f"{format_list(counts)} workgroup{'' if counts == (1,) else 's'}"
    fields = {
        "computes": kernel.summary,
        "gives": format_list([value.spec for value in kernel.call.outputs]),
        "writes": format_list(kernel.writes),
        "moves": format_bytes(kernel.bytes_moved),
        "inside": format_list([each.title for each in kernel.enclosing]),
        "launches": f"{kernel.launches}, of {workgroups}" if kernel.launched else "none of its own",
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


def explain(
    graph: Graph | Callable[..., Any],
    *args: Any,
    target: str = "cpu",
    fuse: bool = True,
    portable: bool = False,
    **kwargs: Any,
) -> Report:
    """A printable report on the kernels of a graph, or of a function on example arguments.

    It opens with the kernels ranked by their estimated share of the time. Each of its `kernels`
    has `schedule`, `operations`, `source_lines`, `bytes_moved`, `flops`, `launches`, `workgroups`
    and `boundary`, which says why it was not fused further. Its `control` says how each loop and
    branch runs. Nothing is compiled.
    """
    from fusion_mlir.compiler.driver import fused
    from fusion_mlir.dialect import read_module
    from fusion_mlir.inspection.analysis import report_function

    graph, (target,) = graph_and_settings(graph, args, kwargs, {"target": target})
    options = options_for(target, fuse=fuse, portable=portable)
    functions = read_module(fused(graph.without_aliases(), options))
    kernels, control = report_function(functions["main"], options.target)
    prepare, estimate = functions.get("prepare"), functools.partial(_estimate, options.target)
    return Report(
        target=options.target.name,
        operation_count=sum(1 for _ in graph.walk()),
        kernels=kernels,
        preparation=[] if prepare is None else report_function(prepare, options.target)[0],
        ranking=rank(group_equal(kernels), estimate, costs.typical_sizes()),
        main=functions["main"],
        control=control,
    )


def _estimate(target: Target, kernel: KernelReport) -> float:
    typical = costs.typical_sizes()
    launches = kernel.launches if kernel.is_launched_at(typical) else 0
    symbols = midway(kernel.enclosing, typical)
    return costs.estimate_seconds(
        kernel.body, kernel.schedule, kernel.bytes_moved, launches, target, symbols
    )
