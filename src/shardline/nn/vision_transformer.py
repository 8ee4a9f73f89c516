"""Builds a vision transformer in Keras from the weights that Transformers or timm publishes.

Only Keras's own layers and operations are used, so a saved model needs none of our code.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from typing_extensions import override

from shardline.base.errors import first_few
from shardline.inference.transformer import Tensor, Tensors, Transformer
from shardline.nn import variables
from shardline.recipes.transformers import Architecture

EMBEDDING, BLOCK = "token_embedding", "blocks"
"""How the names of the layers before the first block, and of those within a block, begin."""


class VisionTransformer(Transformer):
    """Makes a Keras layer for each of the tensors' layers, with those weights."""

    ops = ops

    def __init__(self, architecture: Architecture, tensors: Tensors, side: int) -> None:
        """`side` is that of the input, which must hold a whole number of patches."""
        super().__init__(architecture, tensors)
        self._grid, self._width = side // architecture.patch_size, len(tensors["patches.weight"])
        self._unused, self._layers = set(tensors), dict[str, Any]()
        self._prefix = np.concatenate(
            [
                self._take(n, np.empty(0)).reshape(-1, self._width)
                for n in ("class_token", "registers")
            ]
        )
        self.prefix_tokens = len(self._prefix)
        """The number of class and register tokens, which come before the patches."""

    def __call__(self, images: Any, blocks: list[int]) -> tuple[list[Any], Any]:
        """Returns the normed tokens after each of these blocks, counted from 1.

        Also returns the attention-pooled embedding, or None if the model has no such pool. Raises
        ValueError if a tensor was left over, since the features would then be wrong.
        """
        x, outputs = self._embed(images), {}
        for number in range(self.depth):
            outputs[number + 1] = x = self.block(number, x)
        tokens = [self.norm("norm", outputs[number]) for number in blocks]
        pooled = self._pool(tokens[0]) if "pool.query" in self.tensors else None
        if self._unused:
            raise ValueError(f"it has unknown layers, such as {first_few(sorted(self._unused), 3)}")
        return tokens, pooled

    def _take(self, name: str, default: Any = None) -> Any:
        self._unused.discard(name)
        return self.tensors[name] if default is None else self.tensors.get(name, default)

    def _apply(self, layer: Any, x: Any, *weights: Tensor) -> Any:
        outputs = layer(x)
        variables.assign(layer.weights, [np.asarray(array, np.float32) for array in weights])
        return outputs

    def _dense(self, name: str, x: Any, kernel: Tensor, bias: Tensor) -> Any:
        layer = layers.Dense(len(bias), kernel_initializer="zeros", name=name.replace(".", "_"))
        return self._apply(layer, x, kernel, bias)

    @override
    def dense(self, name: str, x: Any) -> Any:
        weight = self._take(f"{name}.weight")
        return self._dense(name, x, weight.T, self._take(f"{name}.bias", np.zeros(len(weight))))

    @override
    def norm(self, name: str, x: Any) -> Any:
        if name in self._layers:
            return self._layers[name](x)
        title = f"{EMBEDDING}_norm" if name == "norm_pre" else name.replace(".", "_")
        self._layers[name] = layers.LayerNormalization(
            epsilon=self.architecture.epsilon, name=title
        )
        weights = (self._take(f"{name}.{part}") for part in ("weight", "bias"))
        return self._apply(self._layers[name], x, *weights)

    @override
    def scale(self, name: str, x: Any) -> Any:
        """The scales are constants. Fine-tuning changes the layer before them instead."""
        return layers.Rescaling(self._take(name).tolist())(x) if name in self.tensors else x

    @override
    def rotate(self, x: Any) -> Any:
        if not self.architecture.rope_base:
            return x
        if "cosines" not in self._layers:
            centres = (np.arange(self._grid) + 0.5) / self._grid * 2 - 1
            places = np.stack(np.meshgrid(centres, centres, indexing="ij"), 2).reshape(-1, 2, 1)
            rates = self.architecture.rope_base ** -np.arange(0, 1, 4 / x.shape[3])
            angles = (2 * np.pi * places * rates).reshape(len(places), -1)
            angles = np.pad(angles, [(self.prefix_tokens, 0), (0, 0)])  # Those are not turned.
            self._layers["cosines"] = layers.Rescaling(np.tile(np.cos(angles), 2).tolist())
            sines = np.hstack([-np.sin(angles), np.sin(angles)])
            self._layers["sines"] = layers.Rescaling(sines.tolist())
        half = x.shape[3] // 2
        swapped = ops.concatenate([x[:, :, :, half:], x[:, :, :, :half]], 3)
        return self._layers["cosines"](x) + self._layers["sines"](swapped)

    def _embed(self, images: Any) -> Any:
        """Turns images into tokens, by one layer that has a bias for each token.

        That bias holds the position embedding. The prefix tokens enter as patches of zeros, so they
        are their bias alone.
        """
        grid, size, weight = self._grid, self.architecture.patch_size, self._take("patches.weight")
        rows = ops.reshape(images, (-1, grid, size, grid, size * 3))
        patches = ops.reshape(ops.swapaxes(rows, 2, 3), (-1, grid**2, size * size * 3))
        if self.prefix_tokens:
            patches = ops.pad(patches, [[0, 0], [self.prefix_tokens, 0], [0, 0]])
        kernel = weight.transpose(0, 2, 3, 1) if weight.ndim == 4 else weight
        bias = self._take("patches.bias", np.zeros(self._width))
        biases = np.concatenate([self._prefix, np.tile(bias, (grid**2, 1))])
        if "positions" in self.tensors:
            positions = self._take("positions").reshape(-1, self._width)
            trained = math.isqrt(len(positions))
            prefix, square = np.split(positions, [len(positions) - trained**2])
            square = square.reshape(trained, trained, -1)
            if trained != grid:
                square = ops.convert_to_numpy(
                    ops.image.resize(square, (grid, grid), "bicubic", antialias=True)
                )
            biases[: len(prefix)] += prefix
            biases[self.prefix_tokens :] += square.reshape(grid**2, -1)
        layer = layers.EinsumDense(
            "btp,pc->btc", biases.shape, bias_axes="tc", kernel_initializer="zeros", name=EMBEDDING
        )
        x = self._apply(layer, patches, kernel.reshape(self._width, -1).T, biases)
        return self.norm("norm_pre", x) if "norm_pre.weight" in self.tensors else x

    def _pool(self, tokens: Any) -> Any:
        """Applies SigLIP's attention pool.

        Its one query is a constant, so the query and the keys merge into a single small layer.
        """
        heads, (_, count, width) = self.architecture.heads, tokens.shape
        query = self._take("pool.q.weight") @ self._take("pool.query").ravel()
        query = (query + self._take("pool.q.bias")) * (width // heads) ** -0.5
        kernel = (self._take("pool.k.weight").T * query).reshape(width, heads, -1).sum(2)
        self._take("pool.k.bias")  # It adds the same to every score, which softmax ignores.
        scores = self._dense("pool.scores", tokens, kernel, np.zeros(heads, np.float32))
        attention = ops.reshape(ops.softmax(ops.swapaxes(scores, 1, 2)), (-1, heads, 1, count))
        values = ops.reshape(self.dense("pool.v", tokens), (-1, count, heads, width // heads))
        mixed = ops.reshape(ops.matmul(attention, ops.swapaxes(values, 1, 2)), (-1, width))
        return self.add_mlp("pool", self.dense("pool.out", mixed))


def random_siglip(config: dict[str, Any]) -> Tensors:
    """Returns random weights for the image tower of a SigLIP config that has every size."""
    width, hidden, size = (config[k] for k in ("hidden_size", "intermediate_size", "patch_size"))
    shapes = {"patches.weight": (width, 3 * size**2), "pool.query": (1, width)}
    shapes["positions"] = ((config["image_size"] // size) ** 2, width)
    norms = ["norm", "pool.norm2"]
    for owner in ("pool", *(f"{BLOCK}.{n}" for n in range(config["num_hidden_layers"]))):
        shapes |= {f"{owner}.{name}.weight": (width, width) for name in ("q", "k", "v", "out")}
        shapes |= {f"{owner}.up.weight": (hidden, width), f"{owner}.down.weight": (width, hidden)}
        norms += [f"{owner}.norm1", f"{owner}.norm2"] if owner != "pool" else []
    tensors = {n: np.asarray(keras.random.normal(s, stddev=0.02)) for n, s in shapes.items()}
    tensors |= {f"{name}.weight": np.ones(width, np.float32) for name in norms}
    return tensors | {
        f"{n}.bias": np.zeros(width, np.float32) for n in (*norms, "pool.q", "pool.k")
    }
