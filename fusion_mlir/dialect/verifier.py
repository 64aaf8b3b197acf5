"""Checks a module against the op table. MLIR itself knows nothing of our operations."""

from __future__ import annotations

from iree.compiler import ir

from fusion_mlir.dialect import encoding
from fusion_mlir.dialect.reader import read_module
from fusion_mlir.errors import FormatError
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.verifier import check_graph


def verify(module: ir.Module, path: str = encoding.PARSED_TEXT) -> Module:
    """Reads the module. Raises FormatError, naming the operation, unless it is well formed."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise FormatError(diagnostic_text(error)) from None
    functions = read_module(module, path)
    for graph in functions.values():
        check_graph(graph)
    return functions


def diagnostic_text(error: ir.MLIRError) -> str:
    """MLIR's first diagnostic as one line, without the IR that it attaches."""
    for diagnostic in error.error_diagnostics:
        found = ir.Location.from_attr(diagnostic.location.attr, diagnostic.location.context)
        place = encoding.read_location(found).place
        message = diagnostic.message.partition("\n")[0][:300]
        return f"{message}\n  at {place}" if place else message
    return "this is not valid MLIR"
