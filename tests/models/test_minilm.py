"""MiniLM against ONNX Runtime. The models are downloaded by name."""

import collections
import subprocess
import sys

import numpy as np
import pytest

import fusion_mlir as fm

pytestmark = pytest.mark.thorough

SENTENCES = ["A cat sits on the mat.", "A kitten is resting on a small rug.", "Rates rose.", "é 猫"]


@pytest.fixture
def embed():
    pytest.importorskip("huggingface_hub")
    return pytest.importorskip("embed")


def oracle(embed, sentences):
    runtime = pytest.importorskip("onnxruntime")
    ids, mask = embed.tokenise(embed.minilm.NAME, sentences)
    session = runtime.InferenceSession(
        embed.minilm.find("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    mean = (session.run(None, inputs)[0] * mask[:, :, None]).sum(1) / mask.sum(1, keepdims=True)
    return mean / np.linalg.norm(mean, axis=1, keepdims=True)


def symbolic_graph(embed):
    tokens = fm.TensorSpec(("batch", "length"), "int64")
    return fm.record(embed.minilm.compiled(*embed.minilm.load()), tokens, tokens)


def test_the_script_agrees_with_onnx_runtime(embed, examples, tmp_path):
    expected = oracle(embed, SENTENCES)
    command = [sys.executable, examples / "embed.py", "--save", tmp_path / "out.npy", *SENTENCES]
    printed = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=1e-4)
    similarities = [line.split()[: len(SENTENCES)] for line in printed.splitlines()]
    np.testing.assert_allclose(np.float64(similarities), expected @ expected.T, atol=2e-4)


def test_one_artifact_serves_every_batch_and_length(embed):
    model = fm.compile(symbolic_graph(embed), targets=["cpu-host"])
    for sentences in (SENTENCES, SENTENCES[2:3], [" ".join(SENTENCES * 4), "x"]):
        found = model(*embed.tokenise(embed.minilm.NAME, sentences))
        np.testing.assert_allclose(found, oracle(embed, sentences), rtol=0, atol=1e-4)


def test_every_kernel_has_one_of_our_schedules(embed):
    kernels = fm.explain(symbolic_graph(embed)).kernels
    schedules = collections.Counter(kernel.schedule for kernel in kernels)
    assert "portable" not in schedules
    assert schedules["attention"] == 6  # Each layer's two matmuls with the softmax between them.
    assert schedules["contraction"] >= 6 * 4
    assert schedules["row_reduction"] >= 6 * 2 + 1  # The layer norms.
