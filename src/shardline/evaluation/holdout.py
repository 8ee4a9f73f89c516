"""The images that a model is tested on."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.records.datasets import Preprocessing
from shardline.sources.example import Example
from shardline.sources.examples import Examples


class ImageSet:
    """Some of a dataset's images: its test split, unless given others."""

    def __init__(
        self, dataset: Dataset, budget_bytes: int = 0, table: Examples | None = None
    ) -> None:
        self.dataset, self.budget_bytes = dataset, budget_bytes
        self.table = dataset.images("test") if table is None else table

    @cached_property
    def examples(self) -> dict[str, Example]:
        """By id."""
        return {example.id: example for example in self.table}

    def images(
        self, preprocessing: Preprocessing, ids: Iterable[str]
    ) -> Iterator[tuple[Example, bytes]]:
        """Each prepared as a given model expects."""
        wanted = self.table.with_ids(ids)
        files = stored_images.for_model(self.dataset, wanted, preprocessing, self.budget_bytes)
        return ((self.examples[id], encoded) for id, encoded in files)
