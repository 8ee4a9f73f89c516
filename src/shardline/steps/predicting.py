"""predict: labels for image files, read by the same code as training images."""

import contextlib
from collections.abc import Iterator

from shardline import outputs, progress, storage
from shardline.datasets import runners
from shardline.errors import InputError
from shardline.records.answers import BulkResult, Prediction
from shardline.registry import champion
from shardline.serving import bulk, inputs, prediction_tables
from shardline.serving.classifier import Classifier
from shardline.settings import Settings

_ERRORS_SHOWN = 5


def predict(
    root: str, paths: list[str], model_id: str | None = None, top: int = 1
) -> list[Prediction]:
    """One result per file, in order. A bad file gets an `error` and does not stop the rest."""
    model = champion.or_named(root, model_id)
    files = [file for path in paths for file in inputs.files(path)]
    answers = Classifier.from_model(model).for_files(files, top)
    with progress.Bar(bulk.BAR, len(files)) as bar:
        results = list(bar.track(answers))
    require_some_readable(iter(results))
    return results


def require_some_readable(results: Iterator[Prediction]) -> None:
    """It reads no further than the first that is."""
    errors: list[str] = []
    for result in results:
        if not result.error:
            return
        if len(errors) < _ERRORS_SHOWN:
            errors.append(f"{result.source}: {result.error}")
    raise InputError("\n".join(errors))


@contextlib.contextmanager
def to_table(
    root: str,
    paths: list[str],
    model_id: str | None,
    top: int,
    table: prediction_tables.Table,
    settings: Settings,
) -> Iterator[tuple[BulkResult, Iterator[Prediction]]]:
    """Writes the table, in flat memory. The answers can be read again within the block.

    Until it is written, the finished parts lie beside it, and the same call goes on from them.
    """
    outputs.require_free(table.path, "predict")
    model = champion.or_named(root, model_id)
    job, done = bulk.planned(model, paths, top, f"{table.path}.parts")
    if done:
        progress.say(f"{done:,} of {job.images:,} images were done by an earlier attempt.")
    progress.Bar(bulk.BAR, job.images - done)
    try:
        runners.run(job, settings)
    finally:
        bulk.forget_model()
    try:
        require_some_readable(bulk.answers(job))
    except InputError:
        bulk.clear(job)
        raise
    result = prediction_tables.write(table, bulk.answers(job), model.description, top)
    yield result, bulk.answers(job)
    bulk.clear(job)


def to_file(
    root: str, source: str, file: str, model_id: str | None, top: int, settings: Settings
) -> BulkResult:
    """`to_table`, as Parquet if the file is named so, and otherwise as CSV."""
    table = prediction_tables.Table(storage.absolute(file), file.lower().endswith(".parquet"))
    with to_table(storage.absolute(root), [source], model_id, top, table, settings) as (result, _):
        return result
