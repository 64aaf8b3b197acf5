"""Writes convnet.json, a small convolutional network as a Burn capture, and image.npy, an input.

The network tells which way a stroke runs in a 12 x 12 image: across, down, falling or rising. Its
weights are line detectors, set here and not trained. The file has the form that Burn's `capture`
feature gives, but comes from this script and not from Burn.

    python examples/burn/write_convnet.py [FOLDER]
"""

import json
import sys
from pathlib import Path

import numpy as np

SIDE = 12


class Capture:
    def __init__(self):
        self.shapes, self.operations, self.values = [], [], []

    def new(self, shape):
        self.shapes.append(list(shape))
        return len(self.shapes) - 1

    def use(self, number, status="ReadWrite"):
        shape = {"dims": self.shapes[number]}
        return {"id": {"value": number}, "shape": shape, "status": status, "dtype": "F32"}

    def data(self, array):
        number = self.new(array.shape)
        content = list(array.astype("<f4").tobytes())
        data = {"bytes": content, "shape": self.shapes[number], "dtype": "F32"}
        self.values.append([{"value": number}, data])
        return self.use(number, "ReadOnly")

    def apply(self, group, variant, shape, **fields):
        out = self.new(shape)
        self.operations.append({group: {variant: {**fields, "out": self.use(out, "NotInit")}}})
        return self.use(out)


def convolve(capture, x, weight, bias):
    shape = [1, len(weight), *x["shape"]["dims"][2:]]
    options = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1}
    fields = {"weight": capture.data(weight), "bias": capture.data(bias), "options": options}
    x = capture.apply("Module", "Conv2d", shape, x=x, **fields)
    return capture.apply("Activation", "Relu", shape, input=x)


def record(image):
    across = np.array([[0, 0, 0], [1, 1, 1], [0, 0, 0]])
    lines = np.array([across, across.T, np.eye(3), np.eye(3)[::-1]])
    window = {"kernel_size": [2, 2], "stride": [2, 2], "padding": [0, 0], "dilation": [1, 1]}
    half = SIDE // 2

    capture = Capture()
    x = first = capture.data(image)
    x = convolve(capture, x, (lines - 1 / 3)[:, None], np.full(4, -0.5))
    x = capture.apply("Module", "MaxPool2d", [1, 4, half, half], x=x, **window, ceil_mode=False)
    # The second layer joins short pieces of one direction into longer ones.
    x = convolve(capture, x, np.eye(4)[:, :, None, None] * lines, np.full(4, -0.5))
    x = capture.apply("Module", "AdaptiveAvgPool2d", [1, 4, 1, 1], x=x, output_size=[1, 1])
    x = capture.apply("BaseFloat", "Reshape", [1, 4], input=x)
    weight, bias = capture.data(8 * np.eye(4) - 2), capture.data(np.zeros(4))
    x = capture.apply("Module", "Linear", [1, 4], x=x, weight=weight, bias=bias)
    x = capture.apply("Activation", "Softmax", [1, 4], input=x, axis=1)
    graph = {"operations": capture.operations, "inputs": [first["id"]], "outputs": [x["id"]]}
    return {"graph": graph, "values": capture.values}


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    image = np.eye(SIDE, dtype=np.float32)[None, None]  # A falling stroke.
    np.save(folder / "image.npy", image)
    # One operation or value to a line.
    text = json.dumps(record(image))
    for start in ('{"Module"', '{"Activation"', '{"BaseFloat"', '"inputs"', '[{"value"'):
        text = text.replace(f", {start}", f",\n{start}")
    (folder / "convnet.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
