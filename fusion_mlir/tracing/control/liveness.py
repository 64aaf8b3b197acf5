"""Which local variables a statement reads, assigns, and leaves for later ones to read."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NONE: Names = frozenset()


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `roots`, but for those inside the functions and classes that they define."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, SCOPES):
            pending.extend(ast.iter_child_nodes(node))


def mentioned(*roots: ast.AST) -> Names:
    nodes = [node for root in roots for node in ast.walk(root)]
    shared = (name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names)
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name)).union(shared)


def read(node: ast.AST) -> Names:
    """The names that evaluating it may read. A comprehension's own variables are not among them."""
    if isinstance(node, ast.Name):
        return _NONE if isinstance(node.ctx, ast.Store) else frozenset([node.id])
    if isinstance(node, SCOPES):
        return mentioned(node)
    found = _NONE.union(*map(read, ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        own = mentioned(*(each.target for each in node.generators))
        return (found - own) | read(node.generators[0].iter)
    return found | mentioned(node.target) if isinstance(node, ast.AugAssign) else found


def assigned(*roots: ast.AST) -> Names:
    names, nodes = set(), list(own_nodes(*roots))
    private = {n for x in nodes if isinstance(x, ast.comprehension) for n in ast.walk(x.target)}
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.update([] if node in private else [node.id])
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)  # A definition, a handler or a pattern.
    return frozenset(names)


def captured(body: Sequence[ast.stmt]) -> Names:
    """The names that code which runs later may use: closures and generators."""
    nodes = list(own_nodes(*body))
    calls = (
        x for x in nodes if isinstance(x, ast.Call) and getattr(x.func, "id", "") in ("any", "all")
    )
    at_once = {argument for call in calls for argument in call.args}
    later = (x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp)) and x not in at_once)
    return _NONE.union(*map(_free, later))


def _free(node: ast.AST) -> Names:
    if isinstance(node, ast.GeneratorExp):
        return read(node)
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return mentioned(node)
    body = node.body if isinstance(node.body, list) else [node.body]
    shared = mentioned(*(x for x in own_nodes(*body) if isinstance(x, ast.Nonlocal)))
    return (mentioned(*body) - parameters(node.args) - assigned(*body)) | shared


def parameters(args: ast.arguments) -> Names:
    listed = (*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg)
    return frozenset(each.arg for each in listed if each is not None)


def is_endless(loop: ast.stmt) -> bool:
    return isinstance(loop, ast.While) and bool(getattr(loop.test, "value", None) in (True, 1))


class _Exits(NamedTuple):
    """What is live where each kind of jump leads."""

    after_loop: Names = _NONE
    next_step: Names = _NONE
    handler: Names = _NONE


class Liveness:
    """`before` and `after` hold, for each `if`, the live names; for a loop, those between steps."""

    def __init__(self, body: Sequence[ast.stmt], stop_flags: Mapping[ast.stmt, str] = {}) -> None:
        self._stop_flags = stop_flags
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.at_entry = self._block(body, _NONE, _Exits())

    def _block(self, body: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(body):
            live = self._statement(statement, live, exits) | exits.handler
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.If(test, body, orelse):
                arms = self._block(body, live, exits) | self._block(orelse, live, exits)
                self.before[node], self.after[node] = arms, live
                return self._simple(test, arms)
            case ast.For() | ast.While():
                return self._loop(node, live, exits)
            case ast.Break():
                return exits.after_loop
            case ast.Continue():
                return exits.next_step
            case ast.Return() | ast.Raise():
                return read(node)
            case ast.With(items, body):
                live = self._block(body, live, exits)
                for item in reversed(items):
                    live = self._simple(item, live)
                return live
            case ast.Try(body, handlers, orelse, final):
                live = self._block(final, live, exits)
                exits = exits._replace(handler=exits.handler | self._block(final, _NONE, exits))
                caught = (self._block(each.body, live, exits) - {each.name} for each in handlers)
                tests = mentioned(*(each.type for each in handlers if each.type))
                inner = exits._replace(handler=exits.handler.union(tests, *caught))
                return self._block(body, self._block(orelse, live, exits), inner)
            case ast.Match(subject, cases):
                arms = _NONE.union(*(self._block(each.body, live, exits) for each in cases))
                tests = mentioned(*(x for each in cases for x in (each.pattern, each.guard) if x))
                return live | arms | tests | read(subject)
        return self._simple(node, live)

    def _simple(self, node: ast.AST, live: Names) -> Names:
        is_sure = not any(isinstance(x, ast.BoolOp | ast.IfExp) for x in own_nodes(node))
        is_bare = isinstance(node, ast.AnnAssign) and node.value is None
        walruses = {x.target.id for x in own_nodes(node) if isinstance(x, ast.NamedExpr)}
        killed = _NONE if is_bare else assigned(node) - (_NONE if is_sure else walruses)
        return (live - killed) | read(node)

    def _loop(self, node: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        never_ends = is_endless(node) and node not in self._stop_flags
        ended = _NONE if never_ends else self._block(node.orelse, live, exits)
        head = ended | ({self._stop_flags[node]} if node in self._stop_flags else _NONE)
        while True:
            step = self._block(node.body, head, exits._replace(after_loop=live, next_step=head))
            if isinstance(node, ast.For):
                new = ended | self._simple(node.target, step)
            else:
                new = self._simple(node.test, ended | step)
            if new <= head:
                break
            head |= new
        self.before[node] = self.after[node] = head
        return head | read(node.iter) if isinstance(node, ast.For) else head
