"""Recognises the files of a root that Shardline wrote. Nothing else is ever deleted or moved.

A file is Shardline's only if its whole path, hashes included, matches one that Shardline would
write. Users may keep their own files beside them, in any folder.
"""

import collections
import posixpath
import re
from collections.abc import Iterable
from typing import Literal

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_few

MODEL_ID = "[0-9a-f]{10}-[0-9a-f]{4}"
KEY = "[0-9a-f]{16}"
PRUNED = "pruned.json"
"""What a manifest or card is renamed to while the rest of its folder is being deleted."""

GIVEN_TABLE = "shardline-table.parquet"
"""The copy of the table that was last given to `shardline.run`, which each call writes again."""
REPLACED = "replaced.json"
"""The file that leads from a dataset's id to the dataset that erasing has replaced it with."""

_STAGED_FILE = rf"\.staging-{KEY}"
_STAGED_FOLDER = r"\.staging-[a-z0-9_]{8}"
_SHARD = "(?:train|validation|test|none)-[0-9a-f]{20}"
_PHASE = "(?:head|model)"
_SAVED_MODEL = (
    r"saved_model/1/(?:saved_model\.pb|fingerprint\.pb"
    rf"|assets\.extra/(?:(?:backbone|head|integers)\.tflite|(?:head|spread)\.npz|description\.json"
    rf"|{_STAGED_FILE})"
    r"|variables/variables\.(?:index|data-[0-9]{5}-of-[0-9]{5}))"
)
_MODEL_FILE = (
    r"model\.(?:json|keras)|head\.(?:tflite|npz)|spread\.npz|(?:seen|held_out)\.parquet"
    rf"|integers\.tflite|{_SAVED_MODEL}"
)

# For each area, the paths within it. The first group that matches names the unit that a file
# belongs to: a model, a dataset, a shard with its index. A killed write leaves a staged file.
_PATHS = {
    "models": [
        rf"({MODEL_ID})/(?:{_MODEL_FILE}|{PRUNED}|{_STAGED_FILE})",
        rf"({_STAGED_FOLDER})/(?:{_MODEL_FILE})",
    ],
    "backbones": [rf"({MODEL_ID}|{_STAGED_FOLDER})/(?:backbone\.(?:tflite|keras)|8bit\.tflite)"],
    "datasets": [rf"({KEY})/(?:manifest\.json|index\.parquet|{PRUNED}|{REPLACED}|{_STAGED_FILE})"],
    "scans": [rf"({KEY})/(?:scan\.json|listing\.parquet|{PRUNED}|{_STAGED_FILE})"],
    "tensorboard": [rf"({KEY})/{_PHASE}/(?:events\.out\.tfevents\.shardline|{_STAGED_FILE})"],
    "checkpoints": [
        rf"({KEY})/{_PHASE}/[0-9a-f]{{8}}/(?:[0-9]{{10}}\.(?:json|npz)|{_STAGED_FILE})",
        rf"({KEY})/{_PHASE}/{_STAGED_FOLDER}/arrays\.npz",
        rf"({KEY})/features/(?:{_SHARD}\.f32|{_STAGED_FILE})",
    ],
    "work": [
        rf"({KEY})/(?:[0-9]+\.(?:parquet|json)|classes\.json|backbone\.tflite)",
        rf"({KEY})/(?:{_STAGED_FOLDER}/)?views\.tfrecord",
        rf"({KEY})/(?:dataflow/.+|{_STAGED_FILE})",
    ],
    "features": [
        rf"({KEY})/(?:[0-9a-f]{{20}}(?:\.details)?\.parquet|{_SHARD}\.tfrecord\.f32|{_STAGED_FILE})",
    ],
    "unpacked": [
        rf"({KEY})\.pack(?:\.parquet)?",
        rf"({_STAGED_FILE})",
        rf"({_STAGED_FOLDER})/pack",
    ],
    "shards": [
        rf"([0-9]+px-[0-9a-f]{{8}}/{_SHARD})\.(?:tfrecord|parquet)",
        rf"([0-9]+px-[0-9a-f]{{8}}/{_STAGED_FILE})",
        rf"([0-9]+px-[0-9a-f]{{8}}/{_STAGED_FOLDER})/shard",
    ],
}
_PATTERNS = {area: re.compile("|".join(paths)) for area, paths in _PATHS.items()}

