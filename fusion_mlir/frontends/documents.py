"""Turns a file's bytes into plain Python data: JSON, JSON Lines or MessagePack, by content."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusion_mlir.errors import FormatError
from fusion_mlir.ir.collector import paused_collector

MAX_BYTES = 4 << 30
MAX_NESTING = 200

# The first bytes of MessagePack's maps and arrays. No text starts with one, in any encoding.
_MSGPACK_STARTS = frozenset((*range(0x80, 0xA0), *range(0xDC, 0xE0)))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_SPACE = re.compile(r"[ \t\r\n]*")


def check_size(size: int, path: str) -> None:
    """Refuses a file that is too large, so that the caller need not read it."""
    if size > MAX_BYTES:
        raise FormatError(f"{path}: {size} bytes is above the limit of {MAX_BYTES >> 30} GiB")


def refuse_lfs_pointer(data: bytes, path: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise FormatError(f"{path}: this only points to a file in Git LFS; run `git lfs pull`")


def is_document(data: bytes) -> bool:
    """Whether `data` starts as a JSON or MessagePack map or array does."""
    head = data[:4096]
    text = head.decode(json.detect_encoding(head), errors="ignore")
    return _is_msgpack(head) or text.lstrip()[:1] in ("[", "{")


def decode(data: bytes, path: str) -> Any:
    """The one value in `data`; or a list, where several follow each other as in JSON Lines."""
    with paused_collector():
        values = (
            _parse_msgpack(data, path)
            if _is_msgpack(data)
            else _parse_json(decode_text(data, path), path)
        )
    if not values:
        raise FormatError(f"{path}: the file is empty")
    return values[0] if len(values) == 1 else values


def decode_text(data: bytes, path: str) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        cause = f"{error.reason} at byte {error.start}"
        raise FormatError(f"{path}: not text in {error.encoding} ({cause})") from None


def _parse_json(text: str, path: str) -> list[Any]:
    if _nesting_depth(text) > MAX_NESTING:
        raise FormatError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels")
    decoder, position = json.JSONDecoder(), 0
    values: list[Any] = []
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        if re.fullmatch(r'\s*("[^"]*|[\w.+-]*)\s*', text[error.pos :][:200]):
            raise FormatError(f"{path}: the JSON is truncated: it breaks off at {place}") from None
        raise FormatError(f"{path}: not valid JSON at {place}: {error.msg}") from None
    except ValueError:
        raise FormatError(f"{path}: holds a number with too many digits") from None
    return values


def _nesting_depth(text: str) -> int:
    """The depth of the brackets outside strings, found without the parser's recursion."""
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(2 * opening.view(np.int8) - 1, dtype=np.int32).max(initial=0))


def _is_msgpack(data: bytes) -> bool:
    return bool(data) and data[0] in _MSGPACK_STARTS


def _parse_msgpack(data: bytes, path: str) -> list[Any]:
    import msgpack

    unpacker = msgpack.Unpacker(
        max_buffer_size=len(data), strict_map_key=False, object_pairs_hook=_map_or_pairs
    )
    values: list[Any] = []
    try:
        unpacker.feed(data)
        while not values or unpacker.tell() < len(data):
            values.append(unpacker.unpack())
    except msgpack.OutOfData:
        raise FormatError(f"{path}: the MessagePack is truncated") from None
    except msgpack.StackError:
        raise FormatError(f"{path}: nested deeper than the limit of 1024 levels") from None
    except (ValueError, OverflowError, MemoryError, msgpack.UnpackException) as error:
        cause = str(error) or "unknown marker"
        raise FormatError(f"{path}: truncated or not valid MessagePack ({cause})") from None
    return values


def _map_or_pairs(entries: Iterable[tuple[Any, Any]]) -> Any:
    """A map whose keys are structs, as Burn's tensor ids are, stays a list of pairs."""
    pairs = list(entries)  # msgpack's pure-Python reader gives an iterator.
    try:
        return dict(pairs)
    except TypeError:
        return [list(pair) for pair in pairs]
