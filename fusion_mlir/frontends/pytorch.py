"""A program from `torch.export` as an ONNX model, by PyTorch's own exporter."""

from __future__ import annotations

import importlib.util
from typing import Any

from fusion_mlir.errors import FormatError

_NEEDED = ("onnx", "onnxscript")


def to_onnx(program: Any) -> Any:
    """Dynamic sizes become named dimensions. The model holds its weights."""
    import torch

    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        listed = " ".join(missing)
        raise FormatError(f"reading a PyTorch program needs more packages: pip install {listed}")
    try:
        exported = torch.onnx.export(program, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FormatError(f"PyTorch cannot write the program as ONNX: {cause:.400}") from error
    assert exported is not None
    # Writes show only in the functional form that the exporter makes.
    signature = (exported.exported_program or program).graph_signature
    written = [*signature.user_inputs_to_mutate.values(), *signature.buffers_to_mutate.values()]
    if written:
        raise FormatError(
            f"the program writes to {', '.join(written):.200}, which ONNX cannot express; "
            "return the new values instead, or call eval() before the export"
        )
    return exported.model_proto
