"""Files, external data, the options of `load_graph`, functions, and what is refused."""

import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

import fusion_mlir as fm
from fusion_mlir.cli.main import main
from tests.onnx.models import load, model, run_together
from tests.onnx.test_shapes import CHAINS, chain
from tests.tiers import thorough

LAYER = """g (float[batch, 2] x, float[batch, 3] skip) => (float[batch, 3] y) {
    product = MatMul(x, w)  total = Add(product, skip)  y = Relu(total) }"""
W = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def layer():
    proto = model(LAYER)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return proto


def with_external_data(path, location, **entries):
    proto = layer()
    [tensor] = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def test_commands_compile_and_run_a_model_of_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.json").write_bytes(layer().SerializeToString())
    x, skip = np.ones((5, 2), np.float32), np.ones((5, 3), np.float32)
    np.save("x.npy", x)
    np.save("skip.npy", skip)
    assert main(["compile", "model.json", "-o", "m.fusion", "--target", "cpu-host"]) == 0
    inputs = ["--input", "x=x.npy", "--input", "skip=skip.npy"]
    assert main(["run", "m.fusion", *inputs, "-o", "out.npz"]) == 0
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.maximum(x @ W + skip, 0))


def test_the_package_is_imported_only_for_a_model(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(layer().SerializeToString())
    script = "import sys; sys.modules['onnx'] = None; from fusion_mlir.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "dump", path], capture_output=True)
    assert b"pip install onnx" in done.stderr
    assert b"Traceback" not in done.stderr


def test_options():
    graph = load(
        layer(),
        names={"x": "image", "product": "features"},
        outputs=["features"],
        shapes={"image": ("rows", 2)},
        constants={"w": 2 * W},
    )
    assert {name: str(spec) for name, spec in {**graph.inputs, **graph.outputs}.items()} == {
        "image": "float32[rows, 2]",
        "skip": "float32[rows, 3]",
        "features": "float32[rows, 3]",
    }
    np.testing.assert_array_equal(graph.constants["w"], 2 * W)


def test_a_constant_fixes_the_sizes_that_it_shares():
    graph = load(layer(), constants={"skip": [[1, 2, 3]] * 4})
    assert dict(graph.inputs) == {"x": fm.TensorSpec((4, 2), "float32")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": {"nothing": "a"}}, "no 'nothing'"),
        ({"names": {"x": "skip"}}, "same name"),
        ({"outputs": ["nothing"]}, "no tensor 'nothing'"),
        ({"shapes": {"w": (2, 3)}}, "no 'w'"),
        ({"shapes": {"x": (2,)}}, "another rank"),
        ({"constants": {"w": W.T}}, r"must be \(2, 3\)"),
        ({"constants": {"w": W.astype(float)}}, "must be float32"),
        ({"float_dtype": "float16"}, "for Burn"),
    ],
)
def test_wrong_options(options, cause):
    with pytest.raises(fm.FusionError, match=cause):
        load(layer(), **options)


def test_sizes_with_odd_names_or_none(tmp_path):
    proto = model("g (float[?, ?, a] x, float[?, 1, a] z) => (float[] y) { y = Add(x, z) }")
    for entry in proto.graph.input:
        entry.type.tensor_type.shape.dim[2].dim_param = 'past + "1" größe'
    load(proto).save(tmp_path / "graph.json")
    artifact = fm.compile(fm.load_graph(tmp_path / "graph.json"), targets=["cpu-host"])
    x, z = np.ones((2, 3, 4), np.float32), np.ones((2, 1, 4), np.float32)
    np.testing.assert_array_equal(artifact.run({"x": x, "z": z})["y"], x + z)
    with pytest.raises(ValueError, match="x_0"):
        artifact.run({"x": x, "z": np.ones((5, 1, 4), np.float32)})


def test_functions_take_attributes_defaults_and_other_functions():
    text = """g (float[3] x) => (float[3] y, float[3] z) {
        y = local.Twice<slope = 0.5>(x)  z = local.Twice(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Twice <slope: float = 0.25> (a) => (c) {
        b = local.Leak<rate: float = @slope>(a)  c = local.Leak<rate: float = @slope>(b) }
    <domain: "local", opset_import: ["": 18]>
    Leak <rate> (a) => (b) { b = LeakyRelu<alpha: float = @rate>(a) }"""
    [results] = run_together([(load(model(text)), {"x": np.float32([-16, 0, 2])})])
    assert [y.tolist() for y in results] == [[-4, 0, 2], [-1, 0, 2]]


