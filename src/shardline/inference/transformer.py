"""A transformer's published weights under one set of names, and the block that applies them.

Keras builds the image tower from `block`, and NumPy runs the text tower with it.
"""

import abc
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import ml_dtypes  # noqa: F401 - It lets NumPy read weights in bfloat16.
import numpy as np
import numpy.typing as npt
from safetensors import safe_open

from shardline.base.array_ops import Array, Ops
from shardline.recipes.transformers import Architecture

Tensor = npt.NDArray[np.float32]
Tensors = dict[str, Tensor]

WEIGHTS_FILE = "model.safetensors"

_RENAMES = (
    (r"^(vision_model|text_model|vit|model)\.", ""),
    (r"^(encoder\.)?layers?\.", "blocks."),
    (r"^embeddings\.(patch_embeddings?(\.projection)?)\.|^patch_embed\.proj\.", "patches."),
    (r"^embeddings\.(position_embeddings|position_embedding\.weight)$|^pos_embed$", "positions"),
    (r"^(embeddings\.)?(cls_token|class_embedding)$", "class_token"),
    (r"^embeddings\.register_tokens$|^reg_token$", "registers"),
    (r"^(post_layernorm|layernorm|final_layer_norm)\.", "norm."),
    (r"^pre_layrnorm\.", "norm_pre."),
    (r"^head\.probe$|^attn_pool\.latent$", "pool.query"),
    (r"^head\.layernorm\.|^attn_pool\.norm\.", "pool.norm2."),
    (r"^head\.(?=attention|mlp)|^attn_pool\.", "pool."),
    (r"\.(layer_norm1|layernorm_before)\.", ".norm1."),
    (r"\.(layer_norm2|layernorm_after)\.", ".norm2."),
    (r"\.(self_attn|attention\.attention|attention|attn)\.", "."),
    (r"(?<=\d)\.intermediate\.dense\.|\.mlp\.(fc1|up_proj|fc1_x)\.", ".up."),
    (r"\.mlp\.(gate_proj|fc1_g)\.", ".gate."),
    (r"\.mlp\.(fc2|down_proj)\.", ".down."),
    (r"\.([qkv])(_proj|uery|ey|alue)\.", r".\1."),
    (r"\.([qv])_bias$", r".\1.bias"),
    (r"\.in_proj_", ".qkv."),
    (r"\.(out_proj|o_proj|proj|output\.dense)\.", ".out."),
    (r"\.(layer_scale|ls|gamma_)([12])(\.lambda1|\.gamma)?$", r".scale\2"),
)
"""Patterns and their replacements, which are applied to each name in turn."""
_UNUSED = {
    "vision": r"text_|logit_|visual_projection|classifier|head\.(weight|bias)"
    r"|.*(pooler\.|mask_token|position_ids)",
    "text": r"(?!text_model\.)|.*(token_embedding|position_ids)",
}
"""The tensors that a tower does not read. Of the token embedding, only a few rows are needed."""


def read_tensors(folder: Path, tower: Literal["vision", "text"]) -> Tensors:
    """Reads one tower's weights in float32, named alike whichever library has saved them.

    A linear layer's `weight` is outputs × inputs. Queries, keys and values are separate layers.
    """
    tensors = {}
    with safe_open(folder / WEIGHTS_FILE, "np") as file:
        for published in file.keys():  # noqa: SIM118 - It is no dict.
            if not re.match(_UNUSED[tower], published):
                # In Transformers' ViT, the attention and the MLP both end in an `output.dense`.
                name = re.sub(r"(?<=\d)\.output\.dense\.", ".down.", published)
                for pattern, replacement in _RENAMES:
                    name = re.sub(pattern, replacement, name)
                tensors[name] = np.asarray(file.get_tensor(published), np.float32)
    return dict(pair for name in tensors for pair in _unfused(name, tensors))


def _unfused(name: str, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yields a tensor with its name, or its pieces if it holds several layers side by side."""
    match = re.fullmatch(r"(.*)\.(qkv|kv|up)\.(weight|bias)", name)
    owner, layer, part = match.groups() if match else ("", "", "")
    if layer == "up" and len(tensors[name]) > tensors[f"{owner}.down.weight"].shape[1]:
        pieces = ["gate", "up"]
    elif layer in ("qkv", "kv"):
        pieces = list(layer)
    else:
        yield name, tensors[name]
        return
    for piece, array in zip(pieces, np.split(tensors[name], len(pieces)), strict=True):
        yield f"{owner}.{piece}.{part}", array


class Transformer(abc.ABC):
    """Applies a transformer's blocks. A subclass says how a layer is applied, given its name."""

    ops: Ops

    def __init__(self, architecture: Architecture, tensors: Tensors) -> None:
        self.architecture, self.tensors = architecture, tensors
        self.depth = sum(bool(re.fullmatch(r"blocks\.\d+\.norm1\.weight", n)) for n in tensors)

    @abc.abstractmethod
    def dense(self, name: str, x: Array) -> Array:
        """Applies a linear layer along the last axis."""

    @abc.abstractmethod
    def norm(self, name: str, x: Array) -> Array:
        """Applies a layer norm."""

    def scale(self, name: str, x: Array) -> Array:
        """Applies a LayerScale, if the model has one of this name."""
        return x

    def rotate(self, x: Array) -> Array:
        """Applies the rotary position embedding, if any, to inputs × heads × tokens × channels."""
        return x

    def block(self, number: int, x: Array) -> Array:
        """Applies one block, of attention and an MLP, to inputs × tokens × channels."""
        name, ops, (_, tokens, width) = f"blocks.{number}", self.ops, x.shape
        heads, normed = self.architecture.heads, self.norm(f"{name}.norm1", x)
        query, key, value = (
            ops.swapaxes(ops.reshape(projected, (-1, tokens, heads, width // heads)), 1, 2)
            for projected in (self.dense(f"{name}.{part}", normed) for part in "qkv")
        )
        query = self.rotate(query) * (width // heads) ** -0.5
        attention = ops.softmax(ops.matmul(query, ops.swapaxes(self.rotate(key), 2, 3)))
        mixed = ops.reshape(ops.swapaxes(ops.matmul(attention, value), 1, 2), (-1, tokens, width))
        x = x + self.scale(f"{name}.scale1", self.dense(f"{name}.out", mixed))
        return self.add_mlp(name, x)

    def add_mlp(self, name: str, x: Array) -> Array:
        """Applies the second half of a block: a norm and an MLP, added to their input."""
        normed = self.norm(f"{name}.norm2", x)
        hidden = self.dense(f"{name}.up", normed)
        if f"{name}.gate.weight" in self.tensors:
            hidden = hidden * self._activate(self.dense(f"{name}.gate", normed))
        else:
            hidden = self._activate(hidden)
        return x + self.scale(f"{name}.scale2", self.dense(f"{name}.down", hidden))

    def _activate(self, x: Array) -> Array:
        kind = self.architecture.activation
        if kind in ("quick_gelu", "silu"):
            return x * self.ops.sigmoid(x * 1.702 if kind == "quick_gelu" else x)
        return self.ops.gelu(x, approximate=kind != "gelu")
