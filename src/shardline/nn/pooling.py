"""Turns a network's tokens or feature map into named features, and joins those into one row.

Only Keras's own layers and operations are used, so a saved model needs none of our code.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import layers, ops

from shardline.records.features import ALL_PATCHES, EARLIER_BLOCKS, PATCHES, POOLED, FeatureLayout

GRID, PLACES = "grid", "places"
"""The names of the layers, and of the converted graph's outputs, that heat maps are drawn from."""

_PATCHES_PER_SIDE = 1.5
"""The number of patches kept, as a multiple of the grid's side: 24 of a 16 × 16 grid."""
_NEAR_SHARE = 8
"""A patch is unusual if it is far from the nearest eighth of the patches in its tile."""


class Outputs(NamedTuple):
    """What a backbone's builder returns. All are Keras tensors, with the images as first axis."""

    features: dict[str, Any]
    """The features by name. They must include `POOLED`, of images × channels."""
    grid: Any = None
    """All patches, as images × rows × columns × channels, if the backbone has them."""
    patch_means: Sequence[tuple[str, int, int]] = ()
    """The feature slices, as (name, start, end), that concatenate to the mean of the grid."""
    places: Any = None
    """The indices in the flattened grid of the patches that `PATCHES` holds."""
    local_channels: tuple[int, int] | None = None
    """The span of the grid's channels that best shows small defects, if that is not all of them."""


def from_last_layer(output: Any) -> Outputs:
    """Pools a network's output, which is a feature map, a sequence of tokens or a vector."""
    if len(output.shape) == 3:
        _, tokens, width = output.shape
        side = math.isqrt(tokens)
        if side**2 < tokens:  # A class token comes before the square of patches.
            return Outputs({POOLED: output[:, 0]})
        output = layers.Reshape((side, side, width))(output)  # As in Swin, all are patches.
    if len(output.shape) == 4:
        grid = expose(output)
        pooled = layers.GlobalAveragePooling2D()(grid)
        return Outputs({POOLED: pooled}, grid, [(POOLED, 0, grid.shape[3])])
    return Outputs({POOLED: output})


def join_outputs(
    outputs: Sequence[Outputs], all_patches: bool = False
) -> tuple[Any, FeatureLayout]:
    """Joins the features of some backbones into one row per image, and returns it with its layout.

    Vectors of the same name are concatenated. Any other feature is taken from the first backbone
    that has it. Heat maps use the grid of the backbone that gives the patch tokens, or else the
    first grid. With `all_patches`, that grid is also the feature `ALL_PATCHES`.
    """
    parts: dict[str, list[tuple[int, Any]]] = {POOLED: [], EARLIER_BLOCKS: []}
    for number, one in enumerate(outputs):
        for name, tensor in one.features.items():
            if not parts.setdefault(name, []) or len(tensor.shape) == 2:
                parts[name].append((number, tensor))
    with_grid = [number for number, one in enumerate(outputs) if one.grid is not None]
    with_grid.sort(key=lambda number: PATCHES not in outputs[number].features)
    for number in with_grid[:1] if all_patches else ():
        grid = outputs[number].grid
        start, end = outputs[number].local_channels or (0, grid.shape[3])
        shape = -1, grid.shape[1] * grid.shape[2], end - start
        parts[ALL_PATCHES] = [(number, ops.reshape(grid[:, :, :, start:end], shape))]
    columns, shapes, starts, width = [], {}, {}, 0
    for name, tensors in filter(lambda item: item[1], parts.items()):
        shapes[name] = (sum(tensor.shape[1] for _, tensor in tensors), *tensors[0][1].shape[2:])
        for number, tensor in tensors:
            starts[number, name], size = width, math.prod(tensor.shape[1:])
            columns.append(ops.reshape(tensor, (-1, size)) if tensor.shape[2:] else tensor)
            width += size
    spans = []
    for number in with_grid[:1]:
        drawn_on = outputs[number]
        spans = [(starts[number, n] + a, starts[number, n] + b) for n, a, b in drawn_on.patch_means]
        for name, tensor in ((GRID, drawn_on.grid), (PLACES, drawn_on.places)):
            if tensor is not None:
                tensor._keras_history.operation.name = name
    if len(columns) > 1:
        columns = [ops.concatenate([ops.cast(column, "float32") for column in columns], 1)]
    return columns[0], FeatureLayout(shapes=shapes, patch_means=tuple(spans) or None)


def heat_map_outputs(backbone: Any) -> dict[str, Any]:
    """Returns whichever of the tensors `GRID` and `PLACES` a Keras backbone has."""
    every = getattr(backbone, "operations", [])
    return {step.name: step.output for step in every if step.name in (GRID, PLACES)}


