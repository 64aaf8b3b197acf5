"""Ahead of time: a graph compiled for several targets, in one file."""

from fusion_mlir.artifacts.artifact import Artifact, compile, load, stored_graph

__all__ = ["Artifact", "compile", "load", "stored_graph"]
