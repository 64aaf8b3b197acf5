"""The `fusion-mlir` command."""
