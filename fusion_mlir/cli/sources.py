"""The GRAPH argument and its flags, and loading the Graph that they name."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fusion_mlir as fm
from fusion_mlir.api import loading
from fusion_mlir.cli.inputs import assignments, read_entries, read_shape
from fusion_mlir.errors import ArgumentError, FusionError, TraceError
from fusion_mlir.files import reading
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.specs import TensorSpec

_FUNCTION = re.compile(r"(.+\.py):([\w.]+)")


def add_compiler_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "--target",
        "--targets",
        dest="targets",
        action="append",
        default=[],
        metavar="TARGET",
        help="cpu, cuda, vulkan, or one variant, such as cpu-host or cuda-sm_90",
    )
    group.add_argument(
        "--no-fuse", dest="fuse", action="store_false", help="a kernel per primitive"
    )
    group.add_argument("--portable", action="store_true", help="use only the linalg lowering")


def add_graph_flags(parser: argparse.ArgumentParser, metavar: str = "GRAPH") -> None:
    parser.usage = f"%(prog)s {metavar} [options]"  # All the flags would take eight lines.
    parser.add_argument(
        "graph", metavar=metavar, help="a model's file, - for standard input, or file.py:function"
    )
    group = parser.add_argument_group("reading the graph")

    def repeated(plural: str, metavar: str, meaning: str, *aliases: str) -> None:
        flags = (*aliases, f"--{plural}")
        group.add_argument(
            *flags, dest=plural, action="append", default=[], metavar=metavar, help=meaning
        )

    repeated("specs", "NAME=SHAPE:DTYPE", "a function's parameter: x=rows,128:float32", "--spec")
    repeated("names", "OLD=NEW", "rename an input or output", "--name")
    repeated("outputs", "NAME,...", "the tensors to return")
    repeated(
        "constants", "FILE", "safetensors, .npz, a saved graph, or NAME=FILE.npy", "--constant"
    )
    repeated("shapes", "NAME=SHAPE", "an input's shape: t0=batch,784", "--shape")
    group.add_argument("--float-dtype", metavar="DTYPE", help="of a Burn v0.13 recording")
    group.add_argument("--int-dtype", metavar="DTYPE", help="of a Burn v0.13 recording")
    group.add_argument("--null-as", type=float, metavar="NUMBER", help="for Burn's null: -inf")
    repeated("scalars", "POSITION=FORMULA", "a Burn scalar: 7=1/batch, or 7=fixed", "--scalar")


def listed(values: Iterable[str]) -> list[str]:
    """The items of a flag that may be repeated, or hold several with commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def one_target(arguments: argparse.Namespace) -> str:
    target, *others = listed(arguments.targets) or ["cpu"]
    if others:
        raise ArgumentError("this command takes one --target")
    return target


def read_source(path: str) -> tuple[bytes, str]:
    """A file's bytes, and its name for messages."""
    return (sys.stdin.buffer.read(), "<stdin>") if path == "-" else (loading.read_bytes(path), path)


def has_graph_flags(arguments: argparse.Namespace) -> bool:
    lists = ("specs", "names", "outputs", "constants", "shapes")
    burn = _burn_options(arguments).values()
    return any(getattr(arguments, flag) for flag in lists) or any(v is not None for v in burn)


def load_options(arguments: argparse.Namespace) -> loading.LoadOptions:
    return loading.LoadOptions(
        names=assignments("--name", listed(arguments.names)) or None,
        outputs=listed(arguments.outputs) or None,
        constants=read_entries(arguments.constants) or None,
        shapes={k: read_shape(v) for k, v in assignments("--shape", arguments.shapes).items()}
        or None,
    )


def graph_of(arguments: argparse.Namespace, *, need_weights: bool = True) -> Graph:
    options, burn = load_options(arguments), _burn_options(arguments)
    if (match := _FUNCTION.fullmatch(arguments.graph)) and not os.path.exists(arguments.graph):
        loading.refuse_burn_options(burn, arguments.graph)
        return loading.apply_options(_record_function(match[1], match[2], arguments.specs), options)
    if arguments.graph.endswith(".py"):
        raise ArgumentError(f"name a function too, as in {arguments.graph}:forward")
    if arguments.specs:
        raise ArgumentError("--spec is for file.py:function; --shape changes an input of a file")
    if arguments.graph == "-":
        graph = loading.decode_graph(*read_source("-"), options, burn)
    else:
        graph = loading.read_graph(arguments.graph, options, burn)
    if need_weights:
        loading.check_weights(graph, arguments.graph)
    return graph


def _burn_options(arguments: argparse.Namespace) -> dict[str, Any]:
    plain = {name: getattr(arguments, name) for name in ("float_dtype", "int_dtype", "null_as")}
    return plain | {"scalars": assignments("--scalar", arguments.scalars) or None}


def _spec(text: str) -> TensorSpec:
    shape, colon, dtype = text.rpartition(":")
    if not colon:
        raise ArgumentError(
            f"--spec needs a shape and a dtype, as in rows,128:float32, not {text!r}"
        )
    return TensorSpec(read_shape(shape), dtype)


def _record_function(path: str, name: str, given: list[str]) -> Graph:
    specs = {key: _spec(text) for key, text in assignments("--spec", given).items()}
    with reading(path):
        os.stat(path)
    # What the user's code prints must not end up in a dump.
    with _short_tracebacks(path), contextlib.redirect_stdout(sys.stderr):
        module = _import_file(path)
        try:
            function = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            function = None
        if not callable(function):
            raise ArgumentError(f"{path} has no function {name}")
        _check_specs(function, name, specs)
        return fm.record(function, **specs)


def _check_specs(function: Any, name: str, specs: dict[str, TensorSpec]) -> None:
    try:
        inspect.signature(function).bind(**specs)
    except TypeError as error:
        raise ArgumentError(
            f"{name}: {error}; give one --spec NAME=SHAPE:DTYPE for each parameter"
        ) from None


def _import_file(path: str) -> Any:
    sys.path.insert(0, str(Path(path).resolve().parent))  # As when Python runs a script.
    loader = importlib.machinery.SourceFileLoader(f"_fusion_mlir_{Path(path).stem}", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # Cached bytecode would hide an edit made within a second of the last run.
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    return module


@contextlib.contextmanager
def _short_tracebacks(path: str) -> Iterator[None]:
    """Shortens an exception of the user's own code to its message and its line."""
    try:
        yield
    except FusionError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f.lineno for f in frames if os.path.abspath(f.filename) == os.path.abspath(path)]
        place = f"\n  at {path}:{lines[-1]}" if lines else ""
        raise TraceError(f"{type(error).__name__}: {error}{place}") from None
