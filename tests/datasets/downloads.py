"""Builds small sources in the shapes that people download, and scans them."""

import collections
import io
import shlex

import pytest
from PIL import Image

from shardline import InputError
from shardline.datasets import listing as listings
from shardline.settings import Data, parsing
from shardline.steps import scanning
from tests import helpers
from tests.helpers import picture, put

PETS = ("cat", "dog")


def pet(number):
    return PETS[number % 2]


def images(folder, path_of, count=40):
    for number in range(count):
        put(folder / path_of(number), picture(path_of(number), format="JPEG"))


def table(path, header, row_of, numbers=range(40)):
    rows = [header, *(",".join(map(str, row_of(number))) for number in numbers)]
    return put(path, "\n".join(rows).encode())


def mask(seed):
    grey = Image.open(io.BytesIO(picture(seed))).convert("L")
    return helpers.encode(grey.point(lambda level: 255 * (level > 128)))


class Read:
    """A source as a scan understands it."""

    def __init__(self, source, **settings):
        root = source.parent / ".root"
        scanned = listings.scan(str(source), str(root), Data(**settings))
        self.overview, self.notes = listings.overview(scanned), " ".join(scanned.notes)
        self.images = {e.path: e for e in scanned.examples if not e.outcome}
        self.classes, self.columns = self.overview.class_counts, scanned.examples.user_columns
        assert sum(self.overview.splits.values()) + sum(self.overview.left_out.values()) == len(
            scanned.examples
        )

    def splits_by(self, key):
        found = collections.defaultdict(set)
        for path, image in self.images.items():
            found[key(path)].add(image.split)
        return found


def after_following_the_advice(source, root, words):
    """A run is refused with these words, and the command that ends the message is not."""
    with pytest.raises(InputError, match=words) as refusal:
        scanning.scan(helpers.start(root, "run", source))
    program, command, advised, _, same_root, *flags = shlex.split(
        str(refusal.value).splitlines()[-1]
    )
    assert program == "shardline"
    assert command == "run"
    assert same_root == str(root)
    changed = parsing.from_command_line(None, flags[1::2])
    assert changed.train.epochs == helpers.SMALL["train.epochs"]
    return scanning.preview(advised, same_root, changed)


HALVES = {"cat": 20, "dog": 20}
