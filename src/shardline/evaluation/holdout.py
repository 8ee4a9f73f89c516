"""A dataset's test images, each prepared as a given model expects."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from shardline import machine
from shardline.data import images, shards
from shardline.data.dataset import Dataset
from shardline.data.entry import Entry, read_original
from shardline.data.preprocessing import Preprocessing
from shardline.errors import ShardlineError


class Holdout:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @cached_property
    def entries(self) -> dict[str, Entry]:
        index = self.dataset.index()
        return {e.id: e for e in index if e.outcome == "written" and e.split == "test"}

    def images(
        self, preprocessing: Preprocessing, wanted: Mapping[str, Entry]
    ) -> Iterator[tuple[Entry, bytes]]:
        """The shards serve a model made for them. Any other would be handicapped by their
        resolution, so it gets the originals."""
        dataset = self.dataset
        if preprocessing == dataset.preprocessing:
            for shard in dataset.shards("test"):
                records = shards.read(dataset.root, shard)
                yield from ((wanted[r.id], r.encoded) for r in records if r.id in wanted)
            return

        def prepare(entry: Entry) -> tuple[Entry, bytes]:
            try:
                original = read_original(entry, dataset.manifest["base"], dataset.root)
            except OSError as error:
                raise ShardlineError(
                    f"A model for {preprocessing.image_size} px needs the original of "
                    f"{entry.path}, which cannot be read: {error.strerror}."
                    " Shard the source again."
                ) from error
            return entry, images.prepare(original, preprocessing).encoded

        yield from machine.in_threads(prepare, wanted.values(), machine.cores())
