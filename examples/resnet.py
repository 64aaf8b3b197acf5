"""Classifies images with timm's ResNet-18, written with `fm.ops` under `fm.jit`.

pip install ".[examples]" pillow
python examples/resnet.py photo.jpg
"""

import argparse
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import fusion_mlir as fm

NAME = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load(model=NAME):
    """The weights as ndarrays, from a local folder or a name on Hugging Face."""
    if Path(model).is_dir():
        return load_file(Path(model) / "model.safetensors")
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(model, "model.safetensors"))


def classifier(weights, ops=fm.ops):
    """The function from images [batch, 3, height, width] to the logits of ImageNet's classes.

    For another library, pass `ops` with its `conv2d`, `batch_norm`, `relu` and `max_pool2d`.
    """

    def convolve(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = ops.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("weight", "bias", "running_mean", "running_var")
        return ops.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    def block(x, name, stride):
        y = ops.relu(convolve(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = convolve(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return ops.relu(x + y)

    def classify(images):
        x = ops.relu(convolve(images, "conv1", "bn1", stride=2))
        x = ops.max_pool2d(x, kernel_size=3, stride=2, padding=1)
        for stage in range(1, 5):
            x = block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
            x = block(x, f"layer{stage}.1", stride=1)
        return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]

    return classify


def compiled(weights, **options):
    """The classifier under `fm.jit`. As Tensors, its weights are packed once and stay bound."""
    device = options.get("device")
    tensors = {name: fm.asarray(array, device=device) for name, array in weights.items()}
    return fm.jit(classifier(tensors), **options)


def read_image(path):
    """The middle of a picture, as [3, 224, 224]."""
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        square = ImageOps.fit(image.convert("RGB"), (224, 224), bleed=0.025)
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--model", default=NAME, help="a Hugging Face name, or a folder")
    arguments = parser.parse_args()
    try:
        images = np.stack([read_image(path) for path in arguments.images])
        weights = load(arguments.model)
    except OSError as error:
        parser.exit(1, f"{error}\n")

    for path, logits in zip(arguments.images, compiled(weights)(images), strict=True):
        odds = np.exp(logits - logits.max())
        best = np.argsort(-odds)[:3]
        print(f"{path}:", ", ".join(f"class {n} ({odds[n] / odds.sum():.0%})" for n in best))


if __name__ == "__main__":
    main()
