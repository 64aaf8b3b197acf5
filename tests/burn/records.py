"""Writes Burn's records for the tests, in the spelling of any version."""

from typing import NamedTuple

import numpy as np

import fusion_mlir as fm
from tests.reference import evaluate

NAMES = {"F32": "float32", "F64": "float64", "I32": "int32", "I64": "int64", "Bool": "bool"}


class T(NamedTuple):
    """A tensor. It is written as an output if it stands in a field named like one."""

    id: int
    shape: tuple
    dtype: str = "F32"
    status: str = "ReadOnly"

    @property
    def consumed(self):
        return self._replace(status="ReadWrite")


def encoded(data, version=21, status=None):
    if isinstance(data, T):
        tensor = {
            "id": {"value": data.id},
            "shape": {"dims": list(data.shape)} if version >= 19 else list(data.shape),
            "status": status or data.status,
            "dtype": {"Bool": "Native"} if data.dtype == "Bool" and version >= 21 else data.dtype,
        }
        return {key: value for key, value in tensor.items() if key != "dtype" or version > 13}
    if isinstance(data, dict):
        made = ("out", "out_indices", "out_re", "out_im", "out_signal")
        return {k: encoded(v, version, "NotInit" if k in made else None) for k, v in data.items()}
    return [encoded(item, version) for item in data] if isinstance(data, list) else data


def op(name, payload=None, /, *, version=21, **fields):
    """`name` is `Group.Variant`, or a record without a group."""
    group, _, variant = name.rpartition(".")
    record = {variant: encoded(fields if payload is None else payload, version)}
    if version >= 15 and group in ("NumericFloat", "NumericInt", "Float"):
        record = ["I32" if group == "NumericInt" else "F32", record]
    return {group: record} if group else record


def value(number, array, dtype="F32"):
    return [
        {"value": number},
        {"bytes": list(array.tobytes()), "shape": [*array.shape], "dtype": dtype},
    ]


def ids(*numbers):
    return [{"value": number} for number in numbers]


def scaled_sums(version=21):
    """t2 is the sum of each row of t0, halved."""
    x, half, sums = T(0, (2, 3)), T(1, (2, 3)), T(2, (2, 1))
    scalar = 0.5 if version < 19 else {"F32" if version < 20 else "Float": 0.5}
    fields = (
        {"lhs": half.consumed, "rhs": 1} if version < 17 else {"input": half.consumed, "axis": 1}
    )
    if version >= 21:
        fields["accumulator_len"] = 1
    return [
        op("NumericFloat.MulScalar", version=version, lhs=x, rhs=scalar, out=half),
        op("NumericFloat.SumDim", version=version, **fields, out=sums),
    ]


def run(source, inputs, **options):
    """The outputs, as lists, on the interpreter."""
    outputs = evaluate(fm.load_graph(source, **options), inputs)
    return {name: np.asarray(array).tolist() for name, array in outputs.items()}
