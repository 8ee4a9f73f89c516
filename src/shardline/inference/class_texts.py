"""Gives a text embedding for each class, from its name or its entry in `data.descriptions`."""

import contextlib
import io
import re
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from shardline import storage
from shardline.base.errors import InputError, first_few
from shardline.recipes import weights
from shardline.records import keys
from shardline.records.features import TEXT_ALIGNED
from shardline.registry.features import Vectors
from shardline.settings import Model
from shardline.table import filenames

_CACHE_FILE = "cache/class-texts"
_WORD = re.compile(r"[^\W\d_]{3}|[^\W\d_\x00-\x7f]")
"""Three letters in a row, or one of another script than the Latin, in which one may be a word."""


def parse_classes(typed: str) -> list[str]:
    """Returns the names in a `--classes` option. Raises InputError unless they can be used."""
    names = [filenames.class_name(name.strip()) for name in typed.split(",") if name.strip()]
    folded = [name.casefold() for name in names]
    if twice := [name for at, name in enumerate(names) if folded[at] in folded[:at]]:
        raise InputError(f"--classes lists {first_few(twice)} twice.")
    if len(names) < 2:
        raise InputError(f"--classes needs two or more names, such as cat,dog; got {typed!r}.")
    return names


def words_for(classes: Sequence[str], descriptions: Mapping[str, str]) -> list[str]:
    """Returns each class's description, or else its name.

    The words stand alone. A frame such as "a photo of a…" makes SigLIP 2 less accurate.
    """
    given = {filenames.class_name(name): words for name, words in descriptions.items()}
    return [given.get(name) or name.replace("_", " ") for name in classes]


def are_words(texts: Sequence[str]) -> bool:
    """Returns whether some of these texts could mean something, unlike `3` or `c3`."""
    return any(map(_WORD.search, texts))


def embed(model: Model, texts: Sequence[str], root: str = "") -> Vectors:
    """Returns a row for each text, which matches the `TEXT_ALIGNED` feature of this model.

    The `root`, if one is given, remembers the last result. So a later run with the same classes
    needs no text tower.
    """
    from shardline.inference import text

    key, file = (
        keys.digest(weights.identity(model), list(texts)).encode(),
        storage.join(root, _CACHE_FILE),
    )
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        if root and (data := storage.read(file)).startswith(key):
            return np.asarray(np.load(io.BytesIO(data.removeprefix(key)))["vectors"])
    parts = []
    for part, backbone in zip(model.parts(), weights.described(root, model), strict=True):
        if TEXT_ALIGNED in backbone.outputs:
            with storage.local_copy(
                weights.outside_root(part, "text", backbone.revision)
            ) as folder:
                try:
                    parts.append(text.embed(folder, texts))
                except (FileNotFoundError, KeyError) as error:
                    raise InputError(f"{folder} lacks a part of the text tower: {error}") from error
    vectors = np.asarray(np.hstack(parts) / len(parts), np.float32)
    if root:
        np.savez(encoded := io.BytesIO(), vectors=vectors)
        storage.write(file, key + encoded.getvalue())
    return vectors
