"""`load_graph`: tells the formats apart by their content, and applies the options."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError, FormatError
from fusion_mlir.files import PathLike, reading
from fusion_mlir.frontends import array_files, documents
from fusion_mlir.frontends.array_files import StoredArray
from fusion_mlir.ir import editing, graph_reader, graph_writer
from fusion_mlir.ir.collector import paused_collector
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.specs import as_shape
from fusion_mlir.runtime.container import is_artifact

# An `onnx.ModelProto` or a `torch.export.ExportedProgram`. Both packages are optional.
ModelObject: TypeAlias = Any

_MLIR_START = re.compile(r'(\s++|//[^\n]*+)*+(module\b|func\.func\b|"builtin\.|"func\.|[#!]\w+ *=)')

# An ONNX model starts with its field 1, the version of the format, as a small number.
_ONNX_START = re.compile(rb"\x08[\x01-\x3f]")


def load_graph(
    source: PathLike | Sequence[Any] | Mapping[str, Any] | ModelObject,
    *,
    names: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | PathLike | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    float_dtype: Any = None,
    int_dtype: Any = None,
    null_as: float | None = None,
    scalars: Mapping[int | str, str] | None = None,
) -> Graph:
    """Reads a saved graph, an ONNX model, a Burn recording, MLIR text, or an artifact's graph.

    `source` is a path, whose format is told from the content; or an `onnx.ModelProto`, a
    `torch.export.ExportedProgram`, or Burn records as Python data.

    Args:
        names: New names for inputs and outputs. The other options take either name.
        outputs: The tensors to return.
        constants: Data for inputs, which become weights, and for the weights of MLIR text. Arrays
            by name, or the path of a safetensors, .npz or graph file.
        shapes: Shapes for inputs, in which a string is a symbolic size. In our own formats only
            the sizes that are symbolic already can change.
        float_dtype: The float dtype of a Burn v0.13 recording; float32 by default.
        int_dtype: The integer dtype of a Burn v0.13 recording; int32 by default.
        null_as: The number that a `null` scalar of a Burn recording stands for.
        scalars: For a single Burn recording with freed sizes: by an operation's position, the
            formula of its scalar, or "fixed". `{"all": "fixed"}` keeps all others as recorded.
    """
    burn = {"float_dtype": float_dtype, "int_dtype": int_dtype, "null_as": null_as}
    burn["scalars"] = scalars
    graph = read_graph(source, LoadOptions(names, outputs, constants, shapes), burn)
    check_weights(graph, source)
    return graph


@attrs.frozen
class LoadOptions:
    """The options of `load_graph` that every format takes."""

    names: Any = None
    outputs: Any = None
    constants: Any = None
    shapes: Any = None

    def __attrs_post_init__(self) -> None:
        for option, value, kinds, example in (
            ("names", self.names, Mapping, '{"t0": "image"}'),
            ("outputs", self.outputs, list | tuple, '["t7"]'),
            ("constants", self.constants, Mapping | str | os.PathLike, '{"t1": array}'),
            ("shapes", self.shapes, Mapping, '{"t0": ("batch", 784)}'),
        ):
            if value is not None and not isinstance(value, kinds):
                raise ArgumentError(f"{option} must look like {example}, not {value!r:.60}")
        if not all(isinstance(name, str) for name in (self.names or {}).values()):
            raise ArgumentError("names must give a string for each tensor")


def read_graph(source: Any, options: LoadOptions, burn: Mapping[str, Any]) -> Graph:
    """`load_graph`, except that weights may lack their data, which inspection does not need."""
    if isinstance(source, str | os.PathLike) and is_artifact(source):
        from fusion_mlir.artifacts import stored_graph

        refuse_burn_options(burn, os.fspath(source))
        return apply_options(stored_graph(source), options)
    if isinstance(source, str | os.PathLike):
        return decode_graph(read_bytes(source), os.fspath(source), options, burn)
    if isinstance(source, bytes):
        name = "the model" if is_onnx(source) else "the recording"
        return decode_graph(source, name, options, burn)
    if _is_instance(source, "torch.export", "ExportedProgram"):
        from fusion_mlir.frontends import pytorch

        refuse_burn_options(burn, "the program")
        return _from_onnx(pytorch.to_onnx(source), "the program", options)
    if _is_instance(source, "onnx", "ModelProto"):
        refuse_burn_options(burn, "the model")
        return _from_onnx(source, "the model", options)
    if _is_instance(source, "torch.nn", "Module"):
        raise ArgumentError(
            "export the module first: load_graph(torch.export.export(module, args))"
        )
    if not isinstance(source, Sequence | Mapping):
        raise ArgumentError(
            "load_graph takes a path, an onnx.ModelProto, a torch.export.ExportedProgram or Burn "
            f"records, not {type(source).__name__}"
        )
    return _from_document(source, "the recording", options, burn)


def _is_instance(source: Any, module: str, name: str) -> bool:
    """Without importing the module: if nothing has, there can be no such object."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def is_onnx(data: bytes) -> bool:
    return _ONNX_START.match(data) is not None


def decode_graph(data: bytes, path: str, options: LoadOptions, burn: Mapping[str, Any]) -> Graph:
    """Detects the format of `data`, and reads it."""
    if data.startswith(np.lib.format.MAGIC_PREFIX):  # It would pass for MessagePack.
        raise FormatError(f"{path}: this is an array, not a graph")
    if is_onnx(data):
        refuse_burn_options(burn, path)
        return _from_onnx(data, path, options)
    if documents.is_document(data):
        return _from_document(documents.decode(data, path), path, options, burn)
    if _MLIR_START.match(text := _as_text(data, path)):
        refuse_burn_options(burn, path)
        # Editing or fusing may have dropped weights that the caller still has.
        return apply_options(_from_mlir(text, path), options, ignore_unknown_constants=True)
    if not text.strip() and not data.strip(b"\xef\xbb\xbf\xff\xfe \t\r\n"):
        raise FormatError(f"{path}: the file is empty")
    documents.refuse_lfs_pointer(data, path)
    raise FormatError(
        f"{path}: not a saved graph, an ONNX model, fusion MLIR text or a Burn recording"
    )


