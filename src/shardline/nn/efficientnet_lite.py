"""EfficientNet-Lite0, with timm's weights. It has only operations that edge accelerators run.

Each batch norm is folded into the convolution before it. The depthwise ones are `DepthwiseConv2D`,
which trains many times faster than the grouped `Conv2D` that keras-hub would make of them.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from keras import layers
from safetensors.numpy import load_file

from shardline.nn import variables

STAGES = (
    # Blocks, kernel, stride, channels.
    (1, 3, 1, 16),
    (2, 3, 2, 24),
    (2, 5, 2, 40),
    (3, 3, 2, 80),
    (3, 5, 1, 112),
    (4, 5, 2, 192),
    (1, 3, 1, 320),
)
EARLY = ("conv_stem", "blocks_0", "blocks_1", "blocks_2")
"""The name prefixes of the layers on large feature maps, which take a third of a training step."""

_STEM, _EXPANSION, _FEATURES = 32, 6, 1280
_EPSILON = 1e-5


def grid(pixels: Any, folder: Path | None) -> Any:
    """Applies the network to normalised pixels, and returns its last feature map.

    `folder` holds the pretrained weights, which also say how many blocks each stage has. Without
    one, the weights are random.
    """
    published = load_file(folder / "model.safetensors") if folder else None

    def convolution(
        x: Any, name: str, norm: str, filters: int, kernel: int = 1, stride: int = 1, **options: Any
    ) -> Any:
        """Applies a convolution, which is depthwise if `filters` is 0."""
        if stride > 1:  # PyTorch pads both sides alike.
            x = layers.ZeroPadding2D(kernel // 2)(x)
        options = {"activation": "relu6", "name": name.replace(".", "_"), **options}
        shape = kernel, stride, "valid" if stride > 1 else "same"
        if filters:
            layer = layers.Conv2D(filters, *shape, **options)
        else:
            layer = layers.DepthwiseConv2D(*shape, **options)
        output = layer(x)
        if published:
            weights, bias = _fold_batch_norm(published, name, norm)
            axes = (2, 3, 1, 0) if filters else (2, 3, 0, 1)
            variables.assign(layer.weights, [weights.transpose(axes), bias])
        return output

    x = convolution(pixels, "conv_stem", "bn1", _STEM, 3, 2)
    x = convolution(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", 0, 3)
    x = convolution(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", STAGES[0][3], activation=None)
    for stage, (blocks, kernel, stride, channels) in enumerate(STAGES[1:], 1):
        if published:
            blocks = sum(
                bool(re.fullmatch(rf"blocks\.{stage}\.\d+\.conv_pw\.weight", name))
                for name in published
            )
        for block in range(blocks):
            at = f"blocks.{stage}.{block}"
            y = convolution(x, f"{at}.conv_pw", f"{at}.bn1", _EXPANSION * x.shape[3])
            y = convolution(y, f"{at}.conv_dw", f"{at}.bn2", 0, kernel, 1 if block else stride)
            y = convolution(y, f"{at}.conv_pwl", f"{at}.bn3", channels, activation=None)
            x = layers.Add()([x, y]) if block else y
    return convolution(x, "conv_head", "bn2", _FEATURES)


def _fold_batch_norm(published: Mapping[str, Any], name: str, norm: str) -> tuple[Any, Any]:
    scale = published[f"{norm}.weight"] / np.sqrt(published[f"{norm}.running_var"] + _EPSILON)
    bias = published[f"{norm}.bias"] - scale * published[f"{norm}.running_mean"]
    return published[f"{name}.weight"] * scale[:, None, None, None], bias
