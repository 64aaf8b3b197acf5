"""Transformations of the `fusion` module, one to a file."""
