"""`np.errstate`. Kernels report no floating-point errors, so they serve only its quiet modes."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import numpy as np

from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.host import HostProgram


def are_quiet(modes: Iterable[object]) -> bool:
    return all(mode in (None, "ignore", "warn") for mode in modes)


def require_quiet(modes: Iterable[object]) -> None:
    if not are_quiet(modes):
        raise NotCompiled(
            "np.errstate asks for floating-point errors, which kernels do not report",
            "test the result with np.isfinite instead",
        )


def _is_quiet_now() -> bool:
    return are_quiet(np.geterr().values())


def guard(program: HostProgram) -> None:
    """Guards that the caller's modes are quiet, or ends the trace."""
    condition = program.call(_is_quiet_now)
    # `np.geterr` takes a microsecond, so NumPy's own variable is asked first where it is found.
    state = getattr(sys.modules.get("numpy._core._ufunc_config"), "_extobj_contextvar", None)
    if not _is_quiet_now():
        condition = f"not {condition}"
    elif state is not None:
        condition = f"{program.call(state.get)} is {program.constant(state.get())} or {condition}"
    program.guard(condition, "np.errstate changed")
    require_quiet(np.geterr().values())
