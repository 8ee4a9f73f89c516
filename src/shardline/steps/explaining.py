"""explain: draw for each image a heat map of the evidence for its predicted label."""

import itertools
import posixpath
from collections.abc import Iterator

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError
from shardline.records import outputs
from shardline.records.answers import Explained, Prediction
from shardline.registry import champion
from shardline.serving import heat_maps
from shardline.serving.classifier import Classifier
from shardline.serving.inputs import image_files
from shardline.steps import predicting
from shardline.table import filenames

_SUFFIX = ".heat.jpg"
_LONGEST_STEM = 180
"""In bytes. It leaves room for a number, the suffix, and the name of its `OutputNote` file."""


def explain(root: str, paths: list[str], folder: str, model_id: str | None) -> list[Explained]:
    """Writes a heat map for each image into `folder`, and returns one result per file, in order.

    An unreadable file gets an `error`, and does not stop the rest.
    """
    model = champion.named_or_champion(root, model_id)
    if storage.exists(folder):
        raise InputError(f"{folder} is a file. Name a folder for the pictures.")
    found = (file for path in paths for file in image_files(path))
    files = [file for file in found if file in paths or not file.endswith(_SUFFIX)]
    pictures = [storage.join(folder, name) for name in _heat_map_names(files)]
    for picture in pictures:
        outputs.require_free(picture, "explain")

    def write(drawn: tuple[heat_maps.Explanation, str]) -> Explained:
        one, path = drawn
        if one.picture:
            outputs.write(path, heat_maps.as_jpeg(one.picture), "explain")
        written = path if one.picture else None
        return Explained(
            source=one.source, label=one.label, picture=written, peak=one.peak, error=one.error
        )

    with progress.Bar("Explain", len(files)) as bar:
        drawn = zip(Classifier.from_model(model).explanations(files), pictures, strict=True)
        results = list(bar.track(machine.in_threads(write, drawn, machine.cores())))
    predicting.require_some_readable(Prediction(source=r.source, error=r.error) for r in results)
    return results


def _heat_map_names(files: list[str]) -> Iterator[str]:
    """Yields each file's heat map name. The names are distinct even if case is ignored."""
    taken: set[str] = set()
    for file in files:
        stem = posixpath.splitext(posixpath.basename(filenames.printable(file)))[0]
        stem = stem.encode()[:_LONGEST_STEM].decode(errors="ignore")
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        yield name + _SUFFIX