def test_one_message_lists_every_unsupported_operator():
    text = """g (float[3] x) => (float[] y) {
        a = Relu(x)  b = Det(a)  c = Det(b)  d = com.acme.Blur(c)  y = local.F(d) }
    <domain: "local", opset_import: ["": 18]>
    F (a) => (b) { b = MaxUnpool(a) }"""
    with pytest.raises(fm.FormatError, match=r"operators: Det x2, MaxUnpool, com\.acme\.Blur$"):
        load(model(text))
    assert list(load(model(text), outputs=["a"]).outputs) == ["a"]


def test_one_message_lists_operators_attributes_and_dtypes():
    text = """g (float[1, 4, 2, 2] x, string[1] words, bool c) => (float[] y, float[] z) {
        a = Det(x)  b = DepthToSpace<blocksize = 1, mode = "RCD">(a)
        d = DepthToSpace<blocksize = 1, mode = "RCD">(b)  e = RandomNormalLike<seed = 1.>(d)
        f = Cast<to = 17>(e)  y = Add(f, w)  dead = MaxUnpool(x)
        z = If(c) <then_branch = t () => (float[] u) { u = com.acme.Blur(x) },
                   else_branch = s () => (float[] v) { v = Neg(x)  unused = Multinomial(x) }> }"""
    proto = model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.complex64([1]), "w"))
    with pytest.raises(fm.FormatError) as caught:
        load(proto)
    assert str(caught.value).split("\n  ") == [
        "the model: unsupported operators: Det, com.acme.Blur",
        "the input 'words': the element type string is not supported",
        "node 1 (DepthToSpace) and 1 more: mode='RCD' is not supported; it may be DCR, CRD",
        "node 3 (RandomNormalLike): the attribute seed=1.0 is not supported",
        "node 4 (Cast): the element type float8e4m3fn is not supported",
        "tensor 'w': the element type complex64 is not supported",
    ]


def test_what_follows_a_failed_node_does_not_hide_its_error():
    text = """g (float[1, 2] x, int64[1] axes) => (float[] y) {
        a = Squeeze(x, axes)
        y = If(a) <then_branch = t () => (float[] u) { u = Abs(x) },
                   else_branch = s () => (float[] v) { v = Neg(x) }> }"""
    with pytest.raises(fm.FormatError, match="depends on 'axes'"):
        load(model(text))


def test_dead_code_refuses_nothing_and_hides_no_error():
    text = """g (float[2, 3] x, float[3] s) => (float[] y) {
        dead = Det(x)  n, mean, variance = BatchNormalization(x, s, s, s, s)  y = %s }"""
    assert load(model(text % "Neg(n)", opset=13)).outputs["y"].shape == (2, 3)
    with pytest.raises(fm.FormatError, match=r"\(MatMul\)"):
        load(model(text % "MatMul(n, n)", opset=13))
    with pytest.raises(fm.FormatError, match="only 1 of its outputs"):
        load(model(text % "Neg(mean)", opset=13))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('y = DepthToSpace<blocksize = 1, mode = "RCD">(x)', "mode='RCD' is not supported"),
        ('y = MaxPool<kernel_shape = [1, 1], auto_pad = "SAME">(x)', "auto_pad='SAME'"),
        ("y = ArgMax<keepdims = 2>(x)", "keepdims=2"),
        ("y = Relu<slope = 2>(x)", "no attribute 'slope'"),
        ("y = Softmax<axis = 1.0>(x)", "`axis` must be of type int"),
        ("y = Concat(x, x)", "`axis` is missing"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Cast<to = 8>(x)", "element type string"),
        ("y = Relu(nothing)", "nothing gives the tensor 'nothing'"),
        ("z = Relu(y)  y = Relu(z)", "depends on itself"),
        ("y = Relu(x)  y = Neg(x)", "two tensors are named 'y'"),
        ("y = Gelu(x)", r"Gelu \(not in opset 18\)"),
        ("y = Squeeze(x, s)", "depends on 's'; give that with constants="),
        ("k = Constant<value_ints = [0, 9]>()  y = Gather(x, k)", "out of bounds"),
        ("y = local.Again(x)", "nested too deeply"),
    ],
)
def test_refusals(body, cause):
    text = f"""g (float[1, 1, 2, 2] x, int64[1] s) => (float[] y) {{ {body} }}
    <domain: "local", opset_import: ["local": 1]> Again (a) => (b) {{ b = local.Again(a) }}"""
    with pytest.raises(fm.FormatError, match=cause):
        load(model(text))