def read_bytes(path: PathLike) -> bytes:
    with reading(path), open(path, "rb") as opened:
        # A saved graph holds weights, so it may be as large as they are.
        if graph_writer.FORMAT.encode() not in opened.peek():
            documents.check_size(os.fstat(opened.fileno()).st_size, os.fspath(path))
        return opened.read(documents.MAX_BYTES if not opened.seekable() else -1)


def check_weights(graph: Graph, source: Any) -> None:
    missing = [name for name, _ in graph.weights if name not in graph.constants]
    if missing:
        listed = ", ".join(missing[:5]) + (", ..." if len(missing) > 5 else "")
        path = source if isinstance(source, str | os.PathLike) else "the graph"
        raise FormatError(
            f"{path}: holds no data for the weights {listed}; pass constants=graph.constants, or "
            "the path of the saved graph (--constants on the command line)"
        )


def _as_text(data: bytes, path: str) -> str:
    try:
        return documents.decode_text(data, path)
    except FormatError:
        if _MLIR_START.match(data[:4096].decode("latin-1")):
            raise
        return ""


def _from_document(
    document: Any, path: str, options: LoadOptions, burn: Mapping[str, Any]
) -> Graph:
    if graph_reader.is_graph_document(document):
        refuse_burn_options(burn, path)
        with paused_collector():
            return apply_options(graph_reader.from_document(document, path), options)
    from fusion_mlir.frontends.burn import load

    keywords = {**_as_keywords(options), **burn}
    return load(document, path=path, **{k: v for k, v in keywords.items() if v is not None})


def _from_onnx(data: bytes | ModelObject, path: str, options: LoadOptions) -> Graph:
    try:
        from fusion_mlir.frontends.onnx import load
    except ModuleNotFoundError as error:
        if error.name != "onnx":
            raise
        raise FormatError(
            f"{path}: reading an ONNX model needs the onnx package: pip install onnx"
        ) from None
    return load(data, path, **_as_keywords(options))


def _as_keywords(options: LoadOptions) -> dict[str, Any]:
    """The options as a front end takes them, with a file of constants opened."""
    if isinstance(options.constants, str | os.PathLike):
        options = attrs.evolve(options, constants=read_arrays(options.constants))
    return attrs.asdict(options, recurse=False)


def _from_mlir(text: str, path: str) -> Graph:
    from fusion_mlir import dialect
    from fusion_mlir.dialect import companions
    from fusion_mlir.passes.fusion.verifier import verified_kernels

    with naming_text(path):
        module = dialect.parse(text)
        graph = dialect.read_graph(dialect.verify(module, path))
        graph = verified_kernels(graph, companions.target_of(module))
    return companions.restore(module, graph)


@contextlib.contextmanager
def naming_text(path: str) -> Iterator[None]:
    """Puts `path` into the errors about MLIR text, which MLIR parses without a name."""
    from fusion_mlir.dialect.encoding import PARSED_TEXT

    try:
        yield
    except FormatError as error:
        raise FormatError(f"{path}: {str(error).replace(PARSED_TEXT, path)}") from None


def refuse_burn_options(burn: Mapping[str, Any], path: str) -> None:
    for option, value in burn.items():
        if value is not None:
            raise ArgumentError(f"{option} is for Burn recordings, and {path} is not one")


def apply_options(
    graph: Graph, options: LoadOptions, *, ignore_unknown_constants: bool = False
) -> Graph:
    names = options.names or {}
    if names:
        graph = editing.renamed(graph, names)
    known = dict(graph.parameters + graph.weights)

    def current(name: str) -> Any:
        return name if name in known or name in graph.outputs else names.get(name, name)

    if options.shapes:
        shapes = {current(name): as_shape(shape) for name, shape in options.shapes.items()}
        graph = editing.with_shapes(graph, shapes)
    if (given := options.constants) is not None:
        arrays = given if isinstance(given, Mapping) else read_arrays(given)
        named = {current(name): data for name, data in arrays.items()}
        named = array_files.without_spares(named, known.__contains__)
        if ignore_unknown_constants:
            named = {name: data for name, data in named.items() if name in known}
        editing.check_known("constants", named, known)
        graph = editing.with_constants(graph, {k: array_files.read(v) for k, v in named.items()})
    if options.outputs is not None:
        graph = editing.with_outputs(graph, [current(name) for name in options.outputs])
    return graph


def read_arrays(path: PathLike) -> Mapping[str, StoredArray]:
    """The arrays of a safetensors or .npz file, or the weights of a graph file or an artifact."""
    shown = os.fspath(path)
    if (arrays := array_files.open_arrays(path)) is not None:
        if "" in arrays:
            raise FormatError(f"{shown}: its array has no name; give one, as in NAME={shown}")
        return arrays
    if not (is_artifact(path) or _is_document(path)):
        raise FormatError(f"{shown}: not a safetensors, .npz or graph file")
    weights = read_graph(path, LoadOptions(), {}).constants
    return {name: StoredArray(shown, name, partial(np.asarray, x)) for name, x in weights.items()}


def _is_document(path: PathLike) -> bool:
    if not os.path.isfile(path):  # A pipe cannot be read a second time.
        return False
    with reading(path), open(path, "rb") as opened:
        return documents.is_document(opened.read(4096))
