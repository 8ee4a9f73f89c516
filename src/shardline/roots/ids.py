"""Turns what a user typed into the id of a dataset or a model."""

import re
from typing import Literal

from shardline import storage
from shardline.errors import InputError, first_few
from shardline.roots import layout

_FORMS = {"dataset": layout.KEY, "model": layout.MODEL_ID}
_SHORTEST = 4


def stored(root: str, kind: Literal["dataset", "model"]) -> list[str]:
    """The ids that have a folder, whether or not it is committed and whole."""
    names = storage.children(storage.join(root, f"{kind}s"))
    return [name for name in names if re.fullmatch(_FORMS[kind], name)]


def resolve(root: str, kind: Literal["dataset", "model"], typed: str) -> str:
    """An id may be cut short, as `status` prints it, or end in the slash that a shell adds."""
    start = typed.strip().rstrip("/").lower()
    ids = [id for id in stored(root, kind) if len(start) >= _SHORTEST and id.startswith(start)]
    if len(ids) > 1:
        raise InputError(
            f"{typed!r} could be any of the {kind}s {first_few(ids)}. Give more of it."
        )
    if not ids:
        raise unknown(root, kind, typed)
    return ids[0]


def unknown(root: str, kind: Literal["dataset", "model"], typed: str) -> InputError:
    """The error for an id that names nothing."""
    return InputError(f"There is no {kind} {typed!r} in {root}. `shardline status` lists them.")
