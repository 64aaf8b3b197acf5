"""A function's syntax tree, if its source is known and still compiles to the code that runs."""

from __future__ import annotations
import __future__

import ast
import collections
import copy
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Collection, Iterator
from typing import Any

# These depend on what else the module holds, or on the numbers of variables and constants.
_INCIDENTAL = (
    "PUSH_NULL", "NOP", "PRECALL", "EXTENDED_ARG", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS",
    "MAKE_CELL", "JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "KW_NAMES",
)  # fmt: skip
_NAMING = frozenset((*dis.hasname, *dis.haslocal, *dis.hasfree))


def definition_of(code: types.CodeType, module_globals: dict[str, Any]) -> ast.FunctionDef | None:
    """A tree of its own, without decorators or defaults. A lambda comes as a `def`."""
    text = "".join(linecache.getlines(code.co_filename, module_globals))
    for node in _definitions(text).get((code.co_name, code.co_firstlineno), ()):
        node = copy.deepcopy(node)
        # Test runners rewrite assertions, and `python -O` drops them.
        asserts = (each for each in ast.walk(node) if isinstance(each, ast.Assert))
        skipped = {line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1)}
        found = compiled(node, code)
        if found is not None and _meaning(found, skipped) == _meaning(code, skipped):
            if isinstance(node, ast.Lambda):
                return _function(
                    code.co_name,
                    node.args,
                    [ast.copy_location(ast.Return(node.body), node.body)],
                    node,
                )
            return node
    return None


@functools.lru_cache(16)
def _definitions(text: str) -> dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]]:
    found = collections.defaultdict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]](list)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found[node.name, first].append(node)
    return found


def no_parameters() -> ast.arguments:
    return ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])


def _function(name: str, args: ast.arguments, body: list[Any], at: ast.AST) -> ast.FunctionDef:
    node = ast.parse("def f(): pass").body[0]
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, args, body
    return ast.copy_location(node, at)


def compiled(node: ast.FunctionDef | ast.Lambda, like: types.CodeType) -> types.CodeType | None:
    """The node's code, within scopes that give it the qualified name and the cells of `like`."""
    args = copy.copy(node.args)
    args.defaults, args.kw_defaults = [], [None] * len(args.kwonlyargs)
    statement: Any
    if isinstance(node, ast.Lambda):
        statement = ast.Expr(ast.copy_location(ast.Lambda(args, node.body), node))
    else:
        statement = _function(node.name, args, node.body, node)
    body, free = [statement], [name for name in like.co_freevars if name != "__class__"]
    scopes, depth = like.co_qualname.split(".")[:-1], 1
    while scopes:
        if (name := scopes.pop()) == "<locals>" or name.startswith("<"):
            cells = [ast.Assign([ast.Name(x, ast.Store())], ast.Constant(None)) for x in free]
            name, free = scopes.pop() if name == "<locals>" else name, []
            # Other names must stay global, the function's own among them.
            inner = getattr(body[0], "name", "")
            unbound = [ast.Global([inner])] * (
                inner.isidentifier() and inner not in like.co_freevars
            )
            body = [_function(name, no_parameters(), [*unbound, *cells, *body], node)]
        else:
            holder: Any = ast.parse("class C: pass").body[0]
            holder.name, holder.body = name, body
            body = [holder]
        depth += 1
    module = ast.fix_missing_locations(ast.Module(body, []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    except (SyntaxError, RecursionError):  # Too many nested blocks, say.
        return None
    for _ in range(depth):
        code = [each for each in code.co_consts if isinstance(each, types.CodeType)][-1]
    code = code.replace(co_name=like.co_name, co_qualname=like.co_qualname)
    return code if code.co_freevars == like.co_freevars else None


def _meaning(code: types.CodeType, skipped: Collection[int]) -> set[tuple[Any, ...]]:
    """What each piece of the source does, in a form that the surroundings do not affect."""
    return set(_pieces(code, skipped))


def _pieces(code: types.CodeType, skipped: Collection[int]) -> Iterator[tuple[Any, ...]]:
    for each in dis.get_instructions(code):
        place, value = each.positions, each.argval
        if place is None or place.lineno is None or place.lineno in skipped:
            continue
        if each.opname in _INCIDENTAL:
            continue
        if isinstance(value, types.CodeType):
            yield from _pieces(value, skipped)
        elif each.opcode in _NAMING:
            yield from ((place.lineno, x) for x in (value if type(value) is tuple else [value]))
        elif each.opcode in dis.hasconst:
            if value is not None and not (type(value) is str and "<locals>" in value):
                yield place, value if type(value) is frozenset else repr(value)
        else:
            yield place, each.opname, "" if each.opcode in dis.hasjrel else each.argrepr
