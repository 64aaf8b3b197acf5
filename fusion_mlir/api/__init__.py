"""The public functions: `jit`, `record`, `grad`, `load_graph`, `fm.ops` and `fm.random`."""
