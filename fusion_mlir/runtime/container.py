"""The `.fusion` file. docs/ahead-of-time.md describes it.

    header     the magic, the format version, the manifest's length and its SHA-256
    manifest   JSON, with each section's offset and length, and the checksums of the payload
    payload    the sections, each aligned; the last is the weights, a whole safetensors file

Nothing in the payload is used before all of it has been checked.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import json
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from fusion_mlir import settings
from fusion_mlir.errors import FormatError
from fusion_mlir.files import PathLike, reading
from fusion_mlir.ir import dtypes
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.signatures import ALIGNMENT

MAGIC = b"\x89FUSION\n"
VERSION = 1

Bytes: TypeAlias = bytes | memoryview

_HEADER = struct.Struct("<8sQQ32s")
_CHUNK = 8 << 20  # Each has its own checksum, so that several threads can verify a file.
_WEIGHT = "weights."

_CODES = {
    dtype: "BOOL" if dtype == dtypes.BOOL else f"{kind}{8 * dtype.itemsize}"
    for dtype in dtypes.SUPPORTED
    for kind in ["BF" if dtype == dtypes.BFLOAT16 else dtype.kind.upper()]
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def encode(
    manifest: Mapping[str, Any], sections: Mapping[str, bytes], weights: Mapping[str, Array]
) -> list[Bytes]:
    """The parts of the file, in order. The weights are not copied."""
    payload: list[Bytes] = []
    spans, size = {}, 0
    contents: dict[str, list[Bytes]] = {name: [data] for name, data in sections.items()}
    contents["weights"] = _safetensors(weights)
    for name, parts in contents.items():
        padding = bytes(-size % ALIGNMENT)
        spans[name] = [size + len(padding), sum(map(len, parts))]
        payload += [padding, *parts]
        size = sum(spans[name])
    sums = {"bytes": size, "chunk_bytes": _CHUNK, "sha256": list(_checksums(payload))}
    complete = {"format_version": VERSION, **manifest, "sections": spans, "payload": sums}
    text = _padded(json.dumps(complete), _HEADER.size)
    return [_HEADER.pack(MAGIC, VERSION, len(text), hashlib.sha256(text).digest()), text, *payload]


def _padded(text: str, start: int) -> bytes:
    return text.encode() + b" " * (-(start + len(text)) % ALIGNMENT)


def _safetensors(weights: Mapping[str, Array]) -> list[Bytes]:
    """Written here, since the library copies all the data and aligns none of it.

    The format allows no gaps, so the padding is tensors too.
    """
    header, parts, size = {}, list[Bytes](), 0
    for number, (name, weight) in enumerate(weights.items()):
        padding = np.zeros(-size % ALIGNMENT, np.uint8)
        tensors = {f"padding.{number}": padding} if padding.size else {}
        for key, array in {**tensors, _WEIGHT + name: weight}.items():
            span = [size, size := size + array.nbytes]
            header[key] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
            parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    text = _padded(json.dumps(header), 8)
    return [len(text).to_bytes(8, "little"), text, *parts]


def tensors_in(file: memoryview) -> dict[str, Array]:
    """Views of the tensors of a safetensors file."""
    length = int.from_bytes(file[:8], "little")
    data = file[8 + length :]
    return {
        key: np.frombuffer(data[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for key, entry in json.loads(bytes(file[8 : 8 + length])).items()
        if key != "__metadata__"
    }


def release(data: bytes | mmap.mmap, start: int = 0, length: int | None = None) -> None:
    """Drops mapped pages from memory. They are read again from the file if they are needed."""
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        excess = start % mmap.PAGESIZE
        span = len(data) if length is None else length + excess
        with contextlib.suppress(OSError):
            data.madvise(mmap.MADV_DONTNEED, start - excess, span)


def _checksums(parts: Iterable[Bytes]) -> Iterator[str]:
    digest, remaining = hashlib.sha256(), _CHUNK
    for part in (memoryview(each) for each in parts):
        while len(part) >= remaining:
            digest.update(part[:remaining])
            yield digest.hexdigest()
            part, digest, remaining = part[remaining:], hashlib.sha256(), _CHUNK
        digest.update(part)
        remaining -= len(part)
    if remaining < _CHUNK:
        yield digest.hexdigest()


@attrs.frozen
class Container:
    """An artifact's bytes, usually mapped from its file."""

    name: str
    manifest: Mapping[str, Any]
    _data: bytes | mmap.mmap
    _start: int

    def section(self, name: str) -> memoryview:
        offset, length = self.manifest["sections"][name]
        return memoryview(self._data)[self._start + offset :][:length]

    def weights(self) -> dict[str, Array]:
        """Read-only views of the file."""
        tensors = tensors_in(self.section("weights"))
        return {k.removeprefix(_WEIGHT): v for k, v in tensors.items() if k.startswith(_WEIGHT)}

    def verify(self) -> None:
        payload = self.manifest["payload"]
        found, needed = len(self._data), self._start + payload["bytes"]
        if found != needed:
            fault = "truncated" if found < needed else "altered"
            raise FormatError(f"{self.name} is {fault}: it has {found:,} bytes, not {needed:,}")
        chunk = payload["chunk_bytes"]

        def checksum(start: int) -> str:
            digest = hashlib.sha256(memoryview(self._data)[start : start + chunk]).hexdigest()
            release(self._data, start, chunk)
            return digest

        starts: Sequence[int] = range(self._start, needed, chunk)
        with concurrent.futures.ThreadPoolExecutor(settings.threads()) as threads:
            sums = list((threads.map if len(starts) > 1 else map)(checksum, starts))
        if sums != payload["sha256"]:
            raise FormatError(f"{self.name} is damaged or altered: a checksum does not match")


@contextlib.contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turns the errors from a malformed file with valid checksums into FormatError."""
    try:
        yield
    except FormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"{name} is malformed: {error!r:.100}") from None


def decode(data: bytes | mmap.mmap, name: str) -> Container:
    """Checks the header and the manifest. `verify` checks the rest."""
    if not data[:8] or not MAGIC.startswith(data[:8]):
        raise FormatError(
            f"{name} is not a .fusion artifact; fm.load_graph reads graphs, and fm.compile "
            "makes an artifact of one"
        )
    if len(data) < _HEADER.size:
        raise FormatError(f"{name} is truncated: it has only {len(data)} bytes")
    _, version, length, digest = _HEADER.unpack(data[: _HEADER.size])
    if version != VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this fusion-mlir reads version {VERSION}; "
            "upgrade fusion-mlir"
        )
    if len(data) < (start := _HEADER.size + length):
        raise FormatError(f"{name} is truncated: it has {len(data):,} bytes, not over {start:,}")
    if hashlib.sha256(text := data[_HEADER.size : start]).digest() != digest:
        raise FormatError(f"{name} is damaged or altered: its manifest's checksum does not match")
    with parsing(name):
        return Container(name, dict(json.loads(text)), data, start)


def open_container(path: PathLike) -> Container:
    with reading(path), open(path, "rb") as file:
        try:
            data: bytes | mmap.mmap = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # A pipe, or an empty file.
            data = file.read(len(MAGIC))
            data += file.read() if data == MAGIC else b""
    return decode(data, os.fspath(path))


def is_artifact(path: PathLike) -> bool:
    """Whether `path` is a regular file that starts like an artifact."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def read_manifest(path: PathLike) -> dict[str, Any]:
    """The manifest of an artifact that is intact."""
    container = open_container(path)
    with parsing(container.name):
        container.verify()
    return dict(container.manifest)
