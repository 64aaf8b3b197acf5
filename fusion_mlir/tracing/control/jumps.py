"""Replaces `break`, `continue` and nested `return` by flags, which a graph can carry.

What follows a statement that may jump goes under `if not flag`. Each loop that can end early gets a
flag of its own, which it tests between steps.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from typing import Any

from fusion_mlir.tracing.control.liveness import is_endless, own_nodes

# A dot keeps these apart from the program's own names.
_RETURNED, RESULT = "fm.returned", "fm.result"
_LOOPS = (ast.For, ast.While)
_JUMPS = (ast.Break, ast.Continue, ast.Return)


def assignment(name: str, value: Any, at: ast.AST) -> ast.stmt:
    value = value if isinstance(value, ast.expr) else ast.Constant(value)
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _unless(flag: str, body: list[ast.stmt]) -> ast.stmt:
    """Where the flag holds it is set again, which makes it a constant if `body` sets it too."""
    held = [assignment(flag, True, body[0])]
    return ast.copy_location(ast.If(ast.Name(flag, ast.Load()), held, body), body[0])


def blocks_of(node: ast.AST) -> list[tuple[Any, str]]:
    """Each list of statements directly in `node`, as its owner and the attribute's name."""
    owners = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    names = ("body", "orelse", "finalbody")
    return [(x, name) for x in owners for name in names if isinstance(getattr(x, name, 0), list)]


def _jumps_in(body: Sequence[ast.stmt]) -> set[type]:
    """The kinds of jump that leave these statements."""
    found: set[type] = set()
    for node in body:
        if isinstance(node, _JUMPS):
            found.add(type(node))
        elif isinstance(node, _LOOPS):
            found |= (_jumps_in(node.body) & {ast.Return}) | _jumps_in(node.orelse)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.update(*(_jumps_in(getattr(*block)) for block in blocks_of(node)))
    return found


def _can_end(body: Sequence[ast.stmt]) -> bool:
    """Whether control may reach the end of these statements."""
    for node in body:
        if isinstance(node, ast.If) and not (_can_end(node.body) or _can_end(node.orelse)):
            return False
        if isinstance(node, _LOOPS) and ast.Break not in _jumps_in(node.body):
            if is_endless(node) or not _can_end(node.orelse):
                return False
        elif isinstance(node, (*_JUMPS, ast.Raise)):
            return False
    return True


def has_jump_in_finally(body: Sequence[ast.stmt]) -> bool:
    """Such a jump also discards an exception, which no flag does."""
    return any(_jumps_in(getattr(node, "finalbody", ())) for node in own_nodes(*body))


class JumpLowering:
    """`stop_flags` gives the flag of each loop that has one."""

    def __init__(self) -> None:
        self.stop_flags: dict[ast.stmt, str] = {}
        self._numbers = itertools.count()
        # For each open loop, the flags to stop it and to skip the rest of a step.
        self._loops: list[tuple[str, str]] = []

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        if ast.Return not in _jumps_in([x for x in body if not isinstance(x, ast.Return)]):
            return [new for x in body for new in ([x] if _jumps_in([x]) else self._statement(x))]
        first, last = body[0], body[-1]
        ending = [ast.copy_location(ast.Return(None), last)] * _can_end(body)
        start = [assignment(_RETURNED, False, first)]
        result = ast.Name(RESULT, ast.Load())
        return [*start, *self._block([*body, *ending]), ast.copy_location(ast.Return(result), last)]

    @property
    def _guard(self) -> str:
        return self._loops[-1][1] if self._loops else _RETURNED

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for position, node in enumerate(body):
            may_jump, rest = _jumps_in([node]), list(body[position + 1 :])
            if isinstance(node, ast.If) and may_jump and rest:
                # Where one arm always jumps, the rest belongs to the other and needs no flag.
                ends = _can_end(node.body), _can_end(node.orelse)
                if ends[0] != ends[1]:
                    (node.body if ends[0] else node.orelse).extend(rest)
                    return [*lowered, *self._statement(node)]
            is_last = not _can_end([node])
            lowered += self._statement(node)
            if may_jump:
                return lowered + (
                    [] if is_last or not rest else [_unless(self._guard, self._block(rest))]
                )
        return lowered

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, _JUMPS):
            flags = [*self._loops[-1]] if self._loops else []
            flags = flags[1:] if isinstance(node, ast.Continue) else flags
            result = []
            if isinstance(node, ast.Return):
                flags = [_RETURNED, *itertools.chain(*self._loops)]
                result = [assignment(RESULT, node.value, node)]
            return [*result, *(assignment(flag, True, node) for flag in dict.fromkeys(flags))]
        if isinstance(node, _LOOPS):
            return self._loop(node)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            skips_else = isinstance(node, ast.Try) and node.orelse and _jumps_in(node.body)
            for owner, name in blocks_of(node):
                setattr(owner, name, self._block(getattr(owner, name)))
            if skips_else and isinstance(node, ast.Try):
                node.orelse = [_unless(self._guard, node.orelse)]
        return [node]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        jumps, number = _jumps_in(node.body), next(self._numbers)
        stop = f"fm.stop{number}"
        skip = f"fm.skip{number}" if ast.Continue in jumps else stop
        stops = bool(jumps - {ast.Continue})
        flags = dict.fromkeys([stop] * stops + [skip] * (ast.Continue in jumps))
        self._loops.append((stop, skip))
        node.body = [*(assignment(flag, False, node) for flag in flags), *self._block(node.body)]
        self._loops.pop()
        orelse, node.orelse = self._block(node.orelse), []
        if not stops:
            return [node, *orelse]
        self.stop_flags[node] = stop
        return [assignment(stop, False, node), node, *([_unless(stop, orelse)] if orelse else [])]
