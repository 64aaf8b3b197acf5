"""Rewrites a function so that its loops, branches and conditions call `statements`.

The bodies stay in the function's own frame. A closure at its start makes cells of the variables
that a region may carry, through which `statements` reads and replaces them.
"""

from __future__ import annotations

import ast
import copy
import itertools
import types
from collections.abc import Sequence
from typing import Any

from fusion_mlir.tracing.attempts import Place
from fusion_mlir.tracing.control import jumps, liveness, optional_names, source
from fusion_mlir.tracing.control.liveness import Liveness, Names, own_nodes

STATEMENTS = "fm.statements"  # The built-in under which the code finds that module.
_CELLS = "fm.cells"
_CONTROL = (ast.For, ast.While, ast.If, ast.IfExp, ast.BoolOp, ast.Assert, ast.Raise, ast.Not,
            ast.Compare, *liveness.COMPREHENSIONS)  # fmt: skip
# With these a function could tell that it has been rewritten.
_INTROSPECTION = frozenset(("locals", "eval", "exec", "dir"))
_SUSPENDING = (ast.Yield, ast.YieldFrom, ast.Await, ast.TryStar)
# These take every item of a generator, at once. The reducers look at each as it comes.
_REDUCERS = ("sum", "min", "max")
_CONSUMERS = (*_REDUCERS, "list", "tuple")
_GROWING = ("append", "extend")

_MAX_CACHED = 1024
_rewritten: dict[tuple[types.CodeType, str, frozenset[Place]], types.CodeType] = {}


def rewritten(
    code: types.CodeType, module_globals: dict[str, Any], lazy: frozenset[Place]
) -> types.CodeType:
    """`code` itself where there is nothing to capture, or no source for it."""
    if (key := (code, code.co_filename, lazy)) not in _rewritten:
        node, new = source.definition_of(code, module_globals), None
        if node is not None and any(map(_is_control, ast.walk(node))):
            new = source.compiled(_rewritten_function(node, code.co_filename, lazy), code)
        if len(_rewritten) >= _MAX_CACHED:
            _rewritten.clear()
        _rewritten[key] = new or code
    return _rewritten.get(key, code)


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _call(function: str, at: ast.AST, *args: Any) -> ast.Call:
    given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    callee = ast.Attribute(_name(STATEMENTS), function, ast.Load())
    return ast.copy_location(ast.Call(callee, given, []), at)


def _lambda(body: ast.expr, *names: str) -> ast.expr:
    parameters = source.no_parameters()
    parameters.args = [ast.arg(name) for name in names]
    return ast.copy_location(ast.Lambda(parameters, body), body)


def _can_defer(*nodes: ast.AST) -> bool:
    """Whether an expression means the same inside a lambda."""
    inner = (each for node in nodes for each in ast.walk(node))
    return not any(isinstance(x, ast.NamedExpr) or getattr(x, "id", "") == "super" for x in inner)


