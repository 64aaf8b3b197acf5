"""Counts, sizes, primitives and source locations as short text."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Sequence

from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.sizes import Size


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size: Size) -> str:
    if isinstance(size, int):
        for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
            if size >= 1 << power:
                return f"{size / (1 << power):.1f} {unit}"
    return f"{size} bytes"


def format_list(items: Sequence[object], limit: int | None = None, separator: str = ", ") -> str:
    """The first `limit` items, and an ellipsis if there are more."""
    shown = [str(item) for item in items[:limit]]
    return separator.join(shown if len(shown) == len(items) else [*shown, "..."])


def format_primitives(names: Sequence[str], limit: int | None = None) -> str:
    """`2 reduce, exp`. Views and constants are left out, unless there is nothing else."""
    counts = collections.Counter([n for n in names if n not in (*VIEWS, "constant")] or names)
    items = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
    return format_list(items, limit) or "copy"


def format_places(places: Iterable[str], *, brief: bool = False) -> str:
    """`model.py:3, 4, 9`, without the folder where that is the current one."""
    max_files, max_lines = (2, 8) if brief else (None, None)
    lines: dict[str, list[int]] = {}
    for place in places:
        file, _, line = place.rpartition(":")
        if line.isdecimal():
            lines.setdefault(file, []).append(int(line))
        else:
            lines.setdefault(place, [])
    files = [
        f"{file.removeprefix(os.getcwd() + os.sep)}:{format_list(sorted(ns), max_lines)}"
        for file, ns in lines.items()
    ]
    return format_list([file.rstrip(":") for file in files], max_files, "; ")
