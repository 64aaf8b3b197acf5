"""Real recordings, against the same Rust code on Burn's Flex back end. `.ci/burn` runs these.

BURN_BUILD is the folder into which Cargo has built crates/, such as crates/target/debug.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import msgpack
import numpy as np
import pytest

import fusion_mlir as fm
from benchmarks.burn_models import CRATES, Burn, random_inputs
from fusion_mlir.frontends.burn import wire
from fusion_mlir.frontends.burn.variants import REFUSED, VARIANTS
from tests.burn.records import T, op
from tests.ops import oracles
from tests.reference import evaluate

BUILD = Path(os.environ.get("BURN_BUILD", "")).resolve()
ROOT = CRATES.parent

pytestmark = pytest.mark.skipif("BURN_BUILD" not in os.environ, reason="run .ci/burn")

# None of these sizes is among the examples.
SIZES = {
    "convnet": [{"batch": 1}, {"batch": 3}],
    "transformer": [
        {"batch": 1, "length": 1}, {"batch": 3, "length": 17}, {"batch": 1, "length": 70},
    ],
    "lstm": [{"batch": 1}, {"batch": 5}],
    "integers": [{"batch": 1}, {"batch": 37}],
    "training": [{"batch": 1}, {"batch": 11}],
    "operations": [{"batch": 1}, {"batch": 11}],
    "layers": [{"batch": 1}, {"batch": 3}],
    # For a batch of 1, Flex reshapes the weights, and so quantises those with blocks afresh.
    "quantised": [{"batch": 3, "length": 1}, {"batch": 9, "length": 5}],
    "clamps": [
        {"batch": 1, "length": 1}, {"batch": 3, "length": 101}, {"batch": 1, "length": 700},
    ],
    "branches": [{"batch": 150, "length": 170}],
    "sizes": [
        {"batch": 1, "height": 3, "width": 4},
        {"batch": 9, "height": 8, "width": 23},
        {"batch": 6, "height": 45, "width": 7},
    ],
}  # fmt: skip
CTC_LABELS = {
    "targets": np.int32([[1, 1, 2], [4, 3, 0], [2, 0, 0], [0, 0, 0]]),
    "input_lengths": np.int32([7, 5, 7, 3]),
    "target_lengths": np.int32([3, 2, 1, 0]),
}


@pytest.fixture
def burn(tmp_path):
    return Burn(BUILD / "models", tmp_path)


def assert_same(ours, theirs):
    """Floats may differ by some roundings of the largest, since sums cancel."""
    assert ours.keys() == theirs.keys()
    for name, want in theirs.items():
        if want.dtype.kind == "i":  # Flex's `argmax` gives int64, whatever dtype it is asked for.
            want = want.astype(np.int32)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(ours[name], want, name, strict=True)
            continue
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(ours[name], want, 1e-5, 1e-5 * scale, err_msg=name, strict=True)


@pytest.mark.parametrize("model", SIZES)
def test_model(burn, model):
    graph = fm.load_graph(burn.record(model))
    artifact = fm.compile(graph, targets=["cpu-host"])
    for seed, values in enumerate(SIZES[model]):
        inputs = random_inputs(graph, values, seed)
        assert_same(artifact.run(inputs), burn.run(model, inputs))


def test_sizes_at_which_the_model_acts_otherwise_are_refused(burn):
    graph = fm.load_graph(burn.record("branches"))
    artifact = fm.compile(graph, targets=["cpu-host"])
    for batch, length, cause in [
        (701, 9, r"up to batch = .*\(Sin\) becomes another"),
        (1, 9, "down to batch = 2"),
        (3, 300, "up to length = .*no formula"),
        (3, 600, "up to length = "),
    ]:
        with pytest.raises(ValueError, match=cause):
            artifact.run(random_inputs(graph, {"batch": batch, "length": length}))


@pytest.mark.parametrize("model", ["convnet", "transformer", "lstm", "integers", "training"])
def test_a_batch_may_be_very_large(burn, model):
    graph = fm.load_graph(burn.record(model))
    assert all(guard.holds({"batch": 1_000_001, "length": 64}) for guard in graph.guards)


def test_the_ctc_loss_as_captured_and_as_one_operation(burn):
    graph = fm.load_graph(burn.record("ctc"))
    inputs = random_inputs(graph, {}) | CTC_LABELS
    expected = burn.run("ctc", inputs)
    assert_same(evaluate(graph, inputs), expected)

    given = {"log_probs": T(0, (7, 4, 5)), "targets": T(1, (4, 3), "I32"), "blank": 0}
    given |= {"input_lengths": T(2, (4,), "I32"), "target_lengths": T(3, (4,), "I32")}
    records = [
        op("Module.CtcLoss", **given, out=T(5, (4,))),
        op("Module.CtcLossBackward", **given, grad_loss=T(4, (4,)), out=T(6, (7, 4, 5))),
    ]
    graph = fm.load_graph(records, names={"t5": "loss", "t6": "gradient.logits"})
    log_probs = np.log(oracles.softmax(inputs["logits"], 2))
    arrays = [log_probs, *CTC_LABELS.values(), np.ones(4, np.float32)]
    assert_same(fm.compile(graph).run(dict(zip(graph.inputs, arrays, strict=True))), expected)


def test_quantised_weights_stay_narrow(burn):
    weights = fm.load_graph(burn.record("quantised")).constants.values()
    assert [array.dtype for array in weights if array.shape == (32, 48)] == [np.int8] * 8


def test_every_variant_of_the_release_is_read(burn):
    enums = {name: rest for name, *rest in map(str.split, burn.call("variants").splitlines())}
    assert set(enums.pop("OperationIr")) == wire.GROUPS | {"Init", "Drop", "Custom"}
    variants = {name for names in enums.values() for name in names}
    assert variants - VARIANTS.keys() == set(enums["DistributedOperationIr"])
    assert REFUSED.keys() == {"Custom", *enums["DistributedOperationIr"]}


def test_the_example_is_current(tmp_path):
    subprocess.run([BUILD / "examples" / "convnet", tmp_path], check=True)
    for name in ("convnet.json", "convnet.msgpack"):
        assert (tmp_path / name).read_bytes() == (ROOT / "examples" / "burn" / name).read_bytes()


def test_the_manual_leads_from_a_model_to_an_artifact(tmp_path):
    page = (ROOT / "docs" / "burn.md").read_text(encoding="utf-8")
    (program, step), (commands, *_) = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("rust", "sh")
    )
    assert program == (CRATES / "recorder" / "examples" / "classifier.rs").read_text()
    assert textwrap.indent(step, "    ") in (CRATES / "recorder/tests/recording.rs").read_text()
    subprocess.run([BUILD / "examples" / "classifier"], cwd=tmp_path, check=True)
    pixels = np.random.default_rng(0).random((5, 784), np.float32)
    np.save(tmp_path / "pixels.npy", pixels)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
    )

    document = msgpack.unpackb((tmp_path / "model.msgpack").read_bytes())
    names = {key["value"]: name for key, name in document["names"]}
    weights = {names[key["value"]]: wire.tensor_data(data) for key, data in document["values"]}
    hidden = (pixels @ weights["hidden.weight"] + weights["hidden.bias"]).clip(0)
    classes = oracles.softmax(hidden @ weights["last.weight"] + weights["last.bias"], 1)
    assert_same(dict(np.load(tmp_path / "classes.npz")), {"classes": classes})
