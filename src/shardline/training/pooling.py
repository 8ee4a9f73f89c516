"""Between a pretrained network and the logits, in Keras: from patches to features, and the head.

Only Keras's own layers and operations are used, so a saved model needs none of our code.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from shardline.heads.head import Head, PatchNetwork
from shardline.records.models import FeatureLayout
from shardline.training import variables

GRID, PLACES, CHOSEN = "grid", "places", "chosen"
"""Layers of a backbone: all its patches, the numbers of the unusual ones, and those."""

_PARTS = ("hidden", "scoring", "reading")
_BLOCKS = 4
_PATCHES_PER_SIDE = 1.5
"""So many are kept for each patch along a side: 24 of 256."""
_NEAR_SHARE = 8
"""A patch is unusual if it is far from the nearest eighth of its tile's."""


def as_tiles(images: Any, each_way: int) -> Any:
    """Each image as so many squares each way, along the batch axis."""
    side = images.shape[1] // each_way
    cut = ops.reshape(images, (-1, each_way, side, each_way, side * 3))
    return ops.reshape(ops.swapaxes(cut, 2, 3), (-1, side, side, 3))


def in_detail(dinov2: Any, pixels: Any, tiles_each_way: int) -> Any:
    """The features that `FeatureLayout` describes, from evenly spaced blocks."""
    depth, skipped = dinov2.num_layers, 1 + dinov2.num_register_tokens
    numbers = sorted({math.ceil(depth * n / _BLOCKS) for n in range(1, _BLOCKS + 1)}, reverse=True)
    stages = [dinov2.layernorm(dinov2.pyramid_outputs[f"stage{number}"]) for number in numbers]
    blocks = keras.Model(dinov2.input, ops.concatenate(stages, 2), name="blocks")
    tokens = ops.cast(blocks({"images": pixels}), "float32")
    tiles, width = tiles_each_way**2, tokens.shape[2]
    side = tiles_each_way * math.isqrt(tokens.shape[1] - skipped)
    layout = FeatureLayout(
        blocks=len(numbers),
        channels=dinov2.hidden_dim,
        patches=min(side**2, round(_PATCHES_PER_SIDE * side)),
    )

    grid = _named(_stitched(tokens[:, skipped:], tiles_each_way), GRID)
    patches = ops.reshape(grid, (-1, side**2, width))
    pooled = [ops.mean(ops.reshape(tokens[:, 0], (-1, tiles, width)), 1), ops.mean(patches, 1)]
    by_block = ops.stack([ops.reshape(p, (-1, layout.blocks, layout.channels)) for p in pooled], 2)

    rarity = _stitched(_rarity(tokens[:, skipped:, : layout.patch_width]), tiles_each_way)
    places = _named(ops.top_k(ops.reshape(rarity, (-1, side**2)), layout.patches)[1], PLACES)
    # A product, since every runtime and a TPU can do that.
    chosen = ops.matmul(ops.one_hot(places, side**2), patches[:, :, : layout.patch_width])
    details = ops.reshape(_named(chosen, CHOSEN), (-1, layout.width - layout.pooled))
    return ops.concatenate([ops.reshape(by_block, (-1, layout.pooled)), details], 1)


def _named(tensor: Any, name: str) -> Any:
    return layers.Identity(name=name, dtype="float32")(tensor)


def _stitched(of_tiles: Any, each_way: int) -> Any:
    """From tiles × patches × channels, to images × rows × columns × channels."""
    side, width = math.isqrt(of_tiles.shape[1]), of_tiles.shape[2]
    tiled = ops.reshape(of_tiles, (-1, each_way, each_way, side, side * width))
    return ops.reshape(ops.swapaxes(tiled, 2, 3), (-1, each_way * side, each_way * side, width))


def _rarity(patches: Any) -> Any:
    centred = ops.stop_gradient(patches - ops.mean(patches, 1, keepdims=True))
    squares = ops.sum(centred * centred, 2, keepdims=True)
    products = ops.matmul(centred, ops.swapaxes(centred, 1, 2))
    closeness = 2 * products - squares - ops.swapaxes(squares, 1, 2)
    count = patches.shape[1]
    nearest = ops.top_k(closeness, min(count, max(3, 2 + count // _NEAR_SHARE)))[0]
    others = nearest[:, :, min(1, count - 1) :]
    return ops.mean(ops.sqrt(ops.relu(-others)), 2, keepdims=True)


def averaged(grid: Any) -> Any:
    """The features of a convolutional network."""
    return layers.GlobalAveragePooling2D()(_named(grid, GRID))


def inner_outputs(backbone: Any) -> dict[str, Any]:
    """Those of `GRID`, `PLACES` and `CHOSEN` that it has."""
    every = getattr(backbone, "layers", [])
    return {layer.name: layer.output for layer in every if layer.name in (GRID, PLACES, CHOSEN)}


def layout_of(backbone: Any) -> FeatureLayout | None:
    """None if its features are only a summary."""
    inner = inner_outputs(backbone)
    if CHOSEN not in inner:
        return None
    (_, patches, patch_width), width = inner[CHOSEN].shape, inner[GRID].shape[3]
    channels = width - patch_width or width
    return FeatureLayout(blocks=width // channels, channels=channels, patches=patches)


def head_layers(head: Head, width: int) -> Any:
    """`Head.logits`, as a model that can be trained and exported."""
    features = keras.Input((width,))
    logits = _dense(features[:, : len(head.kernel)], "logits", head.kernel, head.bias)
    if (layout := head.layout) and head.networks:
        shape = -1, layout.patches, layout.patch_width
        patches = ops.reshape(features[:, layout.pooled :], shape)
        for number, network in enumerate(head.networks):
            logits += _patch_layers(patches, network, f"patches{number}")
    return keras.Model(features, logits, name="head")


def _patch_layers(patches: Any, network: PatchNetwork, name: str) -> Any:
    hidden = ops.relu(_dense(patches, f"{name}_hidden", network.kernel, network.bias))
    scores = _dense(hidden, f"{name}_scoring", network.scoring)
    if network.is_peak:
        peaks = ops.expand_dims(ops.logsumexp(scores, 1), 2)
        return _dense(peaks, f"{name}_reading", network.reading.reshape(1, 1))[:, :, 0]
    shares = ops.exp(scores - ops.logsumexp(scores, 1, keepdims=True))
    means = ops.matmul(ops.swapaxes(shares, 1, 2), hidden)
    return _dense(
        ops.reshape(means, (-1, len(network.reading))), f"{name}_reading", network.reading
    )


def _dense(inputs: Any, name: str, *weights: Any) -> Any:
    layer = layers.Dense(weights[0].shape[1], use_bias=len(weights) > 1, dtype="float32", name=name)
    outputs = layer(inputs)
    variables.assign(layer.weights, list(weights))
    return outputs


def head_in(model: Any, layout: FeatureLayout | None) -> Head:
    """The inverse of `head_layers`."""
    arrays = {layer.name: variables.read(layer.weights) for layer in model.layers}
    (kernel, bias), networks = arrays["logits"], []
    for number in range(sum(name.endswith("_hidden") for name in arrays)):
        (hidden, offsets), (scoring,), (reading,) = (
            arrays[f"patches{number}_{part}"] for part in _PARTS
        )
        reading = np.squeeze(reading) if reading.shape == (1, 1) else reading
        networks.append(PatchNetwork(hidden, offsets, scoring, reading))
    return Head(kernel, bias, tuple(networks), layout)
