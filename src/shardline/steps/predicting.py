"""predict: labels for image files, read by the same code as training images."""

from collections.abc import Iterator

from shardline import limits, machine, progress, storage
from shardline.errors import InputError
from shardline.imaging import budget, decoding
from shardline.records.answers import Prediction
from shardline.registry import champion
from shardline.serving.saved_model import ExportedModel
from shardline.sources import filenames


def predict(
    root: str, paths: list[str], model_id: str | None = None, top: int = 1
) -> list[Prediction]:
    """One result per file, in order. A bad file gets an `error` and does not stop the rest."""
    model = champion.or_named(root, model_id)
    files = [file for path in paths for file in _files(path)]
    results = [Prediction(source=filenames.printable(file)) for file in files]
    budget_bytes = budget.in_bytes(model.card.settings["data"].get("decode_memory_mb"))

    def prepare(number: int) -> tuple[int, bytes | None]:
        try:
            data = storage.read(storage.absolute(files[number]), 0, limits.FILE_BYTES + 1)
            if len(data) > limits.FILE_BYTES:
                raise decoding.UnreadableImage(f"over the limit of {limits.FILE_BYTES:,} bytes")
            return number, decoding.prepare(data, model.preprocessing, budget_bytes).encoded
        except (OSError, decoding.UnreadableImage) as error:
            cause = getattr(error, "strerror", None) or str(error)
            results[number] = results[number].replace(error=cause)
            return number, None

    exported = ExportedModel(model)
    threads = machine.REMOTE_THREADS if any(map(storage.is_remote, paths)) else machine.cores()
    with progress.Bar("Predict", len(files)) as bar:
        prepared = bar.track(machine.in_threads(prepare, range(len(files)), threads))
        for number, output in exported.classify((n, data) for n, data in prepared if data):
            source = results[number].source
            answer = model.task.prediction(source, output.probabilities, model.classes, top)
            reason = output.review or None
            results[number] = answer.replace(needs_review=bool(reason), reason=reason)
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