PRUNABLE = tuple(_PATHS)
"""The areas that can be pruned, in order of deletion: a referrer goes before what it refers to."""
AREAS = (*PRUNABLE, "runs", "log", "weights", "cache", "registry", "vertex", "damaged", "review")

_ID_FORMS = {"dataset": KEY, "model": MODEL_ID}
_SHORTEST_ID = 4


def unit_of(file: str) -> str | None:
    """Returns the unit (such as a model or a shard) that a root-relative path belongs to.

    The unit's name is relative to its area. Returns None if Shardline did not write the file.
    """
    area, _, name = file.partition("/")
    match = _PATTERNS[area].fullmatch(name) if area in _PATTERNS else None
    return match and match[match.lastindex or 0]


def is_staged(file: str) -> bool:
    """Returns whether a file is one that Shardline is writing, or that a killed write has left."""
    return bool(re.fullmatch(_STAGED_FILE, posixpath.basename(file)))


def own_files(root: str, folder: str, *, through_links: bool = False) -> list[storage.FileInfo]:
    """Returns Shardline's files below a folder of the root, with root-relative names."""
    walk = storage.walk if through_links else storage.walk_without_links
    files = (f._replace(name=f"{folder}/{f.name}") for f in walk(storage.join(root, folder)))
    return [file for file in files if unit_of(file.name)]


def units(
    root: str, area: str, *, through_links: bool = False
) -> dict[str, list[storage.FileInfo]]:
    """Returns Shardline's files in an area, by unit. Callers that delete must not follow links."""
    found = collections.defaultdict(list)
    for file in own_files(root, area, through_links=through_links):
        found[str(unit_of(file.name))].append(file)
    return dict(found)


def delete(root: str, files: Iterable[str]) -> None:
    """Deletes files that `own_files` listed, and the folders in their area that become empty."""
    files = list(files)
    list(machine.in_threads(lambda file: storage.delete(storage.join(root, file)), files, 8))
    remove_empty_folders(root, files)


def remove_empty_folders(root: str, files: Iterable[str]) -> None:
    """Removes the folders that these files have left empty, up to their area."""
    folders = set()
    for path in files:
        if path.endswith("/saved_model.pb"):  # TensorFlow makes an empty folder beside it.
            folders.add(f"{posixpath.dirname(path)}/assets")
        while "/" in (path := posixpath.dirname(path)):
            folders.add(path)
    for folder in sorted(folders, reverse=True):
        storage.delete_if_empty(storage.join(root, folder))


def clear(root: str, folder: str) -> None:
    """Deletes Shardline's files from a working folder that is no longer needed."""
    delete(root, (file.name for file in own_files(root, folder)))


def stored_ids(root: str, kind: Literal["dataset", "model"]) -> list[str]:
    """Returns the ids that have a folder, whether or not it is committed and intact."""
    names = storage.children(storage.join(root, f"{kind}s"))
    return [name for name in names if re.fullmatch(_ID_FORMS[kind], name)]


def resolve_id(root: str, kind: Literal["dataset", "model"], typed: str) -> str:
    """Returns the full id for one that the user typed. Raises InputError unless one id matches.

    The typed id may be a prefix, as `status` prints it, or end in the slash that a shell adds.
    """
    start = typed.strip().rstrip("/").lower()
    ids = [
        id for id in stored_ids(root, kind) if len(start) >= _SHORTEST_ID and id.startswith(start)
    ]
    if len(ids) > 1:
        raise InputError(
            f"{typed!r} could be any of the {kind}s {first_few(ids)}. Give more of it."
        )
    if not ids:
        raise unknown_id(root, kind, typed)
    return ids[0]


def unknown_id(root: str, kind: Literal["dataset", "model"], typed: str) -> InputError:
    """Returns the error for an id that matches no dataset or model."""
    return InputError(f"There is no {kind} {typed!r} in {root}. `shardline status` lists them.")
