"""The process's stream of random keys. Kernels turn a key and a position into random bits."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Iterator

from fusion_mlir.errors import ArgumentError, DTypeError

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15

_states: Iterator[int]
_seeded = False


def _mix(state: int) -> int:
    """The output function of SplitMix64."""
    state &= _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31


def seed(n: int | None = None) -> None:
    """Makes the random draws that follow repeatable; with None, unpredictable again."""
    global _states, _seeded
    try:
        entropy = int.from_bytes(os.urandom(8)) if n is None else operator.index(n)
    except TypeError:
        raise DTypeError(f"a seed is a whole number, not {n!r}") from None
    if entropy < 0:
        raise ArgumentError(f"a seed cannot be negative, got {n}")
    start = 0
    for shift in range(0, entropy.bit_length() or 1, 64):
        start = _mix(start + _GOLDEN + (entropy >> shift))
    _states, _seeded = itertools.count(start, _GOLDEN), n is not None


def next_key() -> int:
    """A uint64 that no other draw gets."""
    return _mix(next(_states))


def _diverge_from_parent() -> None:
    if not _seeded:
        seed()


seed()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_diverge_from_parent)
