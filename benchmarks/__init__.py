"""Times fusion-mlir beside its peers. Run `python -m benchmarks --help`."""
