"""Stops a half-synced source from becoming the next dataset."""

from shardline.config import Data
from shardline.data.dataset import Dataset
from shardline.data.entry import Entry
from shardline.errors import InputError, some


def check_not_shrunk(images: list[Entry], previous: Dataset, settings: Data) -> None:
    before, problems = previous.manifest["counts"]["written"], []
    if vanished := sorted(set(previous.classes) - {image.label for image in images}):
        problems.append(f"these classes have vanished: {some(vanished)}")
    if 5 * len(images) < 4 * before:
        problems.append(f"the data has shrunk from {before:,} images to {len(images):,}")
    if problems and not settings.allow_shrink:
        raise InputError(
            f"Since dataset {previous.id}, {', and '.join(problems)}.\n"
            "The source may be only half synced. If this is intended, set data.allow_shrink=true."
        )
