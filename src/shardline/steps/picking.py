"""predict --pick: the images most worth labelling, as a label file to fill in."""

import csv
import heapq
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline import machine, progress, spreadsheet, storage
from shardline.datasets import dataset as datasets
from shardline.errors import InputError
from shardline.imaging.decoding import UnreadableImage
from shardline.records.answers import Prediction
from shardline.records.datasets import SPLITS
from shardline.registry import champion
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import inputs, runtimes
from shardline.serving.classifier import Classifier
from shardline.serving.runtime import Output
from shardline.sources.example import content_id
from shardline.steps import predicting

_CANDIDATES_PER_PICK = 5


class _Candidate(NamedTuple):
    confidence: float
    answer: Prediction
    features: Vectors


def pick(root: str, paths: list[str], model_id: str | None, count: int) -> list[Prediction]:
    """From the least sure, one of each kind. Images that have a label in the root are left out."""
    model = champion.or_named(root, model_id)
    files = [file for path in paths for file in inputs.files(path)]
    candidates = heapq.nsmallest(
        _CANDIDATES_PER_PICK * count, _candidates(model, files), key=lambda one: one.confidence
    )
    if not candidates:
        raise InputError(f"Each of the {len(files):,} images has a label in {root} already.")
    if len(candidates) <= count:
        return [candidate.answer for candidate in candidates]
    return [candidates[at].answer for at in _varied(candidates, count)]


def _candidates(model: Model, files: list[str]) -> Iterator[_Candidate]:
    runtime = runtimes.with_features(model)
    classifier, known = Classifier(runtime), set(model.seen()["id"].to_pylist())
    if dataset := datasets.previous(model.root):
        known |= set(dataset.images(*SPLITS).values("id"))

    def scored(stored: bytes) -> tuple[Output, Vectors]:
        features = runtime.features(stored)
        return next(runtime.from_features(features[None])), features

    def identified(file: str) -> tuple[str, str, tuple[Output, Vectors] | str | None]:
        try:
            data = inputs.as_file(file)
        except (OSError, UnreadableImage):
            return file, "", classifier.one(scored, file)
        return file, (id := content_id(data)), None if id in known else classifier.one(scored, data)

    unreadable = []
    with progress.Bar("Predict", len(files)) as bar:
        for file, id, result in bar.track(
            machine.in_threads(identified, files, inputs.threads_for(files))
        ):
            source = inputs.name_of(storage.absolute(file), 0)
            if isinstance(result, str):
                unreadable.append(classifier.prediction(source, result))
            elif result and id not in known:
                known.add(id)
                output, features = result
                confidence = float(runtime.task.confidence(output.probabilities[None])[0])
                yield _Candidate(confidence, classifier.prediction(source, output), features)
    if len(unreadable) == len(files):
        predicting.require_some_readable(iter(unreadable))
    if unreadable:
        first = unreadable[0]
        progress.say(
            f"{len(unreadable):,} files are unreadable, such as {first.source}: {first.error}"
        )


def _varied(candidates: list[_Candidate], count: int) -> list[int]:
    """The least sure of each of so many clusters. The candidates come least sure first."""
    from sklearn.cluster import k_means

    vectors = np.stack([candidate.features for candidate in candidates])
    doubts = np.array([1.001 - candidate.confidence for candidate in candidates])
    with warnings.catch_warnings(action="ignore"):  # Some clusters may stay empty.
        _, clusters, _ = k_means(vectors, count, sample_weight=doubts, n_init=1, random_state=0)
    firsts = sorted(np.unique(clusters, return_index=True)[1].tolist())
    return sorted(list(dict.fromkeys(itertools.chain(firsts, range(len(candidates)))))[:count])


def label_file(picked: list[Prediction]) -> bytes:
    """Its labels are left empty: a suggestion that stood there would be accepted unseen."""
    title = "label" if picked[0].labels is None else "labels"
    rows = ((a.source, None, a.label if a.labels is None else ", ".join(a.labels)) for a in picked)
    return spreadsheet.encode(("path", title, "suggestion"), rows)


def require_nothing_filled_in(file: str) -> None:
    """Somebody's labelling is never overwritten."""
    if not storage.exists(file):
        return
    rows = list(csv.reader(io.StringIO(storage.read(file).decode(errors="replace"), newline="")))
    if rows and (rows[0][2:] != ["suggestion"] or any(any(row[1:2]) for row in rows[1:])):
        raise InputError(
            f"{file} may hold labels that somebody has filled in. Give --csv a new name."
        )
