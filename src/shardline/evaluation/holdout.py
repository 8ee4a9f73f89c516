"""A dataset's test images, each prepared as a given model expects."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from shardline import machine
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.errors import ShardlineError
from shardline.imaging import decoding
from shardline.records.datasets import Preprocessing
from shardline.sources.example import Example


class Holdout:
    """The test split."""

    def __init__(self, dataset: Dataset, budget_bytes: int = 0) -> None:
        self.dataset, self._budget_bytes = dataset, budget_bytes

    @cached_property
    def examples(self) -> dict[str, Example]:
        """By id."""
        return {example.id: example for example in self.dataset.images("test")}

    def images(
        self, preprocessing: Preprocessing, wanted: Mapping[str, Example]
    ) -> Iterator[tuple[Example, bytes]]:
        """From the shards, for a model made for them.

        Any other would be handicapped by their resolution, so it gets the originals.
        """
        dataset = self.dataset
        if preprocessing == dataset.preprocessing:
            needed = {example.shard for example in wanted.values()}
            for shard in (shard for shard in dataset.shards("test") if shard.path in needed):
                records = shards.read(dataset.root, shard)
                yield from ((wanted[r.id], r.encoded) for r in records if r.id in wanted)
            return

        def prepare(example: Example) -> tuple[Example, bytes]:
            try:
                original = example.read_original(dataset.manifest.base, dataset.root)
            except OSError as error:
                raise ShardlineError(
                    f"A model for {preprocessing.image_size} px needs the original of "
                    f"{example.path}, which cannot be read: {error.strerror}."
                    " Shard the source again."
                ) from error
            return example, decoding.prepare(original, preprocessing, self._budget_bytes).encoded

        yield from machine.in_threads(prepare, wanted.values(), machine.cores())
