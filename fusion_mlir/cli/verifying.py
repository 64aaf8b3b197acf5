"""The command verify: three ways of compiling must agree, or ours and ONNX Runtime's."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.artifacts import Artifact
from fusion_mlir.cli import terminal
from fusion_mlir.cli.onnxruntime_peer import OnnxRuntimePeer
from fusion_mlir.cli.running import compiled, inputs_for, model_of, run_on_copies
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.runtime import random

# The builds sum in different orders, so the narrowest float in the graph sets the tolerance.
_TOLERANCES = {
    dtypes.BFLOAT16: 3e-2,
    dtypes.FLOAT16: 4e-3,
    dtypes.FLOAT32: 1e-4,
    dtypes.FLOAT64: 1e-12,
}


def verify(arguments: argparse.Namespace) -> int:
    """Check the tuned code against the portable and the unfused code, or against ONNX Runtime.

    Inputs that are not given are random. Integers, infinities and NaNs must be equal; other floats
    may differ by a fraction of the output's largest magnitude. The status is 1 if any differs.
    """
    peer = OnnxRuntimePeer(arguments) if arguments.against else None
    model = model_of(arguments)
    graph, given = model.graph, inputs_for(model, arguments, fill_random=True)
    tolerance = arguments.tolerance
    if tolerance is None:
        used = (tensor.dtype for op in inline_calls(graph).walk() for tensor in op.outputs)
        tolerance = max(
            (_TOLERANCES.get(dtypes.real_of(dtype), 0.0) for dtype in used), default=0.0
        )
    arguments.device = model.device

    def run(build: Artifact) -> dict[str, Any]:
        random.seed(arguments.seed or 0)
        return run_on_copies(build, given)

    found = run(model)
    if peer is None:
        baselines = {
            "portable": run(compiled(graph, arguments, fuse=True, portable=True)),
            "unfused": run(compiled(graph, arguments, fuse=False, portable=False)),
        }
    else:
        baselines = {arguments.against: peer.run(list(found), given)}
    rows, failures = [("output", "against", "difference", "allowed", "")], []
    for label, baseline in baselines.items():
        for name, expected in baseline.items():
            gap, allowed = difference(found[name], expected), _allowed(expected, tolerance)
            failures += [name] * (gap > allowed)
            verdict = "DIFFERS" if gap > allowed else "ok"
            rows.append((name, label, f"{gap:.2g}", f"{allowed:g}", verdict))
    terminal.show(terminal.table(rows, right=(2, 3)), terminal.VERDICTS)
    if failures and peer is not None:

        def differing(names: Sequence[str]) -> dict[str, float]:
            part = peer.graph_for(names)
            ours = run(compiled(part, arguments, fuse=arguments.fuse, portable=arguments.portable))
            pairs = ((name, ours[name], x) for name, x in peer.run(names, given).items())
            gaps = ((name, difference(x, y), _allowed(y, tolerance)) for name, x, y in pairs)
            return {name: gap for name, gap, allowed in gaps if gap > allowed}

        terminal.show(peer.first_difference(failures, differing))
    if failures:
        terminal.error(f"{len(failures)} of {len(rows) - 1} comparisons failed")
    return int(bool(failures))


def _allowed(expected: Any, tolerance: float) -> float:
    return tolerance if expected.dtype in dtypes.INEXACT else 0.0


def difference(found: Any, expected: Any) -> float:
    """For floats the largest gap over the largest magnitude; else the share of unequal elements."""
    if found.shape != expected.shape:  # A size may depend on the data.
        return math.inf
    if expected.dtype in dtypes.COMPLEX:
        return difference(*(np.stack([x.real, x.imag]) for x in (found, expected)))
    if expected.dtype not in dtypes.FLOATS:
        return float(np.count_nonzero(found != expected) / max(expected.size, 1))
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(found) & np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    found, expected = found[finite], expected[finite]
    scale = max(np.abs(found).max(initial=0), np.abs(expected).max(initial=0))
    return float(np.abs(found / scale - expected / scale).max()) if scale else 0.0
