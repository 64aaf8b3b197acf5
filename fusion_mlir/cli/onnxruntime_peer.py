"""`verify --against onnxruntime`: the same file run there, and the first node that differs."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fusion_mlir.api import loading
from fusion_mlir.cli import terminal
from fusion_mlir.cli.sources import load_options
from fusion_mlir.errors import ArgumentError, FormatError
from fusion_mlir.frontends import array_files
from fusion_mlir.ir.graph import Graph


class OnnxRuntimePeer:
    """It takes and gives tensors under the names that `--name` has made."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._path = arguments.graph
        self._data = loading.read_bytes(self._path) if os.path.isfile(self._path) else b""
        if not loading.is_onnx(self._data):
            raise ArgumentError(
                f"--against onnxruntime needs an ONNX file; {self._path} is not one"
            )
        for package in ("onnx", "onnxruntime"):
            if importlib.util.find_spec(package) is None:
                raise ArgumentError(f"--against onnxruntime needs a package: pip install {package}")
        self._options = load_options(arguments)
        self._original = {new: old for old, new in (self._options.names or {}).items()}

    def graph_for(self, outputs: Sequence[str]) -> Graph:
        """Ours, with other outputs. Those keep the model's names."""
        names = {old: new for new, old in self._original.items() if old in self._inputs}
        options = attrs.evolve(self._options, outputs=list(outputs), names=names)
        return loading.read_graph(self._path, options, {})

    def _model(self) -> Any:
        import onnx

        return onnx.ModelProto.FromString(self._data)

    @functools.cached_property
    def _inputs(self) -> set[str]:
        graph = self._model().graph
        return {each.name for each in (*graph.input, *graph.initializer)}

    def run(self, outputs: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
        import onnx
        import onnxruntime

        from fusion_mlir.frontends.onnx import parts, tensors

        model = self._model()
        wanted = [self._original.get(name, name) for name in outputs]
        feeds = {self._original.get(name, name): np.asarray(x) for name, x in given.items()}
        declared = {each.name: each for each in model.graph.input}
        stored = {each.name: each for each in model.graph.initializer}
        for key, data in (self._options.constants or {}).items():
            name, array = self._original.get(key, key), np.asarray(array_files.read(data))
            if name in stored:
                stored[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
            elif name in declared:
                feeds[name] = array
        for name in feeds:  # `--shape` may have changed a size.
            declared[name].type.tensor_type.ClearField("shape")
        parts.keep_only(model.graph, wanted)
        options = onnxruntime.SessionOptions()
        # External data is read by our rules, and then lent.
        external = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(tensors.array_of(each, Path(self._path)))
            for name, each in stored.items()
            if each.data_location == onnx.TensorProto.EXTERNAL
        }
        if external:
            options.add_external_initializers(list(external), list(external.values()))
        options.log_severity_level = 4
        # Its own rewrites may change the arithmetic.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
            return dict(zip(outputs, session.run(wanted, feeds), strict=True))
        except Exception as error:  # Its errors have no common base.
            raise FormatError(f"ONNX Runtime cannot run {self._path}: {error}") from None

    def first_difference(
        self, outputs: Sequence[str], differing: Callable[[Sequence[str]], Mapping[str, float]]
    ) -> str:
        """Bisects the nodes that the outputs need. A cut compares all the tensors that cross it."""
        from fusion_mlir.frontends.onnx import parts

        graph = self._model().graph
        wanted = [self._original.get(name, name) for name in outputs]
        if not (positions := parts.needed(graph, wanted)):
            return "no node computes the outputs that differ"
        nodes = [graph.node[position] for position in positions]
        agrees, differs, gaps = 0, len(nodes), None
        while differs - agrees > 1:
            terminal.note(f"searching {differs - agrees} nodes for the first that differs")
            cut = (agrees + differs) // 2
            if (names := parts.crossing(nodes, cut, wanted)) and (found := differing(names)):
                differs, gaps = cut, found
            else:
                agrees = cut
        node = nodes[differs - 1]
        label = repr(node.name) if node.name else positions[differs - 1]
        gaps = gaps or differing(wanted)
        listed = ", ".join(f"{name!r} by {gap:.2g}" for name, gap in gaps.items())
        return f"the first node that differs is {label} ({node.op_type}): {listed}"
