"""Published ONNX models against ONNX Runtime, on equal threads: `python -m benchmarks.onnx_models`.

Each model is compiled once, with symbolic batch and length, and run at one or two sets of sizes.
"""

import argparse
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
import platformdirs

import fusion_mlir as fm
from benchmarks import markdown, timing
from benchmarks.onnx_runtime import session_of

TOLERANCE = 1e-3
EXPORTS = Path(platformdirs.user_cache_dir("fusion-mlir-benchmarks"))


def images(batch):
    shape = (batch, 3, 224, 224)
    return {"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[1:, length * 3 // 4 :] = 0
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": mask}


def sentences(batch, length):
    return tokens(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def phonemes(length):
    """For Piper, with both of its noises at 0."""
    ids = np.random.default_rng(0).integers(1, 120, (1, length))
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def styled_phonemes(length):
    """For Kokoro, in no particular voice."""
    ids = np.pad(np.random.default_rng(0).integers(43, 70, (1, length - 2)), [(0, 0), (1, 1)])
    return {"input_ids": ids, "style": np.zeros((1, 256), np.float32), "speed": np.float32([1])}


def export(module, feeds, path, exporter):
    """Writes the first result of `module`, with the batch and the length of tokens symbolic."""
    import torch

    class FirstResult(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *inputs):
            if len(inputs) == 1:
                result = self.module(*inputs)
            else:
                result = self.module(**dict(zip(feeds, inputs, strict=True)))
            return result if isinstance(result, torch.Tensor) else result[0]

    axes = {
        name: {0: "batch"} | ({1: "length"} if x.ndim == 2 else {}) for name, x in feeds.items()
    }
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    else:
        options = {"dynamic_axes": axes, "dynamo": False, "opset_version": 17}
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears only when it is complete, with the weights' own file if there is one.
    partial = Path(tempfile.mkdtemp(dir=path.parent.parent))
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    options |= {"input_names": list(feeds), "output_names": ["output"]}
    torch.onnx.export(FirstResult().eval(), inputs, partial / path.name, **options)
    partial.rename(path.parent)


def _resnet(name):
    import timm

    return timm.create_model(f"hf-hub:{name}", pretrained=True)


def _vit(name):
    import transformers

    return transformers.AutoModelForImageClassification.from_pretrained(name)


def _gpt(name):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)


@attrs.frozen
class Model:
    repository: str
    feeds: Callable
    sizes: tuple
    # Makes the PyTorch module, unless the repository holds an ONNX file.
    module: Callable | None = None
    file: str = "onnx/model.onnx"
    # Tensors after which the model magnifies rounding errors, in any runtime. Each is checked, and
    # ONNX Runtime then goes on from our value of it.
    cuts: tuple = ()

    def path(self, exporter):
        if self.module is None:
            import huggingface_hub

            return Path(huggingface_hub.hf_hub_download(self.repository, self.file))
        path = EXPORTS / f"{self.repository.partition('/')[2]}-{exporter}" / "model.onnx"
        if not path.exists():
            print(f"exporting {path}", file=sys.stderr)
            export(self.module(self.repository), self.feeds(*self.sizes[-1]), path, exporter)
        return path


MODELS = {
    "minilm": Model("Xenova/all-MiniLM-L6-v2", sentences, ((1, 32), (8, 128))),
    "resnet18": Model("timm/resnet18.a1_in1k", images, ((1,), (8,)), _resnet),
    "vit": Model("google/vit-base-patch16-224", images, ((1,), (4,)), _vit),
    "distilgpt2": Model("distilbert/distilgpt2", tokens, ((1, 32), (4, 128)), _gpt),
    "piper": Model(
        "rhasspy/piper-voices",
        phonemes,
        ((20,), (100,)),
        file="en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    ),
    # It takes the sine of a running phase, and then the angle of spectral bins that are nearly 0.
    "kokoro": Model(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        styled_phonemes,
        ((12,),),
        cuts=(
            "/decoder/decoder/Unsqueeze_output_0",
            "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",
            "/decoder/decoder/generator/STFT_output_0",
        ),
    ),
}


def resuming_at(cuts, path):
    """The model with each cut as one more output, and with an input `given NAME` read for it."""
    import onnx

    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = [f"given {name}" if name in cuts else name for name in node.input]
    for name in cuts:
        given = onnx.helper.make_tensor_value_info(f"given {name}", onnx.TensorProto.FLOAT, None)
        model.graph.input.append(given)
        model.graph.output.add(name=name)
    return model.SerializeToString()


def measure(model, exporter):
    """For each set of sizes: our seconds, ONNX Runtime's, and the largest difference."""
    path = model.path(exporter)
    session = session_of(path)
    oracle = session_of(resuming_at(model.cuts, path)) if model.cuts else session
    start = time.perf_counter()
    graph = fm.load_graph(path, outputs=[each.name for each in oracle.get_outputs()])
    artifact = fm.compile(graph, targets=["cpu-host"])
    print(f"compiled {model.repository} in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    for sizes in model.sizes:
        feeds = model.feeds(*sizes)
        ours = functools.partial(artifact.run, feeds)
        theirs = functools.partial(session.run, None, feeds)
        found = ours()
        given = {f"given {name}": found[name] for name in model.cuts}
        errors = []
        for (name, got), wanted in zip(found.items(), oracle.run(None, feeds | given), strict=True):
            if got.shape != wanted.shape:
                raise AssertionError(f"{name} has the shape {got.shape}, not {wanted.shape}")
            scale = max(np.abs(wanted).max(), 1) if model.cuts else 1
            errors.append(np.abs(got - wanted).max() / scale)
        if not (error := np.max(errors)) <= TOLERANCE:
            raise AssertionError(f"{model.repository} is off by {errors} at {sizes}")
        yield sizes, *timing.race({"ours": ours, "theirs": theirs}).values(), error


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_models", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--exporter", choices=("dynamo", "torchscript"), default="dynamo")
    arguments = parser.parse_args()
    columns = "fusion-mlir, ms", "ONNX Runtime, ms", "Speed-up", "Difference"
    print(markdown.header("Model", "Batch, length", *columns, labels=2))
    ratios = []
    for model in [MODELS[name] for name in arguments.models or MODELS]:
        for sizes, ours, theirs, error in measure(model, arguments.exporter):
            ratios.append(theirs / ours)
            cells = *map(markdown.milliseconds, (ours, theirs)), f"{ratios[-1]:.2f}", f"{error:.0e}"
            print(markdown.row(model.repository, markdown.shape(sizes), *cells), flush=True)
    print(markdown.summary(ratios))


if __name__ == "__main__":
    main()
