"""Rewrites the reads of variables that are given `None` or a string, to call `choices`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusion_mlir.tracing.control import jumps, liveness
from fusion_mlir.tracing.control.liveness import Names


def _is_label(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and (node.value is None or type(node.value) is str)


def may_be_label(node: ast.expr) -> bool:
    """Whether it is None or a string, or a conditional expression with such an arm."""
    if isinstance(node, ast.IfExp):
        return may_be_label(node.body) or may_be_label(node.orelse)
    return _is_label(node)


def _labelled(target: ast.AST, value: ast.AST | None) -> Iterator[str]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _labelled(*pair)
    elif isinstance(target, ast.Name) and value is not None and _is_label(value):
        yield target.id


def found_in(body: Sequence[ast.stmt]) -> Names:
    nodes = (x for x in liveness.own_nodes(*body) if isinstance(x, ast.Assign | ast.AnnAssign))
    pairs = (
        (t, x.value) for x in nodes for t in getattr(x, "targets", None) or [vars(x)["target"]]
    )
    return frozenset(name for pair in pairs for name in _labelled(*pair)) - liveness.captured(body)


class Reads(ast.NodeTransformer):
    """`call` makes a call of one of `statements`."""

    def __init__(self, names: Names, call: Callable[..., ast.expr]) -> None:
        self._names, self._call = names, call

    def _is_read(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and type(node.ctx) is ast.Load and node.id in self._names

    def _result(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Dict) and None not in node.keys:
            node.keys = [key and self.visit(key) for key in node.keys]
            node.values = [x if self._is_read(x) else self.visit(x) for x in node.values]
            return node
        if isinstance(node, ast.Tuple):
            node.elts = list(map(self._result, node.elts))
        return node if isinstance(node, ast.Tuple) or self._is_read(node) else self.visit(node)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(name) if self._is_read(node):
                return self._call("present", node, node, f"`{name}`")
            case ast.Compare(ast.Name(name), [op], [ast.Constant(value) as right]) if (
                self._is_read(node.left)
                and _is_label(right)
                and isinstance(op, ast.Is | ast.IsNot if value is None else ast.Eq | ast.NotEq)
            ):
                wanted = isinstance(op, ast.Is | ast.Eq)
                return self._call("matches", node, node.left, right, wanted, f"`{name}`")
            case ast.AugAssign(ast.Name(name)) if name in self._names:
                read = self.visit(ast.copy_location(ast.Name(name, ast.Load()), node))
                return [jumps.assignment(name, read, node), self.generic_visit(node)]
            case ast.Return(ast.expr() as value):
                node.value = self._result(value)
                return node
        return node if isinstance(node, liveness.SCOPES) else self.generic_visit(node)