@pytest.mark.parametrize(("opset", "cause"), [(5, "before opset 7"), (999, "newer than")])
def test_opsets_out_of_range(opset, cause):
    with pytest.raises(fm.FormatError, match=cause):
        load(model("g (float[2] x) => (float[2] y) { y = Clip<min = 0.>(x) }", opset))


def test_external_data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "w.bin").write_bytes(b"skip" + W.tobytes())
    for location in ("data/w.bin", "data\\w.bin"):
        path = with_external_data(tmp_path / "m.onnx", location, offset=4, length=24)
        np.testing.assert_array_equal(fm.load_graph(path).constants["w"], W)
    for entries in ({"offset": 5}, {"offset": -1}, {"offset": "x"}, {"length": 20}):
        with pytest.raises(fm.FormatError, match="tensor 'w'"):
            fm.load_graph(with_external_data(path, "data/w.bin", **entries))
    with pytest.raises(fm.FormatError, match="not beside the model"):
        fm.load_graph(with_external_data(path, "gone.bin"))


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "{}/w.bin", "link", "up/w.bin"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    path = with_external_data(tmp_path / "model" / "m.onnx", location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "w.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(fm.FormatError, match="outside the model's folder"):
        fm.load_graph(path)


def test_a_model_and_its_data_may_both_be_links_into_a_store(tmp_path):
    stored = with_external_data(tmp_path / "store" / "1", "w.bin")
    (stored.parent / "2").write_bytes(W.tobytes())
    (tmp_path / "view").mkdir()
    (tmp_path / "view" / "m.onnx").symlink_to(stored)
    (tmp_path / "view" / "w.bin").symlink_to(stored.parent / "2")
    np.testing.assert_array_equal(fm.load_graph(tmp_path / "view" / "m.onnx").constants["w"], W)


@pytest.mark.parametrize(
    ("model_at", "data_at", "is_read"),
    [
        ("hub/blobs/ab/1", "hub/blobs/cd/2", True),
        ("hub/model/blobs/1", "hub/blobs/cd/2", True),
        ("hub/model/annex/a/b/1/1", "hub/model/annex/c/d/2/2", True),
        ("hub/model/view/inner/1", "hub/secret", False),
        ("hub/model/blobs/1", "private/secret", False),
    ],
)
def test_links_into_sharded_stores(tmp_path, model_at, data_at, is_read):
    view = tmp_path / "hub/model/view"
    for folder in (view, (tmp_path / model_at).parent, (tmp_path / data_at).parent):
        folder.mkdir(parents=True, exist_ok=True)
    (tmp_path / "hub/blobs").mkdir(exist_ok=True)
    (tmp_path / "hub/blobs/.huggingface-shared-blobs").touch()
    (tmp_path / data_at).write_bytes(W.tobytes())
    (view / "m.onnx").symlink_to(with_external_data(tmp_path / model_at, "w.bin"))
    (view / "w.bin").symlink_to(tmp_path / data_at)
    if is_read:
        np.testing.assert_array_equal(fm.load_graph(view / "m.onnx").constants["w"], W)
    else:
        with pytest.raises(fm.FormatError, match="outside the model's folder"):
            fm.load_graph(view / "m.onnx")


@pytest.mark.parametrize(
    ("code", "bits"), [("BFLOAT16", [0x3FC0, 0xC000]), ("FLOAT16", [0x3E00, 0xC000])]
)
def test_halves_stored_as_integers(code, bits):
    proto = model("g (float[2] x) => (float[2] y) { c = Cast<to = 1>(w)  y = Add(x, c) }")
    data_type = onnx.TensorProto.DataType.Value(code)
    proto.graph.initializer.add(name="w", data_type=data_type, dims=[2], int32_data=bits)
    assert load(proto).constants["w"].tolist() == [1.5, -2]


@thorough
def test_damaged_files_raise_only_format_errors():
    generator = random.Random(0)
    for proto in (layer(), *(chain(body) for body, _ in CHAINS.values())):
        data = proto.SerializeToString()
        with pytest.raises(fm.FormatError):
            fm.load_graph(data[: generator.randrange(len(data) - 30)])
        for _ in range(60):
            damaged = bytearray(data)
            damaged[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
            try:
                graph = fm.load_graph(bytes(damaged))
            except fm.FormatError:
                continue
            assert graph.outputs
