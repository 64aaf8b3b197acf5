"""Reads recordings of Burn's operations, from v0.13 to v0.22."""

from fusion_mlir.frontends.burn.loader import load

__all__ = ["load"]
