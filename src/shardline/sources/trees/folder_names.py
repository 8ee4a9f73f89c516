"""Folder names that are no classes: they say how the images were packed, and not what they show."""

import re

from shardline.sources import filenames


def _words(text: str) -> set[str]:
    return set(text.split())


_HOLDERS = _words(
    "image images img imgs photo photos picture pictures pics jpg jpeg jpegimages png files data "
    "dataset set all"
)
_PARTS = _words("fold part batch chunk shard upload split subset cv volume archive export")
_VARIANTS = _words(
    "color colour grayscale greyscale segmented original originals augmented resized cropped "
    "preprocessed thumbnails rgb depth thermal nir"
)
_UNLABELLED = _words("unknown unlabeled unlabelled unsorted unclassified predict pred")
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")


def only_holds(name: str) -> bool:
    """Such as `images`, `train_set` and `test1`."""
    words = filenames.words(name)
    return bool(words) and all(word in _HOLDERS or filenames.split_named(word) for word in words)


def is_part(name: str) -> bool:
    """Such as `fold_0`, `images_part_2`, `Batch B` and `2025-03-01`."""
    words = filenames.words(name)
    is_numbered = re.search(r"\d$|[ _-][A-Za-z]$", name)
    return bool(_DATE.fullmatch(name) or (is_numbered and _PARTS.intersection(words)))


def is_packing(name: str) -> bool:
    """`only_holds` or `is_part`."""
    return only_holds(name) or is_part(name)


def is_variant(name: str) -> bool:
    """Such as `grayscale` and `augmented_images`."""
    words = set(filenames.words(name)) - _HOLDERS
    return bool(words) and words <= _VARIANTS


def says_unlabelled(name: str) -> bool:
    """Such as `unknown` and `test_images`."""
    words = set(filenames.words(name)) - _HOLDERS
    return bool(words) and words <= _UNLABELLED | {"test", "testing"}
