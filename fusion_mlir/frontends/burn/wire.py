"""Decodes Burn's serde format, in the spellings of every version."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.burn.quantised import QuantisedData, Scheme
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import MAX_RANK

TensorData: TypeAlias = NDArray[Any] | QuantisedData

# That of the files which our Rust crate writes, and its two custom operations.
VERSION = 1
GRADIENTS, DETACH = "fusion_mlir::gradients", "fusion_mlir::detach"

MAX_OPERATIONS = 2_000_000
MAX_ELEMENTS = 1 << 48

GROUPS = frozenset((
    "BaseFloat", "BaseInt", "BaseBool", "NumericFloat", "NumericInt", "Float", "Int", "Bool",
    "Module", "Activation", "Distributed",
))  # fmt: skip
# Records that stand outside any group.
_UNGROUPED = ("Init", "Drop", "Custom")
_STATUSES = ("ReadOnly", "ReadWrite", "NotInit")
_DTYPES = {
    "F64": dtypes.FLOAT64, "F32": dtypes.FLOAT32, "Flex32": dtypes.FLOAT32,
    "F16": dtypes.FLOAT16, "BF16": dtypes.BFLOAT16, "Bool": dtypes.BOOL,
    **{f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS},
}  # fmt: skip
_BOOL_STORES = {"Native": dtypes.UINT8, "U8": dtypes.UINT8, "U32": dtypes.UINT32}
_SCALAR_TAGS = frozenset(("Float", "Int", "UInt", *_DTYPES))
_POSITIONAL = "; MessagePack must have named fields (rmp_serde::to_vec_named)"


class BurnTensor(NamedTuple):
    """One use of a tensor, as an operand or a result. v0.13 records no dtype."""

    id: int
    shape: tuple[int, ...]
    dtype: DType | None
    is_last_use: bool
    scheme: Scheme | None = None


class Record(NamedTuple):
    group: str
    variant: str
    fields: Mapping[str, Any]


class Sample(NamedTuple):
    """A run at other sizes, with the operations and the values that differ from the first run's."""

    sizes: dict[str, int]
    operations: dict[int, Any]
    values: dict[int, TensorData]


class Failure(NamedTuple):
    """Sizes for which the recording is not valid."""

    sizes: dict[str, int]
    cause: str


class Recording(NamedTuple):
    """The operations, and what the container declares about them."""

    operations: list[Any]
    inputs: list[int] | None
    outputs: list[int] | None
    values: dict[int, TensorData]
    names: dict[int, str]
    # If there are any, the first is the run that `operations` has.
    samples: list[Sample]
    # Further runs, which may be left out. They hold only an excerpt of their values.
    probes: list[Sample]
    failures: list[Failure]


def shown(data: Any) -> str:
    """`data`, shortened for a message."""
    return "null" if data is None else reprlib.repr(data)


def field(data: Any, name: str) -> Any:
    if not isinstance(data, dict):
        hint = _POSITIONAL if isinstance(data, list) else ""
        raise FormatError(f"expected an object with the field `{name}`, got {shown(data)}{hint}")
    if name not in data:
        raise FormatError(f"the field `{name}` is missing")
    return data[name]


def items(data: Any, role: str) -> list[Any]:
    if not isinstance(data, list | tuple):
        raise FormatError(f"{role} must be a list, not {shown(data)}")
    return list(data)


def variant(data: Any, role: str) -> tuple[str, Any]:
    """An enum's name and payload."""
    if isinstance(data, str):
        return data, None
    if isinstance(data, dict) and len(data) == 1:
        [(name, payload)] = data.items()
        if isinstance(name, str):
            return name, payload
    raise FormatError(f"{shown(data)} is not {role}")


def recording(document: Any) -> Recording:
    """Decodes a bare list, a `GraphIr`, or a capture, which holds one of those and values."""
    values, names = {}, {}
    runs: tuple[list[Sample], list[Sample], list[Failure]] = [], [], []
    if isinstance(document, dict) and "graph" in document:
        if (version := document.get("version", VERSION)) != VERSION:
            raise FormatError(f"it has version {shown(version)}, which needs a newer fusion-mlir")
        values = _values(document.get("values", []))
        names = _names(document.get("names", []))
        if document.get("sizes"):
            runs = _runs(document)
        document = document["graph"]
    inputs = outputs = None
    if isinstance(document, dict) and "operations" in document:
        inputs, outputs = (_boundary(document, side) for side in ("inputs", "outputs"))
        document = items(document["operations"], "`operations`")
    elif isinstance(document, dict) and len(document) == 1:  # JSON Lines, with one line.
        document = [document]
    if not isinstance(document, list | tuple):
        raise FormatError(
            "not a Burn recording, which is a list of operations or an object with `operations` "
            f"or `graph`; got {shown(document)}"
        )
    if len(document) > MAX_OPERATIONS:
        raise FormatError(f"{len(document)} operations are above the limit of {MAX_OPERATIONS}")
    return Recording(list(document), inputs, outputs, values, names, *runs)


