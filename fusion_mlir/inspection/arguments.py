"""Resolves the arguments of `dump` and `explain`: a graph or a function, and a target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_mlir import targets
from fusion_mlir.artifacts import Artifact
from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir.graph import Graph
from fusion_mlir.targets import Options


def graph_and_settings(
    subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Mapping[str, str]
) -> tuple[Graph, list[str]]:
    """After a graph, positional arguments are `settings`; after a function, they are its own."""
    subject = subject.graph if isinstance(subject, Artifact) else subject
    if isinstance(subject, Graph):
        if kwargs or len(args) > len(settings) or not all(isinstance(a, str) for a in args):
            raise ArgumentError(
                f"a graph takes no example arguments, only {' and '.join(settings)}"
            )
        return subject, [*args, *list(settings.values())[len(args) :]]
    if not callable(subject):
        raise ArgumentError(
            f"expected a Graph or a function, not {type(subject).__name__}; "
            "fm.load_graph reads a file"
        )
    from fusion_mlir.api.record import record

    return record(subject, *args, **kwargs), list(settings.values())


def options_for(target: str, *, fuse: bool, portable: bool) -> Options:
    """Of a target's variants, the one that would run on this machine, or else the best."""
    variants = targets.resolve(target)
    return Options(next(filter(targets.runs_here, variants), variants[0]), fuse, portable)
