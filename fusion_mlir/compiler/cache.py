"""The disk cache of compiled programs. Any fault in an entry or the folder counts as a miss.

An entry is the SHA-256 of the rest, one line of JSON with the whole key, and the code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import time
from pathlib import Path
from typing import Any

import fusion_mlir
from fusion_mlir import settings
from fusion_mlir.errors import CompileError, FusionError
from fusion_mlir.files import replacing
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.collector import paused_collector
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.runtime.device import iree_version
from fusion_mlir.runtime.programs import Program
from fusion_mlir.runtime.stats import counters
from fusion_mlir.targets import Options

MAX_BYTES = 1 << 30

_SUFFIX = ".plan"
_DIGEST_BYTES = 32
_ABANDONED_AFTER_S = 3600


def program_for(graph: Graph, options: Options, reason: str = "") -> Program:
    """The compiled graph, from the disk if it is there."""
    if not has_compiler():
        raise CompileError("this needs the compiler: install iree-base-compiler, or use fm.load")
    key = _key(graph, options)
    path = settings.cache_folder() / (hashlib.sha256(key.encode()).hexdigest()[:40] + _SUFFIX)
    if (program := _read(path, key)) is not None:
        counters.disk_hits += 1
        return program
    with paused_collector():  # An import makes many objects, and no garbage.
        from fusion_mlir.compiler.driver import build_program

    start = time.perf_counter()
    program = build_program(graph, options)
    counters.compiles += 1
    settings.log(
        "compiles",
        f"compiled {len(graph.operations)} operations into {program.launches} launches for "
        f"{options.target.name} in {time.perf_counter() - start:.2f} s: {reason or 'a new graph'}",
    )
    with contextlib.suppress(OSError):
        _write(path, key, program)
    return program


def has_compiler() -> bool:
    """False in an installation that only runs artifacts."""
    try:
        return importlib.util.find_spec("iree.compiler") is not None
    except ImportError:
        return False


def entries() -> list[tuple[Path, os.stat_result]]:
    """The files of the cache, least recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for path in settings.cache_folder().glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def trim(keep: int = 0) -> None:
    """Deletes entries, least recently used first, until `keep` bytes are left."""
    found = entries()
    excess = sum(status.st_size for _, status in found) - keep
    for path, status in found:
        if excess > 0 or not keep:
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= status.st_size
    for path in settings.cache_folder().glob(f".*{_SUFFIX}.*.partial"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                path.unlink()


@functools.cache
def _compiler_identity() -> str:
    """Includes a hash of the source, since two checkouts may have the same version."""
    root = Path(fusion_mlir.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{fusion_mlir.__version__} {digest.hexdigest()} {iree_version()}"


def _key(graph: Graph, options: Options) -> str:
    return ascii((_compiler_identity(), options, _exact(graph.key)))


def _exact(part: Any) -> Any:
    """A graph's key, with each constant as its bits: all NaNs print alike."""
    if type(part) is tuple:
        return [each if type(each) in (int, str) else _exact(each) for each in part]
    if type(part) is Attributes:
        return sorted((k, (v.dtype, v.bits) if type(v) is Literal else v) for k, v in part.items())
    return part


def _read(path: Path, key: str) -> Program | None:
    try:
        data = path.read_bytes()
        body = data[_DIGEST_BYTES:]
        if hashlib.sha256(body).digest() != data[:_DIGEST_BYTES]:
            return None
        line, _, code = body.partition(b"\n")
        header = json.loads(line)
        program = Program.from_json(header["program"], code) if header["key"] == key else None
    except (OSError, ValueError, LookupError, TypeError, FusionError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return program


def _write(path: Path, key: str, program: Program) -> None:
    header = json.dumps({"key": key, "program": program.to_json()})
    body = header.encode() + b"\n" + program.code
    # Entries are native code, so nobody else may write there.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(hashlib.sha256(body).digest() + body)
    # Listing the folder is slow once it is large, so small entries do it one time in 32.
    if len(body) > 1 << 20 or int(path.name[:2], 16) < 8:
        trim(MAX_BYTES)
