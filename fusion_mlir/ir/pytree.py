"""Pytrees: how a recorded function nests its arguments and results, as JSON data.

A structure is `{"arguments": [[parameter, tree], ...], "results": tree}`, and a tree is one of

    ["tensor", name]           ["tuple", [tree, ...]]     ["dict", [[key, tree], ...]]
    ["constant", repr]         ["list", [tree, ...]]      ["fields", [[field, tree], ...]]

where `fields` is a named tuple, and keys and constants are Python literals.
"""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusion_mlir.errors import ArgumentError, FormatError

Tree: TypeAlias = Any
Structure: TypeAlias = Mapping[str, Any]

_SEQUENCES = ("tuple", "list")
_NOT_FINITE = ("inf", "-inf", "nan")


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a tuple, list or dict. None for anything else."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def map_leaves(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """`value` with each leaf replaced by `function(leaf, its dotted path)`.

    A container in which nothing changes is not copied.
    """
    items = children(value)
    if items is None:
        return function(value, path)
    mapped = {key: map_leaves(function, item, _child_path(path, key)) for key, item in items}
    if all(mapped[key] is item for key, item in items):
        return value
    if isinstance(value, dict):
        return mapped
    if hasattr(value, "_fields"):
        return value._make(mapped.values())
    return tuple(mapped.values()) if isinstance(value, tuple) else list(mapped.values())


def leaves(value: Any) -> Iterator[Any]:
    items = children(value)
    if items is None:
        yield value
    for _, item in items or ():
        yield from leaves(item)


def flatten(
    value: Any, path: str, is_tensor: Callable[[Any], bool], tensors: dict[str, Any]
) -> Tree:
    """The tree of `value`. Its tensors are added to `tensors`, under their dotted paths."""
    if is_tensor(value):
        while path in tensors:
            path += "_"
        tensors[path] = value
        return ["tensor", path]
    items = children(value)
    if items is None:
        return ["constant", _literal(value)]
    trees = [[_literal(k), flatten(v, _child_path(path, k), is_tensor, tensors)] for k, v in items]
    if isinstance(value, dict) or hasattr(value, "_fields"):
        return ["dict" if isinstance(value, dict) else "fields", trees]
    return ["tuple" if isinstance(value, tuple) else "list", [tree for _, tree in trees]]


def flatten_results(value: Any, is_tensor: Callable[[Any], bool], tensors: dict[str, Any]) -> Tree:
    """`flatten`, with outputs named after the keys of a dict, else `out0`, `out1` and so on."""
    if isinstance(value, dict) or hasattr(value, "_fields"):
        return flatten(value, "", is_tensor, tensors)
    if not isinstance(value, tuple | list):
        return flatten(value, "out0", is_tensor, tensors)
    trees = [flatten(item, f"out{n}", is_tensor, tensors) for n, item in enumerate(value)]
    return ["tuple" if isinstance(value, tuple) else "list", trees]


def plain(inputs: Sequence[str], outputs: Sequence[str]) -> Structure:
    """The flat structure of a graph that was not recorded from a Python function."""
    results = [["tensor", name] for name in outputs]
    return {
        "arguments": [[name, ["tensor", name]] for name in inputs],
        "results": results[0] if len(results) == 1 else ["tuple", results],
    }


def bind(structure: Structure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of a call, by name. Arguments that were recorded as constants may be left out."""
    trees = dict(structure["arguments"])
    needed = [name for name, tree in trees.items() if any(_tensor_names(tree))]
    given = dict(zip(trees, args, strict=False))
    if not given.keys() | kwargs.keys() >= set(needed):
        given = dict(zip(needed, args, strict=False))
    names = given.keys() | kwargs.keys()
    if len(names) != len(args) + len(kwargs) or not set(needed) <= names <= trees.keys():
        got = ", ".join([f"{len(args)} by position", *kwargs])
        raise ArgumentError(f"expected the arguments ({', '.join(needed)}), got {got}")
    inputs: dict[str, Any] = {}
    for name, value in {**given, **kwargs}.items():
        _match(trees[name], value, name, inputs)
    return inputs


def rebuild(structure: Structure, outputs: Mapping[str, Any]) -> Any:
    """The outputs, nested as the recorded function returned them."""
    return _build(structure["results"], outputs)


def check(structure: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Raises FormatError unless `structure`, read from a file, fits these inputs and outputs."""
    try:
        trees = dict(structure["arguments"]).values()
        for tree in trees:
            _build(tree, dict.fromkeys(inputs))
        rebuild(structure, dict.fromkeys(outputs))
        complete = {name for tree in trees for name in _tensor_names(tree)} == set(inputs)
    except (LookupError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        complete = False
    if not complete:
        raise FormatError("the structure of arguments and results does not fit the graph")


def _child_path(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _literal(value: Any) -> str | None:
    """The text that `_parse_literal` reads back, or None for a value that has none."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple) and all(_literal(item) for item in value):
        return repr(tuple(_parse_literal(_literal(item)) for item in value))
    return repr(value) if value is None or type(value) in (bool, int, float, str) else None


@functools.lru_cache(4096)  # Each call of an artifact reads its keys.
def _parse_literal(text: str | None) -> Any:
    if text is None:
        return None
    return float(text) if text in _NOT_FINITE else ast.literal_eval(text)


def _branches(tree: Tree) -> dict[Any, Tree]:
    kind, content = tree
    if kind in _SEQUENCES:
        return dict(enumerate(content))
    return (
        {_parse_literal(key): item for key, item in content} if kind in ("dict", "fields") else {}
    )


def _tensor_names(tree: Tree) -> Iterator[str]:
    if tree[0] == "tensor":
        yield tree[1]
    for branch in _branches(tree).values():
        yield from _tensor_names(branch)


def _match(tree: Tree, value: Any, path: str, inputs: dict[str, Any]) -> None:
    kind, content = tree
    if kind == "tensor":
        inputs[content] = value
    elif kind == "constant":
        if content is not None and _literal(value) != content:
            raise ArgumentError(f"{path} was recorded as the constant {content}")
    else:
        branches = _branches(tree)
        if kind != "dict" and isinstance(value, tuple | list) and len(value) == len(branches):
            value = dict(zip(branches, value, strict=True))
        if not isinstance(value, Mapping) or value.keys() != branches.keys():
            wanted = f"the keys {list(branches)}" if kind == "dict" else f"{len(branches)} items"
            raise ArgumentError(f"{path} was recorded with {wanted}")
        for key, branch in branches.items():
            _match(branch, value[key], _child_path(path, key), inputs)


@functools.lru_cache(256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Results", fields, rename=True)


def _build(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    kind, content = tree
    if kind == "tensor":
        return tensors[content]
    if kind == "constant":
        return _parse_literal(content)
    items = {key: _build(branch, tensors) for key, branch in _branches(tree).items()}
    if kind == "dict":
        return items
    if kind == "fields":
        return _named_tuple(tuple(items))(*items.values())
    return {"tuple": tuple, "list": list}[kind](items.values())
