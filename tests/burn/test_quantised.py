"""Quantised tensors as Burn's other back ends store them."""

import ml_dtypes
import numpy as np
import pytest

import fusion_mlir as fm
from tests.burn.records import T, ids, op, run

CODES = np.int8([[-2, 1, 0, -1, 1, 1], [1, -1, -2, 0, 0, 1]])
SCALES = np.float32([0.5, 2, 4, 0.25])


def scheme(value, store="Native", side=None, scales="F32", whole=None):
    block = side and {"size": {"storage": [side, 1, 1, 1, 1], "len": 1}, "dtype": scales}
    return {"value": value, "store": store, "mode": "Symmetric", "tensor": whole, "block": block}


def stored(kind, content, *between):
    """Dequantises t0, after any operations that lead from it to t1."""
    weight = T(0, (2, 6), {"QFloat": kind})
    source = weight._replace(id=1, shape=(6, 2)) if between else weight
    records = [*between, op("Float.Dequantize", input=source, out=T(2, source.shape))]
    data = {"bytes": content, "shape": [2, 6], "dtype": weight.dtype}
    graph = {"operations": records, "outputs": ids(2)}
    return run({"graph": graph, "values": [[0, data]]}, {})["t2"]


def packed(codes, bits):
    rows = (sum(int(x) % 2**bits << bits * n for n, x in enumerate(row)) for row in codes)
    return b"".join(row.to_bytes(-(-6 * bits // 32) * 4, "little") for row in rows)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_integers_packed_into_words(bits):
    kind = scheme(f"Q{bits}F", {"PackedU32": 0}, 3, "F16")
    found = stored(kind, packed(CODES, bits) + SCALES.astype(np.float16).tobytes())
    assert found == (CODES * SCALES.repeat(3).reshape(2, 6)).tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [
        ("E4M3", ml_dtypes.float8_e4m3fn, 8),
        ("E5M2", ml_dtypes.float8_e5m2, 8),
        ("E2M1", ml_dtypes.float4_e2m1fn, 4),
    ],
)
def test_small_floats(name, dtype, bits):
    kind = scheme(name, {"PackedU32": 0})
    content = packed((CODES * 1.5).astype(dtype).view(np.uint8), bits) + SCALES[:1].tobytes()
    assert stored(kind, content) == (CODES * 0.75).tolist()

    x = np.float32([*np.geomspace(1e-6, 1e6, 200), *np.arange(-8, 8, 0.125)])
    qparams, out = {"scales": T(1, (1,))}, T(2, x.shape, {"QFloat": kind})
    record = op("Float.Quantize", tensor=T(0, x.shape), qparams=qparams, scheme=kind, out=out)
    limit = float(ml_dtypes.finfo(dtype).max)
    expected = (x / 2).clip(-limit, limit).astype(dtype).astype(float) * 2
    assert run([record], {"t0": x, "t1": [2]})["t2"] == expected.tolist()


def test_a_view_of_quantised_data():
    kind = scheme("Q8S")
    tensors = T(0, (2, 6), {"QFloat": kind}), T(1, (6, 2), {"QFloat": kind})
    swap = op("BaseFloat.SwapDims", input=tensors[0], out=tensors[1], dim1=0, dim2=1)
    assert stored(kind, CODES.tobytes() + SCALES[:1].tobytes(), swap) == (CODES.T / 2).tolist()


def test_a_matmul_that_propagates_its_quantisation():
    out = T(2, (1, 4), {"QFloat": scheme("Q4S", side=2)})
    record = op("Float.Matmul", lhs=T(0, (1, 1)), rhs=T(1, (1, 4)), out=out)
    assert run([record], {"t0": [[2]], "t1": [[3.5, 1.25, -7, 2.2]]}) == {"t2": [[7, 3, -14, 4]]}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (scheme("Q8S", side=3), "16 bytes do not fit"),
        (scheme("Q8S", {"PackedU32": 1}), "last axis"),
        (scheme("Q8S", side=3, scales="F8"), "unknown quantised scales"),
        (scheme("Q8S") | {"mode": "Lookup"}, "symmetric"),
    ],
)
def test_bad_data(kind, cause):
    with pytest.raises(fm.FormatError, match=cause):
        stored(kind, CODES.tobytes() + SCALES[:1].tobytes())