def _rewritten_function(
    node: ast.FunctionDef, file: str, lazy: frozenset[Place]
) -> ast.FunctionDef:
    nodes = list(own_nodes(*node.body))
    deleted = (x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del))
    if (
        any(isinstance(each, _SUSPENDING) for each in nodes)
        or any(_calls(each, _INTROSPECTION) or _is_bare_vars(each) for each in nodes)
        or any(isinstance(x, ast.While) and x.orelse and not _can_defer(x.test) for x in nodes)
        or any(x.startswith("__") and not x.endswith("__") for x in liveness.assigned(*node.body))
        or jumps.has_jump_in_finally(node.body)
    ):
        return node
    body = [_Preparation(nodes, file, lazy).visit(each) for each in node.body]
    declared = [x for x in nodes if isinstance(x, ast.Global | ast.Nonlocal)]
    outer = {name for each in declared for name in each.names}
    own = liveness.assigned(*body) - outer - liveness.parameters(node.args)
    optional = optional_names.found_in(body) - outer
    body = optional_names.Reads(optional, _call).visit(ast.Module(body, [])).body
    # A variable that may be read before it is assigned gets a flag that says if it has been.
    unsure = (Liveness(body).at_entry & own) | (own & {each.id for each in deleted})
    unsure = (unsure - liveness.captured(body)) & liveness.assigned(*_control_statements(body))
    unsure -= liveness.assigned(*(x for x in nodes if isinstance(x, ast.pattern)))
    unsure -= {x.name for x in nodes if isinstance(x, ast.ExceptHandler)}
    body = _BoundFlags(unsure).block(body)
    body[:0] = [jumps.assignment(_flag_of(name), False, node) for name in sorted(unsure)]
    lowering = jumps.JumpLowering()
    body = lowering.function_body(body)
    globals_ = {name for each in declared if isinstance(each, ast.Global) for name in each.names}
    optional |= {jumps.RESULT}
    rewriter = _Rewriter(
        body, file, lazy, lowering.stop_flags, globals_, outer - globals_, optional
    )
    body = rewriter.block(body)
    cells = ast.Tuple([_name(name) for name in sorted(rewriter.cells)], ast.Load())
    start = jumps.assignment(_CELLS, _lambda(ast.copy_location(cells, node)), node)
    node.body = [*declared, start, *body]
    return node


def _control_statements(body: Sequence[ast.stmt]) -> list[ast.AST]:
    """The statements that may run under a condition: all from the first loop or branch on."""
    control = ast.For | ast.While | ast.If
    found = (n for n, x in enumerate(body) if any(isinstance(y, control) for y in own_nodes(x)))
    return list(body[next(found, len(body)) :])


def _is_control(node: ast.AST) -> bool:
    return isinstance(node, _CONTROL) or _calls(node, ["bool"])


def _calls(node: ast.AST, names: Any) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in names


