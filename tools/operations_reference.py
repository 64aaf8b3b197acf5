"""Writes docs/operations.md from the table of operations and the table of Burn's variants."""

import inspect
from pathlib import Path

from fusion_mlir.frontends.burn.variants import REFUSED, VARIANTS
from fusion_mlir.ops.registry import DTYPE_GROUPS, ENTRIES, OpEntry

PAGE = Path(__file__).parents[1] / "docs" / "operations.md"

HEAD = """\
# Operations

<!-- Written by tools/operations_reference.py. -->

`fm.ops` has Burn's operations with Burn's meaning. They take Tensors or ndarrays, and work inside
`fm.jit` and `fm.record`. Parameters are named as Burn's fields are.

- Tensors share one dtype; nothing is promoted. A scalar is converted to the tensor's dtype.
- Broadcasting needs equal ranks. Axes may be negative; indices may not, and an index out of range
  is an `IndexError`.
- `dtypes` is what the first tensor may be. The floats are float16, bfloat16, float32 and float64;
  16-bit floats accumulate in float32. The integers are int8 to int64 and uint8 to uint64.
- Indices may have any integer dtype. Index results are int64, unless `dtype=` says otherwise.
"""

TAIL = """
## Other variants

| Burn | Here |
|---|---|
| Random, IntRandom | A fresh draw on each call; in Python, use `fm.random` |
| Quantize, Dequantize | See [quantised tensors](burn.md#quantised-tensors) |
| Custom `signal::rfft`, `signal::irfft` | Rfft and IRfft, as Burn 0.22 records them |
| Init | An input, or a weight if its data is given |
| Drop | Marks a tensor as no output |
| ToDevice | Nothing |
"""


def signature(entry: OpEntry) -> str:
    plain = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(entry.function).parameters.values()
    ]
    aliases = "".join(f", also `{alias}`" for alias in entry.aliases)
    return f"`{entry.name}{inspect.Signature(plain)}`{aliases}"


def row(entry: OpEntry) -> str:
    burn = ", ".join(name for name, variant in VARIANTS.items() if variant.operation == entry.name)
    meaning = " ".join(inspect.getdoc(entry.function).split())
    return f"| {signature(entry)} | {burn} | {DTYPE_GROUPS[entry.dtypes]} | {meaning} |"


def page() -> str:
    families = {}
    for entry in ENTRIES.values():
        families.setdefault(inspect.getmodule(entry.function), []).append(entry)
    lines = [HEAD.rstrip()]
    for module in sorted(families, key=lambda module: module.__name__):
        title = module.__name__.rpartition(".")[2].capitalize()
        lines += ["", f"## {title}", "", inspect.getdoc(module), ""]
        lines += ["| Operation | Burn | dtypes | Meaning |", "|---|---|---|---|"]
        lines += map(row, families[module])
    refused = "".join(f"| {name} | Refused: {cause} |\n" for name, cause in REFUSED.items())
    return "\n".join(lines) + "\n" + TAIL + refused


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
