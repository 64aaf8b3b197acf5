"""Parses and prints MLIR text."""

from __future__ import annotations

import re

from iree.compiler import ir

from fusion_mlir.dialect.encoding import MAX_NESTING, new_context
from fusion_mlir.dialect.verifier import diagnostic_text
from fusion_mlir.errors import FormatError

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_BRACKETS = re.compile(_STRING + r"|//[^\n]*|->|([(\[{<])|([)\]}>])")
_ESCAPES = re.compile(r"//[^\n\"]*$|\\\\|((?:\\[89A-Fa-f][0-9A-Fa-f])+)", re.MULTILINE)
_UNKNOWN_LOCATION = re.compile(rf"({_STRING})| loc\(unknown\)")


def text_of(module: ir.Module, *, locations: bool = True) -> str:
    """Text that `parse` reads, with each operation's origin at the end of its line."""
    text: str = module.operation.get_asm(enable_debug_info=locations, use_local_scope=True)
    return _UNKNOWN_LOCATION.sub(lambda match: match[1] or "", text).rstrip("\n") + "\n"


def parse(text: str) -> ir.Module:
    """The module that `text` spells, which MLIR has checked and `verify` has not."""
    _check_nesting(text)
    _check_strings(text)
    try:
        module = ir.Module.parse(text, new_context())
    except ir.MLIRError as error:
        raise FormatError(diagnostic_text(error)) from None
    return module


def _check_nesting(text: str) -> None:
    """MLIR's parser recurses, and would overflow the stack."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        if match.lastindex:
            depth = max(depth + (1 if match.lastindex == 1 else -1), 0)
            if depth > MAX_NESTING:
                raise FormatError(f"brackets nest deeper than the limit of {MAX_NESTING}")


def _check_strings(text: str) -> None:
    """The bindings abort the process on a string that is not UTF-8."""
    for match in _ESCAPES.finditer(text):
        try:
            bytes.fromhex((match[1] or "").replace("\\", "")).decode()
        except UnicodeDecodeError:
            raise FormatError(f"the escape {match[1][:40]} is not UTF-8") from None