def _pairs(data: Any, role: str) -> list[Any]:
    pairs = items(data, role)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise FormatError(f"{role} must be a list of pairs, not {shown(data)}")
    return pairs


def _names(data: Any) -> dict[int, str]:
    names = {tensor_id(key): name for key, name in _pairs(data, "`names`")}
    if not all(isinstance(name, str) for name in names.values()):
        raise FormatError(f"`names` must give strings, not {shown(data)}")
    return names


def _runs(document: Mapping[str, Any]) -> tuple[list[Sample], list[Sample], list[Failure]]:
    def point(data: Any) -> dict[str, int]:
        given = field(data, "sizes")
        if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
            raise FormatError(f"`sizes` must map names to numbers, not {shown(given)}")
        if given.keys() != document["sizes"].keys():
            raise FormatError("the samples do not all have the same free sizes")
        return {name: shape([size])[0] for name, size in given.items()}

    def run(data: Any) -> Sample:
        changed = _pairs(field(data, "operations"), "`operations`")
        operations = {tensor_id(position): operation for position, operation in changed}
        return Sample(point(data), operations, _values(field(data, "values")))

    first, others = Sample(point(document), {}, {}), items(field(document, "samples"), "`samples`")
    probes, failures = (items(document.get(key, []), f"`{key}`") for key in ("probes", "failures"))
    failed = [Failure(point(data), str(field(data, "cause"))) for data in failures]
    return [first, *map(run, others)], list(map(run, probes)), failed


def _boundary(graph: Mapping[str, Any], side: str) -> list[int] | None:
    if graph.get(side) is None:
        return None
    return list(dict.fromkeys(map(tensor_id, items(graph[side], f"`{side}`"))))


def _values(data: Any) -> dict[int, TensorData]:
    values: dict[int, TensorData] = {}
    for position, pair in enumerate(
        data.items() if isinstance(data, dict) else items(data, "`values`")
    ):
        try:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise FormatError(f"expected [id, data], got {shown(pair)}")
            key = pair[0]
            is_text = isinstance(key, str) and key.isdecimal() and len(key) <= 20
            if (number := int(key) if is_text else tensor_id(key)) in values:
                raise FormatError(f"t{number} has two values")
            values[number] = tensor_data(pair[1])
        except FormatError as error:
            raise FormatError(f"entry {position} of `values`: {error}") from None
    return values


def tensor_data(data: Any) -> TensorData:
    raw, sizes, name = field(data, "bytes"), shape(field(data, "shape")), field(data, "dtype")
    stored = wanted = dtype(name)
    if wanted == dtypes.BOOL:
        stored = _BOOL_STORES[variant(name, "a dtype")[1] or "Native"]
    try:
        content = bytes(raw if isinstance(raw, bytes | bytearray) else items(raw, "`bytes`"))
    except (TypeError, ValueError):
        raise FormatError("`bytes` must be a list of numbers from 0 to 255") from None
    if (scheme := _scheme(name)) is not None:
        return QuantisedData.read(content, sizes, scheme)
    if len(content) != (needed := math.prod(sizes) * stored.itemsize):
        raise FormatError(f"{wanted}{list(sizes)} takes {needed} bytes, not {len(content)}")
    return np.frombuffer(content, stored).reshape(sizes).astype(wanted, copy=False)


def record(data: Any) -> Record:
    """One operation, with the old tuple and bare-tensor payloads given their later field names."""
    group, payload = variant(data, "an operation")
    name = group
    if group in GROUPS:
        if isinstance(payload, list | tuple) and len(payload) == 2:
            payload = payload[1]  # Each tensor repeats the dtype that stands before it.
        name, payload = variant(payload, f"an operation of {group}")
    elif group not in _UNGROUPED:
        raise FormatError(f"unknown variant {shown(group)}")
    if name == "Full" and isinstance(payload, list | tuple) and len(payload) == 2:
        payload = {"out": payload[0], "value": payload[1]}
    elif isinstance(payload, dict) and "status" in payload:
        payload = {"tensor" if name in ("Drop", "ToDevice") else "out": payload}
    elif payload is None:
        payload = {}
    elif not isinstance(payload, dict):
        hint = _POSITIONAL if isinstance(payload, list) else ""
        raise FormatError(f"expected the fields of {shown(name)}, got {shown(payload)}{hint}")
    return _flattened(Record(group, name, payload))


