"""Each library's layers for the networks. `weight(shape, scale)` gives the next random weight."""

import types

import numpy as np
import torch
from torch.nn import functional

import fusion_mlir as fm


def for_ours(weight):
    def hard_sigmoid(x):
        return fm.ops.hard_sigmoid(x, 1 / 6, 0.5)

    return types.SimpleNamespace(
        weight=weight,
        conv2d=fm.ops.conv2d,
        linear=lambda x, matrix, bias: x @ matrix.T + bias,
        layer_norm=fm.ops.layer_norm,
        attention=fm.ops.attention,
        relu=fm.ops.relu,
        gelu=fm.ops.gelu,
        hard_sigmoid=hard_sigmoid,
        hard_swish=lambda x: x * hard_sigmoid(x),
        max_pool2d=lambda x, side, stride, padding: fm.ops.max_pool2d(
            x, kernel_size=side, stride=stride, padding=padding
        ),
        doubled=lambda x: x.repeat(2, axis=2).repeat(2, axis=3),
        joined=lambda *parts, axis=1: np.concatenate(parts, axis),
    )


def for_torch(weight):
    return types.SimpleNamespace(
        weight=weight,
        conv2d=functional.conv2d,
        linear=functional.linear,
        layer_norm=lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
        attention=functional.scaled_dot_product_attention,
        relu=functional.relu,
        gelu=functional.gelu,
        hard_sigmoid=functional.hardsigmoid,
        hard_swish=functional.hardswish,
        max_pool2d=functional.max_pool2d,
        doubled=lambda x: functional.interpolate(x, scale_factor=2),
        joined=lambda *parts, axis=1: torch.cat(parts, axis),
    )