def as_tiles(images: Any, each_way: int) -> Any:
    """Cuts each image into `each_way` × `each_way` tiles, which are consecutive in the batch."""
    side = images.shape[1] // each_way
    cut = ops.reshape(images, (-1, each_way, side, each_way, side * 3))
    return ops.reshape(ops.swapaxes(cut, 2, 3), (-1, side, side, 3))


def from_tokens(
    tokens: Any, blocks: int, prefix_tokens: int, tiles_each_way: int, summary: Any = None
) -> Outputs:
    """Pools a vision transformer's tokens, and picks each image's most unusual patches.

    `tokens` is tiles × tokens × channels, with the outputs of `blocks` blocks concatenated, the
    last block first. The first of the `prefix_tokens` is the class token. A block's pooled
    embedding is its class token and its mean patch token. The picked patches have the channels of
    all blocks but the earliest.

    A model with no class token gives a `summary` of each tile instead. That takes the last block's
    class token's place, and the earlier blocks have only their mean.
    """
    tokens, width = ops.cast(tokens, "float32"), tokens.shape[2]
    channels, side = width // blocks, tiles_each_way * math.isqrt(tokens.shape[1] - prefix_tokens)
    grid = expose(_stitch_tiles(tokens[:, prefix_tokens:], tiles_each_way))
    patches = ops.reshape(grid, (-1, side**2, width))
    means = ops.mean(patches, 1)
    first = tokens[:, 0] if summary is None else ops.cast(summary, "float32")
    first = ops.mean(ops.reshape(first, (-1, tiles_each_way**2, first.shape[1])), 1)
    if summary is None:
        pair = [ops.reshape(part, (-1, blocks, channels)) for part in (first, means)]
        by_block, step = ops.reshape(ops.stack(pair, 2), (-1, 2 * width)), 2 * channels
    else:
        by_block, step = ops.concatenate([first, means], 1), channels
    features = {POOLED: by_block[:, : 2 * channels]}
    patch_means = [(POOLED, channels, 2 * channels)]
    if blocks > 1:
        features[EARLIER_BLOCKS] = by_block[:, 2 * channels :]
        ends = range(step, step * blocks, step)
        patch_means += [(EARLIER_BLOCKS, end - channels, end) for end in ends]

    patch_width = max(1, blocks - 1) * channels
    rarity = _stitch_tiles(_rarity(tokens[:, prefix_tokens:, :patch_width]), tiles_each_way)
    count = min(side**2, round(_PATCHES_PER_SIDE * side))
    places = expose(ops.top_k(ops.reshape(rarity, (-1, side**2)), count)[1])
    # Gather by a one-hot matrix product, which every runtime and a TPU support.
    features[PATCHES] = ops.matmul(ops.one_hot(places, side**2), patches[:, :, :patch_width])
    # The last block says what a patch belongs to, and an earlier one what it looks like.
    local = min(1, blocks - 1) * channels
    return Outputs(features, grid, patch_means, places, (local, local + channels))


def expose(tensor: Any) -> Any:
    """Passes a tensor through a layer that does nothing, so that it can be read from the graph.

    `Outputs.grid` and `Outputs.places` must be such tensors, and some feature must depend on them.
    """
    return layers.Identity(dtype="float32")(tensor)


def _stitch_tiles(of_tiles: Any, each_way: int) -> Any:
    """Rearranges tiles × patches × channels as images × rows × columns × channels."""
    side, width = math.isqrt(of_tiles.shape[1]), of_tiles.shape[2]
    tiled = ops.reshape(of_tiles, (-1, each_way, each_way, side, side * width))
    return ops.reshape(ops.swapaxes(tiled, 2, 3), (-1, each_way * side, each_way * side, width))


def _rarity(patches: Any) -> Any:
    """Returns each patch's mean distance to its nearest neighbours within its tile."""
    centred = ops.stop_gradient(patches - ops.mean(patches, 1, keepdims=True))
    squares = ops.sum(centred * centred, 2, keepdims=True)
    products = ops.matmul(centred, ops.swapaxes(centred, 1, 2))
    closeness = 2 * products - squares - ops.swapaxes(squares, 1, 2)
    count = patches.shape[1]
    nearest = ops.top_k(closeness, min(count, max(3, 2 + count // _NEAR_SHARE)))[0]
    others = nearest[:, :, min(1, count - 1) :]
    return ops.mean(ops.sqrt(ops.relu(-others)), 2, keepdims=True)