def _flattened(found: Record) -> Record:
    """Gives the operations that nest their arguments a field for each."""
    group, name, fields = found
    if name == "Pad":
        mode, fill = variant(field(fields, "mode"), "a padding mode")
        return Record(group, name, {**fields, "mode": mode, "value": fill or 0})
    if name == "Quantize":
        scales = field(field(fields, "qparams"), "scales")
        extra = {"scales": scales, "global_scale": fields["qparams"].get("global")}
        return Record(group, name, {**fields, **extra})
    match fields if name == "Custom" else None:
        case {"id": str(own)} if own in (GRADIENTS, DETACH):
            return Record(group, own, fields)
        case {"id": "signal::rfft", "inputs": [x], "outputs": [re, im], "scalars": numbers}:
            tensors = {"signal": x, "out_re": re, "out_im": im}
            return Record(group, "Rfft", tensors | _fft_options(numbers))
        case {"id": "signal::irfft", "inputs": [re, im], "outputs": [x], "scalars": numbers}:
            tensors = {"input_re": re, "input_im": im, "out_signal": x}
            return Record(group, "IRfft", tensors | _fft_options(numbers))
    return found


def _fft_options(numbers: Any) -> dict[str, Any]:
    match numbers:
        case [{"UInt": dim}, {"Bool": is_given}, {"UInt": n}]:
            return {"dim": dim, "n": n if is_given else None}
    raise FormatError(f"{shown(numbers)} are not the scalars of an FFT")


def mentions(found: Record) -> Iterator[tuple[str, Any]]:
    """Each tensor among the fields, with the name of its field."""
    for name, content in found.fields.items():
        for each in content if isinstance(content, list) else [content]:
            if isinstance(each, dict) and "id" in each:
                yield name, each


def tensor(data: Any) -> BurnTensor:
    try:
        number, sizes, status = data["id"], data["shape"], data["status"]
    except (KeyError, TypeError):
        number, sizes, status = field(data, "id"), field(data, "shape"), field(data, "status")
    if status not in _STATUSES:
        raise FormatError(f"unknown status {shown(status)}")
    declared = dtype(data["dtype"]) if "dtype" in data else None
    scheme = _scheme(data.get("dtype"))
    return BurnTensor(tensor_id(number), shape(sizes), declared, status == "ReadWrite", scheme)


def _scheme(name: Any) -> Scheme | None:
    return Scheme.read(name["QFloat"]) if isinstance(name, dict) and "QFloat" in name else None


def tensor_id(data: Any) -> int:
    number = data.get("value") if isinstance(data, dict) else data
    if type(number) is not int or not 0 <= number < 1 << 64:
        raise FormatError(f"{shown(data)} is not a tensor id")
    return number


def shape(data: Any) -> tuple[int, ...]:
    sizes = data.get("dims") if isinstance(data, dict) else data
    if not isinstance(sizes, list | tuple):
        raise FormatError(f"{shown(data)} is not a shape")
    if len(sizes) > MAX_RANK:
        raise FormatError(f"rank {len(sizes)} is above the limit of {MAX_RANK}")
    count = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise FormatError(f"{shown(data)} is not a shape")
        count *= size or 1
    if count > MAX_ELEMENTS:
        raise FormatError(f"shape {shown(sizes)} is above the limit of 2**48 elements")
    return tuple(sizes)


def dtype(data: Any) -> DType:
    if type(data) is str and data in _DTYPES:
        return _DTYPES[data]
    name, payload = variant(data, "a dtype")
    if name == "QFloat" and payload is not None:
        return dtypes.FLOAT32
    if name not in _DTYPES or not (
        payload is None or (name == "Bool" and payload in [*_BOOL_STORES])
    ):
        raise FormatError(f"unknown dtype {shown(data)}")
    return _DTYPES[name]


def scalar(data: Any, null_as: float | None) -> bool | int | float:
    """A bare number, or one tagged with its kind or, in v0.19, with its dtype."""
    tag, number = variant(data, "a scalar") if isinstance(data, dict) else ("Float", data)
    if number is None and tag in ("Float", "F32", "F64"):
        if null_as is None:
            raise FormatError(
                "the scalar is null: JSON lost an infinity or NaN here. Say which with "
                "null_as=-math.inf (--null-as=-inf), or record as MessagePack, which keeps it"
            )
        return null_as
    if tag not in _SCALAR_TAGS or not isinstance(number, int | float):
        raise FormatError(f"{shown(data)} is not a scalar")
    if isinstance(number, int) and number.bit_length() > 64:
        raise FormatError("the scalar does not fit in 64 bits")
    if tag in ("F16", "BF16") and type(number) is int and 0 <= number < 1 << 16:
        return dtypes.Literal(_DTYPES[tag], number).number  # The `half` crate writes the bits.
    return number
