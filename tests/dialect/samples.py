"""Graphs that use everything which a graph can hold."""

import numpy as np

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.primitives import REAL_PRIMITIVES, Family
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import constant, elementwise, record

AWKWARD = 'a "b" \\ <c> {d}\n é loc(unknown) // e'


def every_primitive():
    x = build.placeholder(TensorSpec(("rows", 4), "float32"))
    i = build.placeholder(TensorSpec(("rows", 4), "uint8"))
    rows = x.shape[0]
    image = x.reshape((rows, 1, 4))
    outputs = {
        name: elementwise(
            name, *[x if x.dtype in op.operands["x"].allowed else i] * len(op.operands)
        )
        for name, op in REAL_PRIMITIVES.items()
        if op.family is Family.ELEMENTWISE and not op.attributes and name != "select"
    }
    settings = {"strides": [1], "low": [1], "high": [0], "dilations": [1]}
    outputs |= {
        "select": build.select(x < 0, x, constant(rows * 2 + 1, x.dtype)),
        "key": build.random_key(),
        "iota": build.iota(rows),
        "bits": x.bitcast(dtypes.UINT32),
        "pad": build.pad(x, [0, 1], [rows, 2], 0.5, [0, 1]),
        "window": build.window(x, 0, 3, 2),
        "update": build.update_slice(x, build.narrow(-x, 0, 1, 1), [0, 0]),
        "store": record("store", x, -x, x > 0, starts=(0, 0), steps=(1, 1)),
        "concat": build.concat([x, x], 0),
        "gather": build.gather(x, i, 1),
        "check": build.check(x, i < 9, "ValueError", AWKWARD),
        "scatter": build.scatter(x, i, x, 1, "sum"),
        "reduce": build.reduce(x, [1], "argmax"),
        "scan": build.scan(x, 1, "max"),
        "nonzero": build.nonzero(x > 0, 1),
        "sort": build.sort(x, 1, descending=True)[1],
        "partition": build.partition(x, 0, 1, 1, whole=False)[0],
        "matmul": build.matmul(x.permute([1, 0]), x),
        "conv": build.conv(image, build.weight(np.ones((2, 1, 2), "float32")), **settings),
    }
    return collect({"x": x, "i": i}, outputs, assumed=[Guard(2, "<=", rows)])


def every_value():
    """Constants and weights at the edges of each dtype, under names that need quoting."""
    x = build.placeholder(TensorSpec((AWKWARD, "for", 0), "bool"))
    outputs = {AWKWARD: x, "again": x}
    with AtLocation(Location(AWKWARD, AWKWARD, 7)):
        for dtype in dtypes.ALL:
            width = 1 if dtype == dtypes.BOOL else 8 * dtype.itemsize
            # Zero, the least subnormal, minus zero and a NaN with a payload.
            literals = [Literal(dtype, bits) for bits in (0, 1, 1 << width - 1, (1 << width) - 1)]
            literals += [Literal.of(end(dtype), dtype) for end in (dtypes.lowest, dtypes.highest)]
            for n, literal in enumerate(literals):
                outputs[f"{dtype}.{n}"] = record("constant", value=literal)
            outputs[f"{dtype}"] = build.weight(np.array([each.scalar for each in literals], dtype))
            outputs[f"{dtype}.ones"] = build.weight(np.ones((2, 2), dtype))
    return collect({AWKWARD: x}, outputs)


def assert_identical(found, expected, *, saved=False):
    assert found == expected
    wanted = [op.location.without_folder() if saved else op.location for op in expected.operations]
    assert [op.location for op in found.operations] == wanted
    assert found.structure == expected.structure
    assert found.constants.keys() == expected.constants.keys()
    for name, array in expected.constants.items():
        data = found.constants[name]
        assert (data.dtype, data.shape, data.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
