"""predict: labels for image files, read by the same code as training images."""

from collections.abc import Iterator

import numpy as np

from shardline import machine, progress, storage
from shardline.data import filenames, images, limits
from shardline.errors import InputError
from shardline.evaluation.served import Served
from shardline.registry import champion, models
from shardline.storage.documents import Document


def predict(
    root: str, paths: list[str], model_id: str | None = None, top: int = 1
) -> list[Document]:
    """One result per file, in order. A bad file gets an `error` and does not stop the rest."""
    model = (
        models.load(root, model_id)
        if model_id
        else champion.model(root, champion.entry(root)["model"])
    )
    if model is None:
        raise InputError(
            f"There is no champion in {root}. Make one with `shardline run SOURCE`, or name a "
            "trained model with --model."
        )
    files = [file for path in paths for file in _files(path)]
    results: list[Document] = [
        {"source": filenames.printable(file), "label": None, "probability": None} for file in files
    ]

    def prepare(number: int) -> tuple[Document, bytes | None]:
        result = results[number]
        try:
            data = storage.read(storage.absolute(files[number]), 0, limits.FILE_BYTES + 1)
            if len(data) > limits.FILE_BYTES:
                raise images.UnreadableImage(f"over the limit of {limits.FILE_BYTES:,} bytes")
            return result, images.prepare(data, model.preprocessing).encoded
        except (OSError, images.UnreadableImage) as error:
            result["error"] = getattr(error, "strerror", None) or str(error)
            return result, None

    served, classes = Served(model), model.classes
    threads = machine.REMOTE_THREADS if any(map(storage.is_remote, paths)) else machine.cores()
    with progress.Bar("Predict", len(files)) as bar:
        prepared = bar.track(machine.in_threads(prepare, range(len(files)), threads))
        for result, probabilities in served.classify((r, data) for r, data in prepared if data):
            best = [
                {"label": classes[number], "probability": float(probabilities[number])}
                for number in np.argsort(-probabilities, kind="stable")[:top]
            ]
            result |= best[0] | ({"top": best} if top > 1 else {})
    return results


def _files(path: str) -> Iterator[str]:
    """Named as the user named them. A file that was named and is missing gets its own error."""
    folder = storage.absolute(path)
    if not storage.is_folder(folder):
        yield path
        return
    names = [file.name for file in storage.walk(folder) if _may_be_image(folder, file)]
    if not names:
        raise InputError(f"There are no images in {path}.")
    yield from (storage.join(path, name) for name in names)


def _may_be_image(folder: str, file: storage.FileInfo) -> bool:
    if filenames.is_hidden(file.name):
        return False
    if (named := filenames.named_as_image(file.name)) is not None:
        return named
    return not file.problem and filenames.starts_as_image(
        storage.read(storage.join(folder, file.name), 0, filenames.SIGNATURE_BYTES)
    )
