"""Quantised and optimised ONNX files against ONNX Runtime: `python -m benchmarks.quantised_models`.

One file is published; ONNX Runtime's own tools make the others. Rounding makes two runtimes differ
on a quantised model, so ours must be about as close to the float model as ONNX Runtime's is.
"""

import argparse
import functools
import itertools
import logging

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime import quantization

import fusion_mlir as fm
from benchmarks import markdown, timing
from benchmarks.onnx_models import EXPORTS, images, sentences
from benchmarks.onnx_runtime import session_of

MINILM = "Xenova/all-MiniLM-L6-v2"
# MobileNetV2's stages: expansion, channels, blocks, and the first block's stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet(path):
    """MobileNetV2 with random weights, as an exporter writes it once batch norms are folded."""
    rng, numbers, nodes, weights = np.random.default_rng(0), itertools.count(), [], []

    def node(operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"w{next(numbers)}" for x in inputs]
        for name, x in zip(names, inputs, strict=True):
            if name is not x:
                weights.append(numpy_helper.from_array(np.asarray(x, np.float32), name))
        result = f"t{next(numbers)}"
        nodes.append(helper.make_node(operator, names, [result], result, **attributes))
        return result

    def conv(x, inputs, outputs, kernel=1, stride=1, group=1, clipped=True):
        shape = (outputs, inputs // group, kernel, kernel)
        weight = rng.standard_normal(shape) * np.sqrt((2 if clipped else 0.5) / np.prod(shape[1:]))
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        y = node("Conv", x, weight, rng.normal(0, 0.1, outputs), group=group, **window)
        return node("Clip", y, 0, 6) if clipped else y

    x, channels = conv("pixel_values", 3, 32, 3, 2), 32
    for expansion, outputs, blocks, first_stride in _STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = channels * expansion
            y = x if expansion == 1 else conv(x, channels, wide)
            y = conv(conv(y, wide, wide, 3, stride, wide), wide, outputs, clipped=False)
            x, channels = node("Add", x, y) if (stride, channels) == (1, outputs) else y, outputs
    x = node("Flatten", node("GlobalAveragePool", conv(x, channels, 1280)))
    x = node("Gemm", x, rng.normal(0, 0.03, (1000, 1280)), rng.normal(0, 0.1, 1000), transB=1)
    described = functools.partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    ends = (
        [described("pixel_values", shape=["batch", 3, 224, 224])],
        [described(x, shape=["batch", 1000])],
    )
    graph = helper.make_graph(nodes, "mobilenet", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def _static(form, source, path):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([images(2)])

        def get_next(self):
            return next(self.batches, None)

    # Unsigned activations and signed weights are what ONNX Runtime runs fastest on x86.
    quantization.quantize_static(
        source,
        path,
        Calibration(),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def _four_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def _optimised(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", 12, 384, opt_level=0).save_model_to_file(str(path))


def made(name, make, *sources):
    path = EXPORTS / f"{name}.onnx"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        make(*sources, partial := path.with_suffix(".partial.onnx"))
        partial.rename(path)
    return path


def files(name):
    """The file, and the float model that it comes from."""
    family, _, form = name.partition("-")
    if family == "mobilenet":
        source = made(family, mobilenet)
        return made(name, functools.partial(_static, form), source), source
    source = hf_hub_download(MINILM, "onnx/model.onnx")
    if form == "int8":
        return hf_hub_download(MINILM, "onnx/model_quantized.onnx"), source
    return made(name, {"4bit": _four_bits, "optimised": _optimised}[form], source), source


MODELS = ("minilm-int8", "minilm-4bit", "minilm-optimised", "mobilenet-QDQ", "mobilenet-QOperator")


def measure(name):
    """For each set of sizes: our seconds, ONNX Runtime's, and each one's error."""
    path, source = files(name)
    artifact, session = fm.compile(fm.load_graph(path), "cpu-host"), session_of(path)
    is_text = name.startswith("minilm")
    for sizes in ((1, 32), (8, 128)) if is_text else ((1,), (8,)):
        feeds = (sentences if is_text else images)(*sizes)
        ours, theirs = (
            functools.partial(artifact.run, feeds),
            functools.partial(session.run, None, feeds),
        )
        [exact] = session_of(source).run(None, feeds)
        errors = [
            np.linalg.norm(y - exact) / np.linalg.norm(exact) for [y] in (ours().values(), theirs())
        ]
        if not errors[0] <= 1.25 * errors[1] + 1e-5:
            raise AssertionError(
                f"{name} is off by {errors[0]}, and by {errors[1]} in ONNX Runtime"
            )
        yield sizes, *timing.race({"ours": ours, "theirs": theirs}).values(), errors


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quantised_models", description=__doc__
    )
    parser.add_argument("model", nargs="?", choices=MODELS, help="all of them by default")
    chosen = parser.parse_args().model
    logging.disable(logging.INFO)  # The quantisers name every node.
    columns = "fusion-mlir, ms", "ONNX Runtime, ms", "Speed-up", "Errors"
    print(markdown.header("Model", "Batch, length", *columns, labels=2))
    for name in [chosen] if chosen else MODELS:
        for sizes, ours, theirs, errors in measure(name):
            cells = [*map(markdown.milliseconds, (ours, theirs)), f"{theirs / ours:.2f}"]
            cells.append(" / ".join(f"{error:.1e}" for error in errors))
            print(markdown.row(name, markdown.shape(sizes), *cells), flush=True)


if __name__ == "__main__":
    main()
