"""What code is compiled for, and the options that shape it."""

from __future__ import annotations

from typing import Literal

import attrs


@attrs.frozen
class Target:
    """One processor variant. Everything that changes the generated code is a field."""

    name: str
    kind: Literal["cpu", "cuda", "vulkan"]
    architecture: str  # "x86_64", "aarch64", "sm_80", "spirv"
    features: tuple[str, ...] = ()  # By LLVM's names: "avx2", "fma", "avx512f", "neon"
    vector_bytes: int = 16
    vector_registers: int = 16
    has_fma: bool = True
    max_bindings: int = 32
    max_constant_words: int = 64


@attrs.frozen
class Options:
    target: Target
    fuse: bool = True
    portable: bool = False
