"""The records of erasing images."""

from shardline.records.base import Record, Stored

UNFINISHED_FILE = "registry/erasing.json"
REMOVED_FILE = "cache/removed.parquet"
"""The list of the images that have left the source, and are still to be erased."""


class Marks(Record):
    """Everything by which the images to erase are known in a root."""

    ids: list[str]
    source_paths: list[str]
    """Their paths, relative to the source. No image that stays has one of these paths."""
    words: list[str]
    """The texts to remove from reports and logs: paths, file names and values of columns."""


class Erasure(Record):
    """What `forget` erases, and what it cannot. It holds no name, label or id of an image."""

    dry_run: bool = False
    forgotten: int
    """The number of images, including the near-duplicates and the captures."""
    near_duplicates: int
    captures: int
    """The number of images that a server or a reviewer had added to the root."""
    models: list[str]
    """The stored models that were trained or validated on any of the images."""
    champion: str | None
    """The champion, if it is one of `models`."""
    datasets: list[str]
    pinned: list[str]
    """The pinned models whose datasets lose images, so that their scores may change."""
    mlflow_runs: list[str]
    """The runs that sent MLflow one of `models`, or a report that shows any of the images."""
    registered: list[str]
    """The versions of `models` in the Vertex AI Model Registry."""
    exports: list[str]
    """The exported files that hold one of `models`, or that list any of the images."""


class UnfinishedErasure(Stored):
    """An erasure that is under way, stored as `UNFINISHED_FILE` until it has finished."""

    marks: Marks
    requested: Erasure | None = None
    """What `forget` showed. None if the images are erased because they have left the source."""
    hashes: list[str] = []
    """The value of `ErasureEntry.hashes`."""
