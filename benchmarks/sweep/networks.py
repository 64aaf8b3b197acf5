"""Whole models with random weights, written once over each library's own layers.

Batch norms are folded into the convolutions, as an exporter would fold them.
"""

import math

from benchmarks.sweep.cases import Array, Case

# Kernel, expanded channels, output channels, squeeze-and-excite, hard swish, stride.
_MOBILENET_BLOCKS = [
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    *[(5, 120, 40, True, False, 1)] * 2,
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    *[(3, 184, 80, False, True, 1)] * 2,
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    *[(5, 960, 160, True, True, 1)] * 2,
]


def _chain(*functions):
    def chained(x):
        for function in functions:
            x = function(x)
        return x

    return chained


def _residual(branch, shortcut=lambda x: x):
    return lambda x: shortcut(x) + branch(x)


def _conv(layers, channels, outputs, side, stride=1, groups=1):
    shape = (outputs, channels // groups, side, side)
    kernel, bias = layers.weight(shape, math.prod(shape[1:]) ** -0.5), layers.weight(shape[:1], 0.1)
    return lambda x: layers.conv2d(x, kernel, bias, stride=stride, padding=side // 2, groups=groups)


def _linear(layers, features, outputs):
    matrix, bias = (
        layers.weight((outputs, features), features**-0.5),
        layers.weight((outputs,), 0.1),
    )
    return lambda x: layers.linear(x, matrix, bias)


def _norm(layers, width):
    gain, bias = layers.weight((width,), 1), layers.weight((width,), 0.1)
    return lambda x: layers.layer_norm(x, gain, bias)


def _pooled(x):
    return x.mean(axis=(2, 3))


def resnet50(layers):
    parts = [_conv(layers, 3, 64, 7, 2), layers.relu, lambda x: layers.max_pool2d(x, 3, 2, 1)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(blocks):
            stride = 2 if number == 0 and width > 64 else 1
            branch = _chain(
                *(_conv(layers, channels, width, 1), layers.relu),
                *(_conv(layers, width, width, 3, stride), layers.relu),
                _conv(layers, width, 4 * width, 1),
            )
            shortcut = [] if number else [_conv(layers, channels, 4 * width, 1, stride)]
            parts += [_residual(branch, *shortcut), layers.relu]
            channels = 4 * width
    return _chain(*parts, _pooled, _linear(layers, channels, 1000))


def _squeeze_and_excite(layers, channels):
    narrow = -(-channels // 32) * 8
    gates = _chain(
        *(_pooled, _linear(layers, channels, narrow), layers.relu),
        *(_linear(layers, narrow, channels), layers.hard_sigmoid),
    )
    return lambda x: x * gates(x)[:, :, None, None]


def mobilenet_v3(layers):
    parts, channels = [_conv(layers, 3, 16, 3, 2), layers.hard_swish], 16
    for side, wide, outputs, excites, swishes, stride in _MOBILENET_BLOCKS:
        activation = layers.hard_swish if swishes else layers.relu
        branch = _chain(
            *([_conv(layers, channels, wide, 1), activation] if wide != channels else []),
            *(_conv(layers, wide, wide, side, stride, groups=wide), activation),
            *([_squeeze_and_excite(layers, wide)] if excites else []),
            _conv(layers, wide, outputs, 1),
        )
        parts.append(_residual(branch) if (stride, channels) == (1, outputs) else branch)
        channels = outputs
    parts += [_conv(layers, channels, 960, 1), layers.hard_swish, _pooled]
    return _chain(
        *parts, _linear(layers, 960, 1280), layers.hard_swish, _linear(layers, 1280, 1000)
    )


def unet(layers):
    def double(channels, outputs):
        first, second = _conv(layers, channels, outputs, 3), _conv(layers, outputs, outputs, 3)
        return _chain(first, layers.relu, second, layers.relu)

    def level(channels, width):
        down = double(channels, width)
        if width == 256:
            return down
        inner, up = level(width, 2 * width), double(3 * width, width)

        def through(x):
            x = down(x)
            return up(layers.joined(x, layers.doubled(inner(layers.max_pool2d(x, 2, 2, 0)))))

        return through

    return _chain(level(3, 32), _conv(layers, 32, 8, 1))


def _self_attention(layers, width, heads, cache=()):
    """With a cache of keys and values, the tokens attend to that and to each other."""
    *projections, output = (_linear(layers, width, width) for _ in range(4))

    def attend(x):
        query, *new = (p(x).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for p in projections)
        if cache:
            new = [layers.joined(*pair, axis=2) for pair in zip(cache, new, strict=True)]
        return output(layers.attention(query, *new).swapaxes(1, 2).reshape(x.shape))

    return attend


def _feed_forward(layers, width):
    return _chain(_linear(layers, width, 4 * width), layers.gelu, _linear(layers, 4 * width, width))


def bert(layers):
    parts = []
    for _ in range(12):
        parts += [_residual(_self_attention(layers, 768, 12)), _norm(layers, 768)]
        parts += [_residual(_feed_forward(layers, 768)), _norm(layers, 768)]
    return _chain(*parts)


def decoder(layers, batch, past):
    """One token of GPT-2's smallest model, after `past` others."""
    parts = []
    for _ in range(12):
        cache = [layers.weight((batch, 12, past, 64), 1) for _ in range(2)]
        parts.append(_residual(_chain(_norm(layers, 768), _self_attention(layers, 768, 12, cache))))
        parts.append(_residual(_chain(_norm(layers, 768), _feed_forward(layers, 768))))
    return _chain(*parts, _norm(layers, 768), _linear(layers, 768, 50257))


def _dtype(draw):
    return "float16" if draw.is_gpu else "float32"


def _vision(network, batch, sides):
    def make(draw):
        side = draw.choice(sides)
        return Case([Array((batch, 3, side, side), _dtype(draw))], network=network)

    return make


def _encoder(batch):
    return lambda draw: Case([Array((batch, draw.size(32, 384), 768), _dtype(draw))], network=bert)


def _decoder(batch):
    def make(draw):
        past = draw.size(64, 1024)
        arrays = [Array((batch, 1, 768), _dtype(draw))]
        return Case(arrays, network=lambda layers: decoder(layers, batch, past))

    return make


FAMILIES = {
    "model": {
        f"{name} at batch {batch}": make
        for batch in (1, 8)
        for name, make in {
            "ResNet-50": _vision(resnet50, batch, [192, 224, 256]),
            "MobileNetV3": _vision(mobilenet_v3, batch, [192, 224, 256]),
            "U-Net": _vision(unet, batch, [96, 128, 160]),
            "BERT": _encoder(batch),
            "decoder step": _decoder(batch),
        }.items()
    }
}
