"""What code is compiled for, and the options that shape it."""

from __future__ import annotations

import functools
import importlib
import platform
from typing import Literal

import attrs

from fusion_mlir.errors import ArgumentError, DeviceError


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
    has_float64: bool = True
    max_bindings: int = 32
    max_constant_words: int = 64
    subgroup_size: int = 1  # A GPU's consecutive threads that are sure to share a warp.
    standalone: bool = False  # For IREE's own tools and C API, in place of our runtime.


@attrs.frozen
class Options:
    target: Target
    fuse: bool = True
    portable: bool = False
    # Whether a failed check prevents the writes to inputs. Lazy Tensors carry the error instead.
    guard_writes: bool = True


# The x86 variants are the psABI's levels v2, v3 and v4. NumPy itself needs the first.
_V2 = ("sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")

X86_64 = Target("cpu-x86_64", "cpu", "x86_64", _V2, has_fma=False)
AVX2 = Target("cpu-avx2", "cpu", "x86_64", _V3, vector_bytes=32)
AVX512 = Target("cpu-avx512", "cpu", "x86_64", _V4, vector_bytes=64, vector_registers=32)
VNNI = attrs.evolve(AVX512, name="cpu-avx512vnni", features=(*_V4, "avx512vnni"))
NEON = Target("cpu-aarch64", "cpu", "aarch64", ("neon",), vector_registers=32)
DOTPROD = attrs.evolve(NEON, name="cpu-aarch64-dotprod", features=("neon", "dotprod"))
# These only add instructions for products of 8-bit integers to another variant.
FOR_BYTES = (VNNI, DOTPROD)
CUDA = Target("cuda-sm_80", "cuda", "sm_80", max_bindings=16, subgroup_size=32)
HOPPER = Target("cuda-sm_90", "cuda", "sm_90", max_bindings=16, subgroup_size=32)
VULKAN = Target("vulkan", "vulkan", "spirv", max_constant_words=32)
# Indices have 32 bits on Vulkan: the most bytes in a buffer, and the most points in a loop.
VULKAN_REACH = 1 << 31

_CPU_VARIANTS = {"x86_64": (VNNI, AVX512, AVX2, X86_64), "aarch64": (DOTPROD, NEON)}
BY_NAME = {
    target.name: target
    for target in (X86_64, AVX2, AVX512, VNNI, NEON, DOTPROD, CUDA, HOPPER, VULKAN)
}

_NUMPY_NAMES = {
    "sse4.1": "SSE41",
    "sse4.2": "SSE42",
    "fma": "FMA3",
    "neon": "ASIMD",
    "dotprod": "ASIMDDP",
}


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def host_features() -> frozenset[str]:
    """What this processor and its operating system support, as NumPy detected it."""
    found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    # Older NumPy does not list the scalar extensions that came with AVX2.
    unlisted = found.get("AVX2", False)
    names = (*VNNI.features, *DOTPROD.features)
    return frozenset(n for n in names if found.get(_NUMPY_NAMES.get(n, n.upper()), unlisted))


def runs_here(target: Target) -> bool:
    """Whether this processor can execute code built for a CPU target."""
    return target.architecture == host_architecture() and host_features() >= set(target.features)


def _host_variants() -> tuple[Target, ...]:
    if (variants := _CPU_VARIANTS.get(host_architecture())) is None:
        raise DeviceError(f"processors of type {host_architecture()} are not supported")
    return variants


def host_cpu() -> Target:
    """The best variant that this processor runs."""
    best = next(filter(runs_here, _host_variants()), None)
    if best is None:
        raise DeviceError(f"this processor lacks {' or '.join(_host_variants()[-1].features)}")
    return best


def resolve(name: str) -> tuple[Target, ...]:
    """The variants that a target's name stands for, best first."""
    if name == "cpu":
        return _host_variants()
    if name == "cpu-host":
        return (host_cpu(),)
    if name == "cuda":
        return (CUDA,)
    if isinstance(name, str) and name in BY_NAME:
        return (BY_NAME[name],)
    known = ", ".join(("cpu", "cpu-host", "cuda", *BY_NAME))
    raise ArgumentError(f"there is no target {name!r}; use one of {known}")