def _is_bare_vars(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _calls(node, ["vars"]) and not node.args


def _flag_of(name: str) -> str:
    return f"fm.bound.{name}"


class _OwnScope(ast.NodeTransformer):
    """Leaves alone the functions and classes that the code defines."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, liveness.SCOPES) else super().visit(node)

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = map(self.visit, body)
        return [new for each in results for new in (each if isinstance(each, list) else [each])]


class _Preparation(_OwnScope):
    """Reduces the forms of control flow to fewer."""

    def __init__(self, nodes: Sequence[ast.AST], file: str, lazy: frozenset[Place]) -> None:
        self._file, self._lazy = file, lazy
        control = (x for x in nodes if isinstance(x, ast.For | ast.While | ast.If))
        inner = list(own_nodes(*control))
        grown = [x.value for x in inner if isinstance(x, ast.Attribute) and x.attr in _GROWING]
        grown += [
            x.target for x in inner if isinstance(x, ast.AugAssign) and type(x.value) is ast.List
        ]
        self._growing = set(map(ast.unparse, grown))

    def visit_Global(self, node: ast.stmt) -> ast.stmt:  # It moves to the function's start.
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        error = ast.Call(_name("AssertionError"), [node.msg] if node.msg else [], [])
        raising = ast.copy_location(ast.Raise(error, None), node)
        checking = ast.If(node.test, [ast.Pass()], [raising]) if __debug__ else ast.Pass()
        return ast.fix_missing_locations(ast.copy_location(checking, node))

    def visit_While(self, node: ast.While) -> ast.stmt:
        self.generic_visit(node)
        if not _can_defer(node.test):
            leaving = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node)
            node.test, node.body = ast.Constant(True), [leaving, *node.body]
        return ast.fix_missing_locations(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name(name), [ast.GeneratorExp() as x, *_]) if name in _CONSUMERS:
                place = self._file, x.lineno, x.col_offset
                if place not in self._lazy and _can_defer(x):
                    items = ast.copy_location(ast.ListComp(x.elt, x.generators), x)
                    if name in _REDUCERS:
                        items.elt = _call("taken", x.elt, place, _name(name), x.elt)
                    call = _call("consumed", node, place, node.func, items, *node.args[1:])
                    call.keywords = node.keywords
                    return call
        return node

    def visit_Return(self, node: ast.Return) -> Any:
        return self._as_branch(node) or self.generic_visit(node)

    def _as_branch(self, node: ast.Return | ast.Assign) -> Any:
        """`None if c else x` as an `if`, since only a variable can hold None or a string."""
        if not (isinstance(value := node.value, ast.IfExp) and optional_names.may_be_label(value)):
            return None
        then, otherwise = copy.deepcopy(node), copy.deepcopy(node)
        then.value, otherwise.value = value.body, value.orelse
        return self.visit(ast.copy_location(ast.If(value.test, [then], [otherwise]), value))

    def visit_Assign(self, node: ast.Assign) -> Any:
        if [*map(type, node.targets)] == [ast.Name] and (branch := self._as_branch(node)):
            return branch
        self.generic_visit(node)
        node.value = self._assigned(node.targets[0], node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        self.generic_visit(node)
        node.value = node.value and self._assigned(node.target, node.value)
        return node

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            if len(target.elts) == len(value.elts):
                value.elts = list(map(self._assigned, target.elts, value.elts))
        elif isinstance(value, ast.List) and ast.unparse(target) in self._growing:
            return _call("growing_list", value, value)
        return value


class _BoundFlags(_OwnScope):
    """Sets a variable's flag where it is assigned, and tests that where it is read."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def _flags(self, *targets: ast.AST | None, at: ast.AST) -> list[ast.stmt]:
        names = sorted(liveness.assigned(*filter(None, targets)) & self._names)
        is_bound = not isinstance(at, ast.Delete)
        return [jumps.assignment(_flag_of(name), is_bound, at) for name in names]

    def _tested(self, name: str, at: ast.AST) -> ast.expr:
        return _call("bound", at, _name(_flag_of(name)), name, ast.copy_location(_name(name), at))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in self._names:
            return self._tested(node.id, node)
        if isinstance(node, liveness.COMPREHENSIONS):
            own = liveness.mentioned(*(each.target for each in node.generators))
            return _BoundFlags(self._names - own).generic_visit(node)
        if isinstance(node, ast.NamedExpr) and node.target.id in self._names:
            flag = ast.NamedExpr(
                ast.Name(_flag_of(node.target.id), ast.Store()), ast.Constant(True)
            )
            pair = ast.Tuple([self.generic_visit(node), flag], ast.Load())  # type: ignore[list-item]
            return ast.copy_location(ast.Subscript(pair, ast.Constant(0), ast.Load()), node)
        node = super().visit(node)
        match node:
            case ast.For():
                node.body[:0] = self._flags(node.target, at=node)
            case ast.With():
                node.body[:0] = self._flags(*(item.optional_vars for item in node.items), at=node)
            case ast.AugAssign(ast.Name(name)) if name in self._names:
                return [ast.copy_location(ast.Expr(self._tested(name, node)), node), node]
            case ast.Assign() | ast.Delete():
                return [node, *self._flags(*node.targets, at=node)]
            case ast.AnnAssign() if node.value:
                return [node, *self._flags(node.target, at=node)]
            case ast.Import() | ast.ImportFrom() | ast.FunctionDef() | ast.ClassDef():
                return [node, *self._flags(node, at=node)]
        return node


class _Rewriter(_OwnScope):
    def __init__(
        self,
        body: Sequence[ast.stmt],
        file: str,
        lazy: frozenset[Place],
        stop_flags: dict[ast.stmt, str],
        globals_: set[str],
        nonlocals: set[str],
        optional: Names,
    ) -> None:
        self._optional, self._lazy = optional, lazy
        self.cells: set[str] = set()
        self._file, self._stop_flags, self._globals = file, stop_flags, globals_
        self._live, self._captured = Liveness(body, stop_flags), liveness.captured(body) | nonlocals
        self._numbers = itertools.count()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef):
            return _rewritten_function(node, self._file, self._lazy)
        if isinstance(node, ast.Lambda):
            return self.generic_visit(node)
        return super().visit(node)

    def _place(self, node: Any) -> tuple[str, int, int]:
        return self._file, node.lineno, node.col_offset

    def _site(self, node: ast.If | ast.For | ast.While) -> tuple[Any, ...]:
        """The fields of a `statements.Site`."""
        stop = self._stop_flags.get(node)
        before, after = (x[node] | self._captured for x in (self._live.before, self._live.after))
        parts = [*node.body, *node.orelse, *([node.target] if isinstance(node, ast.For) else [])]
        assigned = liveness.assigned(*parts) - self._globals
        restored = assigned & (before | after)
        self.cells |= restored
        reached = liveness.mentioned(node) & before
        names = (tuple(sorted(each)) for each in (reached, restored, assigned & after))
        return self._place(node), *names, stop, tuple(sorted(restored & self._optional))

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp) and _can_defer(node):
            node.values = [_call("truth", each, each) for each in node.values]
        tested: ast.expr = self.visit(node)
        return tested

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        site, number = self._site(node), next(self._numbers)
        branch, taken = f"fm.branch{number}", f"fm.taken{number}"
        start = _call("branch", node.test, _name(_CELLS), site, self._test(node.test))
        lowered = [jumps.assignment(branch, start, node.test)]
        for body in (node.body, node.orelse):
            arm = ast.copy_location(
                ast.If(_name(taken), self.block(body) or [ast.Pass()], []), node.test
            )
            item = ast.withitem(_name(branch), ast.Name(taken, ast.Store()))
            lowered.append(ast.copy_location(ast.With([item], [arm]), node.test))
        return lowered

    def visit_For(self, node: ast.For) -> ast.stmt:
        site = self._site(node)
        node.iter = _call("loop", node.iter, _name(_CELLS), site, self._iterable(node.iter))
        node.target, node.body = self.visit(node.target), self.block(node.body)
        return node

    def visit_While(self, node: ast.While) -> ast.stmt:
        site = self._site(node)
        test = _call("decided", node.test, self._place(node), self._test(node.test))
        steps = _call("repeat", node.test, _name(_CELLS), site, _lambda(test))
        target = ast.Name("fm.step", ast.Store())
        return ast.copy_location(ast.For(target, steps, self.block(node.body), []), node)

    def _iterable(self, node: ast.expr) -> ast.expr:
        """A call such as `enumerate(x)` is left to `statements`, which may count its steps."""
        names = ("enumerate", "zip", "reversed", "ndindex", "ndenumerate", "product", "count")
        callee = getattr(node, "func", None)
        if not (
            isinstance(node, ast.Call)
            and getattr(callee, "id", getattr(callee, "attr", "")) in names
        ):
            visited: ast.expr = self.visit(node)
            return visited
        call = _call("iterable", node, self.visit(node.func), *map(self._iterable, node.args))
        call.keywords = list(map(self.visit, node.keywords))
        return call

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        may_choose = liveness.mentioned(node) & self._optional
        self.generic_visit(node)
        node.value = _call("returned", node, node.value) if may_choose else node.value
        return node

    def visit_Raise(self, node: ast.Raise) -> list[ast.stmt]:
        error, message = node.exc, ""
        if isinstance(error, ast.Call):
            first, error = error.args[0] if error.args else ast.Constant(""), error.func
            message = str(first.value) if isinstance(first, ast.Constant) else ast.unparse(first)
        name = ast.unparse(error).rpartition(".")[2] if error else "RuntimeError"
        failing = ast.copy_location(ast.Expr(_call("raising", node, name, message)), node)
        return [failing, self.generic_visit(node)]  # type: ignore[list-item]

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        if not _can_defer(node.body, node.orelse):
            return self.generic_visit(node)  # type: ignore[return-value]
        arms = (_lambda(self.visit(each)) for each in (node.body, node.orelse))
        return _call("choose", node, self._place(node), self._test(node.test), *arms)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        can_defer = _can_defer(*node.values[1:])
        self.generic_visit(node)
        if not can_defer:
            return node
        *firsts, result = node.values
        for first in reversed(firsts):
            function = "both" if isinstance(node.op, ast.And) else "either"
            result = _call(function, node, self._place(first), first, _lambda(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call("negated", node, self._test(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, (op, *ops), (right, *rest) = node.left, node.ops, node.comparators
        if ops and _can_defer(node):
            names = [f"fm.operand{next(self._numbers)}" for _ in range(2)]
            first = ast.Compare(_name(names[0]), [op], [_name(names[1])])
            both = ast.BoolOp(ast.And(), [first, ast.Compare(_name(names[1]), ops, rest)])
            call = ast.Call(_lambda(ast.copy_location(both, node), *names), [left, right], [])
            return self.visit(ast.fix_missing_locations(ast.copy_location(call, node)))
        self.generic_visit(node)
        if not ops and isinstance(op, ast.In | ast.NotIn):
            return _call("is_in", node, node.left, node.comparators[0], isinstance(op, ast.In))
        if (
            not ops
            and isinstance(op, ast.Is | ast.IsNot)
            and type(getattr(right, "value", 0)) is bool
        ):
            return _call("is_bool", node, node.left, right, isinstance(op, ast.Is))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        first = node.args[0] if len(node.args) == 1 and not node.keywords else None
        if (
            _calls(node, ("any", "all"))
            and isinstance(first, ast.GeneratorExp)
            and _can_defer(first)
        ):
            return _call("search", node, node.func, self._filler(first))
        match node:
            case ast.Call(ast.Name("next"), [ast.GeneratorExp() as items, default], []) if (
                _can_defer(items)
            ):
                return _call("first", node, node.func, self._filler(items), self.visit(default))
            case ast.Call(
                ast.Attribute(ast.Name(home), "consumed"), [_, _, ast.ListComp() as x, *_]
            ) if home == STATEMENTS:
                node.args = [
                    self._filler(x) if each is x else self.visit(each) for each in node.args
                ]
                node.keywords = list(map(self.visit, node.keywords))
                return node
        self.generic_visit(node)
        return (
            _call("converted", node, node.func, *node.args)
            if first and _calls(node, ["bool"])
            else node
        )

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        is_plain = isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
        if is_plain or not isinstance(node.ctx, ast.Load):
            return node
        return _call("looked_up", node, node.value, node.slice)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return (
            _call("collect", node, self._filler(node))
            if _can_defer(node)
            else self.generic_visit(node)
        )

    def _filler(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        """A function that passes each item of the comprehension to its argument.

        As in Python, the first iterable is evaluated where the comprehension stands.
        """
        add, item, outer = (f"fm.{role}{next(self._numbers)}" for role in ("add", "item", "items"))
        captured = liveness.captured([ast.Expr(node.elt)])
        result: ast.expr = ast.copy_location(
            ast.Call(_name(add), [self.visit(node.elt)], []), node.elt
        )
        for each in reversed(node.generators):
            for test in reversed(each.ifs):
                arms = _lambda(result), _lambda(ast.copy_location(ast.Constant(None), test))
                result = _call("choose", test, self._place(test), self._test(test), *arms)
            if shared := sorted(captured & liveness.assigned(each.target)):
                names = ast.copy_location(ast.Tuple([*map(_name, shared)], ast.Load()), node)
                pair = ast.Tuple([result, _lambda(names)], ast.Load())
                result = ast.Subscript(pair, ast.Constant(1), ast.Load())
            one = ast.comprehension(each.target, ast.Tuple([_name(item)], ast.Load()), [], 0)
            step = _lambda(ast.copy_location(ast.ListComp(result, [one]), node), item)
            place, items = self._place(each.iter), self._iterable(each.iter)
            given = _name(outer) if each is node.generators[0] else items
            result = _call("each", node, place, given, step, _name(add), bool(shared))
        return _call("partial", node, _lambda(result, outer, add), items)
