"""predict: label image files, or pick the images most worth labelling."""

import contextlib
import heapq
import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline import storage
from shardline.base import machine, progress, spreadsheet
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import jobs, project
from shardline.datasets.decision_log import Decisions
from shardline.inference import class_texts
from shardline.records import outputs
from shardline.records.answers import BulkResult, Prediction
from shardline.records.datasets import SPLITS
from shardline.records.thresholds import UNSURE
from shardline.registry import champion
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import bulk, loading, zero_shot
from shardline.serving.classifier import Classifier
from shardline.serving.inputs import bytes_or_problem, image_files, threads_for
from shardline.settings import Settings
from shardline.table import filenames
from shardline.table.examples import content_id

_ERRORS_SHOWN = 5

_CANDIDATES_PER_PICK = 5


def predict(
    root: str, paths: list[str], model_id: str | None = None, top: int = 1
) -> list[Prediction]:
    """Returns one prediction per image file, in order. The model defaults to the champion.

    An unreadable file gets an `error`, and does not stop the rest.
    """
    model = champion.named_or_champion(root, model_id)
    files = [file for path in paths for file in image_files(path)]
    answers = Classifier.from_model(model).for_files(files, top)
    with progress.Bar(bulk.BAR, len(files)) as bar:
        results = list(bar.track(answers))
    require_some_readable(iter(results))
    review = model.card.review
    if review.least_confidence is None and any(result.reason == UNSURE for result in results):
        progress.say(
            f"Even sure answers are marked for {UNSURE}, since this model's held-out images do "
            f"not show a precision of {100 * review.precision:g}% at any confidence."
        )
    return results


def on_videos(
    root: str,
    paths: list[str],
    model_id: str | None,
    top: int,
    fps: float,
    table: bulk.Table | None,
) -> tuple[list[Prediction], BulkResult | None]:
    """Labels `fps` frames a second of the videos among the paths, and any images too.

    It writes any table in this process, since a video is read from its start.
    """
    if table:
        outputs.require_free(table.path, "predict")
    classifier = Classifier.from_model(champion.named_or_champion(root, model_id))
    results = classifier.predict(paths, top, fps)
    require_some_readable(iter(results))
    model = classifier.runtime.description
    return results, bulk.write_table(table, results, model, top) if table else None


def from_names(
    paths: list[str], typed: str, top: int, table: bulk.Table | None, settings: Settings
) -> tuple[list[Prediction], BulkResult | None]:
    """Labels images from the class names of `--classes` alone, and writes any table."""
    classes = class_texts.parse_classes(typed)
    project.require_known_descriptions("", settings.data, classes)
    if table:
        outputs.require_free(table.path, "predict")
    files = [file for path in paths for file in image_files(path)]
    description, answers = zero_shot.predict(files, classes, settings, top)
    require_some_readable(iter(results := list(answers)))
    return results, bulk.write_table(table, results, description, top) if table else None


def require_some_readable(results: Iterator[Prediction]) -> None:
    """Raises `InputError` if every result is an error. Stops reading at the first that is not."""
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
    table: bulk.Table,
    settings: Settings,
) -> Iterator[tuple[BulkResult, Iterator[Prediction]]]:
    """Writes predictions to a table in constant memory, and yields the counts and the predictions.

    The predictions can be read only within the block. Until the table is written, the finished
    parts are kept beside it, and repeating the call resumes from them.
    """
    outputs.require_free(table.path, "predict")
    model = champion.named_or_champion(root, model_id)
    job, done = bulk.plan_job(model, paths, top, f"{table.path}.parts")
    if done:
        progress.say(f"{done:,} of {job.images:,} images were done by an earlier attempt.")
    progress.Bar(bulk.BAR, job.images - done)
    try:
        jobs.run(job, settings)
    finally:
        bulk.forget_model()
    try:
        require_some_readable(bulk.answers(job))
    except InputError:
        bulk.clear(job)
        raise
    result = bulk.write_table(table, bulk.answers(job), model.description, top)
    yield result, bulk.answers(job)
    bulk.clear(job)


