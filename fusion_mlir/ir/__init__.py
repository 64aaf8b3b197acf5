"""The intermediate representation: types, primitives, values and graphs. It imports no MLIR."""
