"""Which split an image belongs to. Content decides, so an image stays there as the data grows."""

import hashlib
from collections.abc import Iterable

from shardline.config import Data
from shardline.data.entry import Entry

_PRECEDENCE = {"": 0, "train": 1, "validation": 2, "test": 3}


def position(key: str) -> float:
    """A fixed point in [0, 1) for a group or an id. Changing this would move users' images."""
    return (int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 11) / 2**53


def by_hash(key: str, validation: float, test: float) -> str:
    point = position(key)
    if point < test:
        return "test"
    return "validation" if point >= 1 - validation else "train"


def _strongest(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    strongest: dict[str, str] = {}
    for key, split in pairs:
        if _PRECEDENCE[split] > _PRECEDENCE[strongest.get(key, "")]:
            strongest[key] = split
    return strongest


def assign(images: list[Entry], settings: Data) -> list[str]:
    """Gives every image its split, the same one for all copies. Returns notes for the user.

    Copies are reordered so that the one to keep comes first: the copy that was in that split.
    """
    images.sort(key=lambda image: -_PRECEDENCE[image.split])
    given = _strongest((image.id, image.split) for image in images)
    of_group = _strongest((image.group, image.split) for image in images if image.group)
    present = set(given.values())
    supplied = {
        name: 0.0 if name in present else getattr(settings, name) for name in ("validation", "test")
    }

    def choose(image: Entry) -> str:
        split = given.get(image.id) or of_group.get(image.group)
        key = image.group or image.id
        if split is None:
            return by_hash(key, settings.validation, settings.test)
        return by_hash(key, **supplied) if split == "train" else split

    chosen = _strongest((image.id, choose(image)) for image in images)
    for image in images:
        image.split = chosen[image.id]

    notes = []
    missing = [f"{name} ({share:.0%})" for name, share in supplied.items() if share]
    if "train" in present and missing:
        notes.append(f"Taken from the training images, as none was given: {', '.join(missing)}.")
    groups = {(image.group, image.split) for image in images if image.group}
    if extra := len(groups) - len({group for group, _ in groups}):
        notes.append(
            f"Groups cross splits in {extra:,} places, because their images were given different "
            "splits or also belong to another group. Scores may be too high."
        )
    return notes