def to_file(
    root: str, source: str, file: str, model_id: str | None, top: int, settings: Settings
) -> BulkResult:
    """Writes predictions to `file`, as Parquet if it ends in .parquet and otherwise as CSV."""
    table = bulk.Table(storage.absolute(file), file.lower().endswith(".parquet"))
    with to_table(storage.absolute(root), [source], model_id, top, table, settings) as (result, _):
        return result


class _Candidate(NamedTuple):
    id: str
    confidence: float
    answer: Prediction
    features: Vectors


def pick(root: str, paths: list[str], model_id: str | None, count: int) -> list[Prediction]:
    """Returns the `count` images most worth labelling: low in confidence, and varied.

    It clusters the least confident images and takes one from each cluster. Images that already have
    a label in the root are left out, and so is a project's random sample.
    """
    model = champion.named_or_champion(root, model_id)
    files = [file for path in paths for file in image_files(path)]
    candidates = heapq.nsmallest(
        _CANDIDATES_PER_PICK * count, _candidates(model, files), key=lambda one: one.confidence
    )
    if not candidates:
        raise InputError(f"Each of the {len(files):,} images has a label in {root} already.")
    if len(candidates) <= count:
        return [candidate.answer for candidate in candidates]
    return [candidates[at].answer for at in _pick_diverse(candidates, count)]


def _candidates(model: Model, files: list[str]) -> Iterator[_Candidate]:
    """Yields a candidate for each readable image that is new to the root, skipping duplicates."""
    runtime = loading.with_features(model).as_trained()
    classifier, known = Classifier(runtime), set(model.seen()["id"].to_pylist())
    if dataset := datasets.previous(model.root):
        known |= set(dataset.images(*SPLITS).values("id"))
    started = Decisions(model.root, with_feedback=False).project

    def score_file(file: str) -> _Candidate | Prediction | None:
        source = filenames.printable(storage.absolute(file))
        data = bytes_or_problem(file)
        if isinstance(data, str):
            return classifier.prediction(source, data)
        if (id := content_id(data)) in known or project.is_set_aside(started, id):
            return None
        if isinstance(features := classifier.one(runtime.features, data), str):
            return classifier.prediction(source, features)
        (output,) = runtime.from_features(features[None])
        confidence = float(runtime.task.confidence(output.probabilities[None])[0])
        pooled_embedding = runtime.description.layout.pooled(features).copy()
        return _Candidate(id, confidence, classifier.prediction(source, output), pooled_embedding)

    unreadable = []
    with progress.Bar("Predict", len(files)) as bar:
        for result in bar.track(machine.in_threads(score_file, files, threads_for(files))):
            if isinstance(result, Prediction):
                unreadable.append(result)
            elif result and result.id not in known:
                known.add(result.id)
                yield result
    if len(unreadable) == len(files):
        require_some_readable(iter(unreadable))
    for first in unreadable[:1]:
        progress.say(f"{len(unreadable):,} files are unreadable; {first.source}: {first.error}")


def _pick_diverse(candidates: list[_Candidate], count: int) -> list[int]:
    """Returns the indices of the least confident candidate in each of `count` k-means clusters.

    `candidates` must be sorted with the least confident first.
    """
    with machine.importing(), machine.hiding("pandas"):
        from sklearn.cluster import k_means

    vectors = np.stack([candidate.features for candidate in candidates])
    uncertainty = np.array([1.001 - candidate.confidence for candidate in candidates])
    with warnings.catch_warnings(action="ignore"):  # Some clusters may stay empty.
        _, clusters, _ = k_means(
            vectors, count, sample_weight=uncertainty, n_init=1, random_state=0
        )
    firsts = sorted(np.unique(clusters, return_index=True)[1].tolist())
    return sorted(list(dict.fromkeys(itertools.chain(firsts, range(len(candidates)))))[:count])


def label_file(picked: list[Prediction]) -> bytes:
    """Returns a CSV file for labelling the picked images, with predictions in `suggestion`.

    The label column is left empty, because a prefilled label would be accepted without a look.
    """
    title = "label" if picked[0].labels is None else "labels"
    rows = ((a.source, None, a.label if a.labels is None else ", ".join(a.labels)) for a in picked)
    return spreadsheet.encode(("path", title, "suggestion"), rows)
