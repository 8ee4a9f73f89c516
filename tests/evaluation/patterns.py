"""Pictures of kinds that a linear model tells apart, and what a root serves for fresh ones."""

import shlex
import zlib

import numpy as np
from PIL import Image

from shardline import Classifier
from shardline.settings import parsing
from tests import helpers

SETTINGS = {**helpers.QUICK, "data.test": 0.2}


def _blotches(seed, depth):
    return np.random.default_rng(zlib.crc32(str(seed).encode())).integers(-depth, depth, (8, 8, 3))


def picture(kind, number, format="PNG", **options):
    """Its kind's blotches, and fainter ones of its own."""
    small = Image.fromarray(np.uint8(128 + _blotches(kind, 70) + _blotches((kind, number), 50)))
    return helpers.encode(small.resize((40, 40), Image.Resampling.BICUBIC), format, **options)


def add(folder, kind, numbers):
    for number in numbers:
        helpers.put(folder / f"{kind}-{number}.png", picture(kind, number))


def files(folder, share=1.0):
    found = sorted(folder.iterdir())
    return found[: round(share * len(found))]


def move(paths, folder):
    folder.mkdir(exist_ok=True)
    for path in paths:
        path.rename(folder / path.name)


def served_recall(root, label, kinds=None):
    """Of the champion, on pictures that no source has."""
    fresh = [picture(kind, f"fresh{n}") for kind in kinds or [label] for n in range(20)]
    return np.mean([answer.label == label for answer in Classifier.load(root).predict(fresh)])


def advised_settings(error):
    """Those of the command that ends a message."""
    words = shlex.split(str(error).splitlines()[-1])
    given = [words[at + 1] for at, word in enumerate(words) if word == "--set"]
    return dict(parsing.flatten(parsing.from_command_line(None, given).changed()))
