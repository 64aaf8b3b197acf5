"""Printing: in colour on a terminal, unless NO_COLOR is set, and plain anywhere else."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TextIO

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}

# What to paint in each kind of text. The first pattern to match at a place wins.
IR = {
    "dim": r' loc\(".*|  # .*|//.*',
    "blue": r'"fusion\.\w+"|(?<== )[a-z_][\w.]*',
    "green": r'"(?:[^"\\\n]|\\.)*"',
    "cyan": r"%[\w#]+",
    "bold": r"@[\w$.]+",
}
REPORT = {"bold": r"^kernel \d+: .*", "dim": r"^  [a-z]+ "}
VERDICTS = {"green": r"\bok$", "red": r"\bDIFFERS$"}


def _in_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _painted(text: str, style: object) -> str:
    return f"\x1b[{_CODES[str(style)]}m{text}\x1b[0m"


def show(text: str, styles: Mapping[str, str] | None = None) -> None:
    if styles and _in_colour(sys.stdout):
        pattern = "|".join(f"(?P<{style}>{part})" for style, part in styles.items())
        text = re.sub(pattern, lambda m: _painted(m[0], m.lastgroup), text, flags=re.MULTILINE)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding))


def note(text: str) -> None:
    print(text, file=sys.stderr)


def complain(message: str) -> None:
    note(f"{_painted('error:', 'red') if _in_colour(sys.stderr) else 'error:'} {message}")


def table(rows: Sequence[Sequence[str]], *, right: Collection[int] = ()) -> str:
    """Aligned columns; those listed in `right` are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[n]) if n in right else cell.ljust(widths[n])
            for n, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )
