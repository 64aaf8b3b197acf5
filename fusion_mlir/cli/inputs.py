"""The inputs of a run: read from the command line, or random."""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fusion_mlir.api import loading
from fusion_mlir.errors import ArgumentError, DTypeError, FormatError
from fusion_mlir.frontends import array_files
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.editing import check_known
from fusion_mlir.ir.specs import TensorSpec

DEFAULT_SIZE = 32

# Integers may be indices, so ever smaller ones are tried until they are in range.
_INTEGER_BOUNDS = (100, 10, 2, 1)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input; also NAME=NUMBER, or a .npz or safetensors file of several",
    )
    group.add_argument(
        "--size",
        action="append",
        default=[],
        metavar="NAME=N",
        help=f"a symbolic size of random inputs (default {DEFAULT_SIZE})",
    )
    group.add_argument("--device", help="cpu, cuda, vulkan, or one like cuda:1")
    group.add_argument("--seed", type=_natural, metavar="N", help="for random draws and inputs")


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def assignments(flag: str, entries: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals:
            raise ArgumentError(f"{flag} takes NAME=VALUE, not {entry!r}")
        if pairs.setdefault(name, value) != value:
            raise ArgumentError(f"{flag} gives {name!r} twice")
    return pairs


def read_shape(text: str) -> tuple[int | str, ...]:
    """`rows,128`; nothing at all is rank 0."""
    parts = [part.strip() for part in text.strip("()[] ").split(",") if part.strip()]
    if not all(part.isdecimal() or part.isidentifier() for part in parts):
        raise ArgumentError(f"{text!r} is not a shape; write one like rows,128")
    return tuple(int(part) if part.isdecimal() else part for part in parts)


def _is_file(text: str) -> bool:
    return os.path.exists(text) and not os.path.isdir(text)


def _named_array(name: str, text: str) -> Any:
    """The number or list that `text` spells, or the array for `name` in the file at `text`."""
    if not text:
        raise ArgumentError(f"{name}= needs a file or a number")
    if not _is_file(text):
        for parse in (ast.literal_eval, float):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return parse(text)
    arrays = array_files.open_arrays(os.path.expanduser(text))
    if arrays is None:
        raise FormatError(f"{text}: not a .npy, .npz or safetensors file")
    if len(arrays) > 1:
        check_known(text, [name], arrays)
    return arrays.get(name, next(iter(arrays.values()))).read()


def read_entries(entries: Iterable[str], sole_name: str | None = None) -> dict[str, Any]:
    """The arrays that entries such as `x=x.npy`, `gain=0.5` and `all.npz` give, by name.

    An existing file's path may hold `=`. A .npy file needs no name if there is a `sole_name`.
    """
    arrays: dict[str, Any] = {}
    for entry in entries:
        name, equals, text = entry.partition("=")
        if equals and not _is_file(entry):
            arrays[name] = _named_array(name, text)
        elif sole_name is not None and entry.lower().endswith(".npy"):
            arrays[sole_name] = _named_array(sole_name, entry)
        else:
            arrays |= loading.read_arrays(entry)
    return arrays


def given_inputs(entries: Iterable[str], specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    inputs = read_entries(entries, next(iter(specs)) if len(specs) == 1 else None)
    inputs = array_files.without_spares(inputs, specs.__contains__)
    check_known("--input", inputs, specs)
    return {name: _as_array(name, array_files.read(x), specs[name]) for name, x in inputs.items()}


def _as_array(name: str, value: Any, spec: TensorSpec) -> Any:
    if isinstance(value, np.ndarray):
        return value
    try:
        array = np.array(value, spec.dtype)
        if spec.dtype in dtypes.INEXACT or np.array_equal(array, value):
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    raise DTypeError(f"input {name!r} is {spec}, which cannot hold {value!r:.40}")


def symbol_values(
    arguments: argparse.Namespace, specs: Mapping[str, TensorSpec], given: Mapping[str, Any]
) -> dict[str, int]:
    """Each symbolic size: from the inputs that are given, else from `--size`, else the default."""
    symbols = sizes.symbols_of(*(size for spec in specs.values() for size in spec.shape))
    values = dict.fromkeys(sorted(symbol.name for symbol in symbols), DEFAULT_SIZE)
    chosen = assignments("--size", arguments.size)
    check_known("--size", chosen, values)
    if not all(text.isdecimal() for text in chosen.values()):
        raise ArgumentError("--size takes whole numbers, as in batch=8")
    values |= {name: int(text) for name, text in chosen.items()}
    for name, array in given.items():
        for size, found in zip(specs[name].shape, array.shape, strict=False):
            if symbol := sizes.as_symbol(size):
                if symbol.name in chosen and values[symbol.name] != found:
                    raise ArgumentError(
                        f"--size gives {size} = {values[symbol.name]}, but the input {name!r} "
                        f"has shape {array.shape}, for {specs[name].shape}"
                    )
                values[symbol.name] = found
    return values


def random_inputs(
    specs: Mapping[str, TensorSpec],
    symbols: Mapping[str, int],
    seed: int | None,
    attempt: Callable[[dict[str, Any]], object],
) -> dict[str, Any]:
    """Normal floats and small integers, on which `attempt` raises no IndexError if any do."""
    generator = np.random.default_rng(seed or 0)

    def drawn(spec: TensorSpec, bound: int) -> Any:
        shape = [sizes.evaluate(size, symbols) for size in spec.shape]
        if spec.dtype in dtypes.COMPLEX:
            return np.asarray(generator.standard_normal([*shape, 2]) @ [1, 1j], spec.dtype)
        if spec.dtype in dtypes.FLOATS:
            return generator.standard_normal(shape).astype(spec.dtype)
        return generator.integers(2 if spec.dtype == dtypes.BOOL else bound, size=shape).astype(
            spec.dtype
        )

    for bound in _INTEGER_BOUNDS:
        inputs = {name: drawn(spec, bound) for name, spec in specs.items()}
        try:
            attempt(inputs)
            break
        except IndexError:
            continue
    return inputs
