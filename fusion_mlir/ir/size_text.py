"""Parses a symbolic size from the text that `str(size)` prints."""

from __future__ import annotations

import ast
import functools

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size

_MAX_LENGTH = 4000


@functools.lru_cache(4096)
def parse_size(text: str) -> Size:
    try:
        if len(text) <= _MAX_LENGTH:
            return _size(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise FormatError(f"{text[:80]!r} is not a size")


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            return number
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return sizes.symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_size(operand)
        case ast.BinOp(op=ast.Add()):
            return _size(node.left) + _size(node.right)
        case ast.BinOp(op=ast.Sub()):
            return _size(node.left) - _size(node.right)
        case ast.BinOp(op=ast.Mult()):
            left, right = _size(node.left), _size(node.right)
            # Sizes are written expanded; multiplying out sums could take exponential time.
            if min(len(sizes.terms_of(left)), len(sizes.terms_of(right))) <= 1:
                return left * right
        case ast.Call(func=ast.Name(id=name), args=[a, b], keywords=[]) if name in sizes.FUNCTIONS:
            return sizes.FUNCTIONS[name](_size(a), _size(b))
    raise ValueError(node)
