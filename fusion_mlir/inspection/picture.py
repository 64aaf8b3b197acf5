"""A report as a picture, laid out by Graphviz."""

from __future__ import annotations

import html
import subprocess
import textwrap
from collections.abc import Iterator
from pathlib import Path

from fusion_mlir.errors import ArgumentError
from fusion_mlir.files import FileError, PathLike, replacing
from fusion_mlir.inspection.formatting import format_bytes, format_places
from fusion_mlir.inspection.report import Report

FORMATS = ("svg", "dot", "png", "pdf")

_COLOURS = ("#d6e6f7", "#fde3c8", "#d9efd4", "#ecdcf2", "#fbf0bf", "#f8d8dc", "#d3eeee")


def save_picture(report: Report, path: PathLike) -> None:
    """Draws the kernels and the tensors between them, in the format that the suffix names."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise ArgumentError(f"{path}: a picture's name ends in .{', .'.join(FORMATS)}")
    data = "\n".join(_dot(report)).encode()
    if kind != "dot":
        data = _laid_out(data, kind)
    with replacing(path) as file:
        file.write(data)


def _laid_out(source: bytes, kind: str) -> bytes:
    try:
        done = subprocess.run(["dot", f"-T{kind}"], input=source, capture_output=True)
    except OSError:
        raise FileError(f"a .{kind} picture needs Graphviz; install it, or ask for .dot") from None
    if done.returncode:
        raise FileError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()[:200]}")
    return done.stdout


def _label(*lines: str) -> str:
    """A quoted label, in which neither DOT's escapes nor entities mean anything."""
    wrapped = (part for line in lines for part in textwrap.wrap(line[:400], 44))
    shown = ("".join(c if c.isprintable() else "?" for c in part) for part in wrapped)
    return '"' + "\\n".join(html.escape(part).replace("\\", "\\\\") for part in shown) + '"'


def _dot(report: Report) -> Iterator[str]:
    main = report.main
    yield "digraph kernels {"
    yield '  node [fontname="Helvetica", fontsize=11, shape=box, color="#555555"];'
    yield '  edge [fontname="Helvetica", fontsize=9, color="#555555"];'
    producers = {value: f"input{n}" for n, (_, value) in enumerate(main.parameters)}
    for name, value in main.parameters:
        yield f"  {producers[value]} [shape=ellipse, label={_label(name)}];"
    weights = {value for _, value in main.weights}
    schedules = list(dict.fromkeys(kernel.schedule for kernel in report.kernels))
    for number, kernel in enumerate(report.kernels):
        weight_bytes = sum(value.spec.nbytes for value in kernel.call.inputs if value in weights)
        label = _label(
            f"{number}: {kernel.schedule}",
            kernel.summary,
            f"{format_bytes(weight_bytes)} of weights" if weight_bytes else "",
            format_places(Path(place).name for place in kernel.source_lines),
        )
        colour = _COLOURS[schedules.index(kernel.schedule) % len(_COLOURS)]
        style = f'style="rounded,filled", fillcolor="{colour}"'
        yield f"  kernel{number} [{style}, label={label}, tooltip={_label(kernel.boundary)}];"
        for value in kernel.call.inputs:
            if value in producers:
                yield f"  {producers[value]} -> kernel{number} [label={_label(str(value.spec))}];"
        producers.update((value, f"kernel{number}") for value in kernel.call.outputs)
    for number, (name, value) in enumerate(main.results + main.writes):
        yield f"  output{number} [shape=ellipse, peripheries=2, label={_label(name)}];"
        if value in producers:
            yield f"  {producers[value]} -> output{number} [label={_label(str(value.spec))}];"
    yield "}\n"
