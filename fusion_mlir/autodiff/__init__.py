"""Automatic differentiation of recorded primitives."""
