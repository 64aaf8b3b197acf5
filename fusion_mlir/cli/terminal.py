"""Printing, in colour on a terminal. `rich` is imported only when it is needed, as that is slow."""

from __future__ import annotations

import io
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TextIO

# For each kind of text, the pattern that gets each of rich's styles. The first match wins.
IR = {
    "dim": r' loc\(".*|  # .*|//.*',
    "blue": r'"fusion(?:_cf)?\.\w+"|(?<== )[a-z_][\w.]*',
    "green": r'"(?:[^"\\\n]|\\.)*"',
    "cyan": r"%[\w#]+",
    "bold": r"@[\w$.]+",
}
REPORT = {"bold": r"^kernel \d+: .*", "dim": r"^  [a-z]+ |^ share .*"}
VERDICTS = {"green": r"\bok$", "red": r"\bDIFFERS$"}


def _print(text: str, styles: Mapping[str, str] | None, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding)
    if not (styles and stream.isatty()):
        print(text, file=stream)
        return
    from rich.console import Console
    from rich.text import Text

    pattern = "(?m)" + "|".join(f"(?P<{style}>{part})" for style, part in styles.items())
    console = Console(file=stream, soft_wrap=True)
    for line in map(Text, text.split("\n")):  # Splitting one styled Text takes quadratic time.
        line.highlight_regex(pattern)
        console.print(line)


def show(text: str, styles: Mapping[str, str] | None = None) -> None:
    _print(text, styles, sys.stdout)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def error(message: str) -> None:
    _print(f"error: {message}", {"red": "^error:"}, sys.stderr)


def table(rows: Sequence[Sequence[str]], *, right: Collection[int] = ()) -> str:
    """Aligned columns; those listed in `right` are right-aligned. No cell is wrapped or cut."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if n in right else "left") for n in range(len(rows[0])))
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))
    rendered = io.StringIO()
    Console(file=rendered, width=sys.maxsize, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in rendered.getvalue().splitlines())
