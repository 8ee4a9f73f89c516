"""Embeds texts with a SigLIP model's text tower, in NumPy. Serving never needs it."""

import json
import string
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from typing_extensions import override

from shardline.base import machine
from shardline.base.array_ops import NUMPY
from shardline.inference import transformer
from shardline.inference.transformer import Tensor, Transformer
from shardline.recipes import transformers

_TEXTS_AT_ONCE = 8
_FIRST_VOCABULARY, _VOCABULARY = "spiece.model", "tokenizer.model"
"""The SentencePiece files of SigLIP, which was trained without punctuation, and of SigLIP 2."""


class _TextTower(Transformer):
    ops = NUMPY

    @override
    def dense(self, name: str, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]) @ self.tensors[f"{name}.weight"].T
        return (rows + self.tensors[f"{name}.bias"]).reshape(*x.shape[:-1], -1)

    @override
    def norm(self, name: str, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdims=True)
        normed = centred / np.sqrt(x.var(-1, keepdims=True) + self.architecture.epsilon)
        return np.asarray(normed * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"])


def embed(folder: Path, texts: Sequence[str]) -> Tensor:
    """Returns a unit vector for each text, by the model whose published files are in `folder`.

    A text is cut off after the model's 64 or so tokens.
    """
    architecture = transformers.text_tower(json.loads((folder / "config.json").read_text()))
    assert architecture
    tower = _TextTower(architecture, transformer.read_tensors(folder, "text"))
    positions, embeddings = tower.tensors["positions"], []
    with safe_open(folder / transformer.WEIGHTS_FILE, "np") as file:
        table = file.get_slice("text_model.embeddings.token_embedding.weight")
        for batch in machine.batched(_tokenise(folder, texts, len(positions)), _TEXTS_AT_ONCE):
            rows = {id: table[id : id + 1][0] for ids in batch for id in ids}
            x = np.array([[rows[id] for id in ids] for ids in batch], np.float32) + positions
            for number in range(tower.depth):
                x = tower.block(number, x)
            embeddings.append(tower.dense("head", tower.norm("norm", x[:, -1])))
    vectors = np.concatenate(embeddings)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _tokenise(folder: Path, texts: Sequence[str], length: int) -> list[list[int]]:
    """Returns `length` token ids for each text: its lower case, an end token, and padding."""
    from sentencepiece import SentencePieceProcessor

    is_first = (folder / _FIRST_VOCABULARY).exists()
    vocabulary = (folder / (_FIRST_VOCABULARY if is_first else _VOCABULARY)).read_bytes()
    tokeniser = SentencePieceProcessor(model_proto=vocabulary)
    end = tokeniser.eos_id()
    padding = [end if is_first else tokeniser.pad_id()] * length
    unwanted = str.maketrans("", "", string.punctuation if is_first else "")
    encoded = (tokeniser.encode(text.lower().translate(unwanted)) for text in texts)
    return [[*ids[: length - 1], end, *padding][:length] for ids in encoded]
