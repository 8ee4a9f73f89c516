"""Audits a dataset for wrong labels, outliers, and near-duplicates across splits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy import linalg, optimize

from shardline.base import pages, spreadsheet
from shardline.datasets import decisions, stored_images
from shardline.datasets.decision_log import Decisions
from shardline.evaluation import copies
from shardline.evaluation.embeddings import Embeddings, chunks
from shardline.inference import out_of_distribution
from shardline.records.evaluations import (
    AuditResult,
    AuditSummary,
    Copy,
    CurvePoint,
    Outlier,
    Suspect,
)
from shardline.records.models import LINEAR_HEADS
from shardline.records.thresholds import Inspection
from shardline.registry.features import Vectors
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.table import columnar
from shardline.table import images as distinct
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import Example
from shardline.tasks import inspection
from shardline.tasks.answers import MultiHot, Probabilities
from shardline.tasks.inspection import ANOMALY, SUSPICIOUS

_FOLDS = 10
_PENALTY = 2.5
"""The ridge penalty per feature. It is strong, so that the probe cannot fit wrong labels."""
_CLASS_SCALE_PENALTY, _OFFSET_PENALTY = 50.0, 0.1
_SAMPLE_CELLS, _SAMPLE_IMAGES = 1_000_000, (2_000, 20_000)
_CURVE_SHARES = (8, 4, 2)
_FEWEST_FOR_A_POINT = 25
_SAME_SIZE, _SAME_SCORE = 0.05, 0.005
_MOST_IN_FLOAT32 = 20_000

Scores = npt.NDArray[np.float64]

FEWEST_IMAGES = 20
_LIKELY_SCORE, _LIKELY_CONFIDENCE = 0.9, 0.75
_OUTLYING = 3.5
"""The outlier threshold in robust standard deviations, as Iglewicz and Hoaglin advise."""

_LISTED = 10_000
_SHOWN_SUSPECTS, _SHOWN_OTHERS = 96, 24
_COLUMNS = (
    *("path", "listed_as", "row", "split", "label", "suggested", "score", "likely_wrong"),
    *("outlier_score", "outlier", "copy_of", "image_folder"),
)


class Probe:
    """A cross-validated, calibrated linear probe (ridge regression) on the embeddings.

    With `one_in` = n, it is fitted to only one in n of the groups of images.
    """

    def __init__(self, embeddings: Embeddings, one_in: int = 1) -> None:
        self._embeddings, dataset = embeddings, embeddings.dataset
        self._task, self._classes = dataset.task, len(dataset.classes)
        self._targets = dataset.targets(embeddings.images)
        draws, self._folds = np.divmod(distinct.fold_hashes(embeddings.images), _FOLDS)
        learnt_from = np.flatnonzero(draws % one_in == 0)
        self.images = len(learnt_from)
        size = int(np.clip(_SAMPLE_CELLS // self._classes, *_SAMPLE_IMAGES))
        self.sample = np.arange(min(size, len(self._folds)))
        self._weights = list(self._fit_folds(learnt_from))
        self._scales, self._offsets = self._calibration()

    def multi_hot(self, rows: Rows) -> MultiHot:
        """Returns the dataset's labels for these rows, as multi-hot labels."""
        return self._task.multi_hot(self._targets[rows], self._classes)

    def probabilities(self, rows: Rows) -> Probabilities:
        """Returns out-of-fold probabilities for these rows, as images × classes.

        Each image is scored by weights that were fitted without it and without its group.
        """
        logits = self._scores(rows) * self._scales + self._offsets
        return np.asarray(self._task.probabilities(logits))

    def _inputs(self, rows: Rows) -> Vectors:
        standardised = self._embeddings.standardised(self._embeddings.vectors[rows])
        return np.pad(standardised, [(0, 0), (0, 1)], constant_values=1)

    def _fit_folds(self, rows: Rows) -> Iterator[Vectors]:
        """Yields for each fold the weights that are fitted to the other folds of these rows."""
        width = self._embeddings.vectors.shape[1]
        penalties = np.array([*[_PENALTY * width] * width, 1])
        fit = self._fit_by_images if len(rows) < width else self._fit_by_features
        return fit(rows, penalties)

    def _fit_by_images(self, rows: Rows, penalties: npt.NDArray[np.float64]) -> Iterator[Vectors]:
        """Solves the dual problem, with an equation for each image. Its weights are the same."""
        inputs, targets = self._inputs(rows), self.multi_hot(rows)
        weighted = inputs / penalties
        kernel = inputs @ weighted.T + np.eye(len(rows))
        for fold in range(_FOLDS):
            others = self._folds[rows] != fold
            dual = np.linalg.solve(kernel[others][:, others], targets[others].astype(float))
            yield (weighted[others].T @ dual).astype(np.float32)

    def _fit_by_features(self, rows: Rows, penalties: npt.NDArray[np.float64]) -> Iterator[Vectors]:
        """Solves the normal equations, whose size does not grow with the number of images."""
        width = self._embeddings.vectors.shape[1]
        squares = np.zeros((_FOLDS, width + 1, width + 1), np.float32)
        products = np.zeros((_FOLDS, width + 1, self._classes), np.float32)
        for fold in range(_FOLDS):
            for some in chunks(rows[self._folds[rows] == fold]):
                inputs = self._inputs(some)
                squares[fold] += inputs.T @ inputs
                products[fold] += inputs.T @ self.multi_hot(some).astype(np.float32)
        # Float32 takes half the time, and suffices while the penalty is not tiny beside the sums.
        precision = np.float32 if len(rows) <= _MOST_IN_FLOAT32 else np.float64
        penalised = squares.sum(0, precision) + np.diag(penalties.astype(precision))
        for own_squares, own_products in zip(squares, products, strict=True):
            others = (penalised - own_squares).T  # It is symmetric, and LAPACK would copy it.
            factor = linalg.cho_factor(others, overwrite_a=True, check_finite=False)
            weights = linalg.cho_solve(factor, products.sum(0) - own_products, check_finite=False)
            yield weights.astype(np.float32)

    def _scores(self, rows: Rows) -> Vectors:
        scores = np.empty((len(rows), self._classes), np.float32)
        for fold, weights in enumerate(self._weights):
            is_in_fold = self._folds[rows] == fold
            scores[is_in_fold] = self._inputs(rows[is_in_fold]) @ weights
        return scores

    def _calibration(self) -> tuple[Vectors, Vectors]:
        """Fits a scale and an offset for each class, which turn the ridge scores into logits.

        Each class needs its own, because ridge regression underestimates rare classes.
        """
        scores, multi_hot = self._scores(self.sample), self.multi_hot(self.sample)
        mean, std = scores.mean(0), scores.std(0) + 1e-6
        standardised = (scores - mean) / std.astype(float)

        def loss(point: npt.NDArray[np.float64]) -> tuple[float, npt.NDArray[np.float64]]:
            shared, (own, offsets) = point[0], point[1:].reshape(2, -1)
            probabilities = self._task.probabilities(standardised * shared * (1 + own) + offsets)
            errors = probabilities - multi_hot
            by_scale = (errors * standardised).sum(0)
            penalty_gradient = np.r_[0, _CLASS_SCALE_PENALTY * own, _OFFSET_PENALTY * offsets]
            gradient = (
                np.r_[by_scale @ (1 + own), shared * by_scale, errors.sum(0)] + penalty_gradient
            )
            return self._task.summed_log_loss(
                probabilities, multi_hot
            ) + penalty_gradient @ point / 2, gradient

        start = np.r_[1.0, np.zeros(2 * self._classes)]
        # Scales must not be negative. A fold with many images of a class leaves fewer of them to
        # fit on, which lowers that class's scores, and a negative scale would exploit that.
        bounds = [(0, None), *[(-1, None)] * self._classes, *[(None, None)] * self._classes]
        options = {"maxiter": 60, "ftol": 1e-6}
        point = optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).x
        own, offsets = point[1:].reshape(2, -1)
        scales = point[0] * (1 + own) / std
        return scales.astype(np.float32), (offsets - mean * scales).astype(np.float32)


def _learning_curve(
    embeddings: Embeddings, whole: Probe, earlier: Sequence[CurvePoint]
) -> list[CurvePoint]:
    """Returns the probe's score when fitted to an eighth, a quarter, a half and all of the images.

    Every point is scored on the same images. An `earlier` curve is reused if its last point still
    has about the right number of images and score.
    """
    task, truth = embeddings.dataset.task, whole.multi_hot(whole.sample)
    if earlier and math.isclose(whole.images, earlier[-1].images, rel_tol=_SAME_SIZE):
        score = task.score_of(whole.probabilities(whole.sample), truth)
        if abs(score - earlier[-1].score) <= _SAME_SCORE:
            return list(earlier)
    shares = (one_in for one_in in _CURVE_SHARES if whole.images >= one_in * _FEWEST_FOR_A_POINT)
    points, before = [], None
    for probe in (*(Probe(embeddings, one_in) for one_in in shares), whole):
        probabilities = probe.probabilities(whole.sample)
        is_right = (task.decided(probabilities) == truth).all(1)
        changed = 0 if before is None else int((is_right != before).sum())
        score, margin = task.score_of(probabilities, truth), 2 * changed**0.5 / len(truth)
        points.append(CurvePoint(images=probe.images, score=score, margin=margin))
        before = is_right
    return points if len(points) > 1 else []


@dataclass(frozen=True)
class Audit:
    """The findings of an audit. Each array has a value for each row of the embeddings.

    `strangeness` is the outlier score. `copies` maps the row of each near-duplicate to the row of
    its original in another split.
    """

    embeddings: Embeddings
    doubt: Scores
    """How little the other images support each image's label, from 0 to 1."""
    suggestions: dict[int, str]
    """The predicted label by row, for the images where it differs from the given label."""
    is_likely_wrong: Mask
    strangeness: Scores
    copies: dict[int, int]
    learning_curve: list[CurvePoint]

    @property
    def suspects(self) -> Rows:
        """The rows that have a suggested label, the most doubtful first."""
        rows = np.array(list(self.suggestions), np.int64)
        return rows[np.argsort(-self.doubt[rows], kind="stable")]

    @property
    def outliers(self) -> Rows:
        """The rows of the outliers, the most unusual first."""
        return np.argsort(-self.strangeness)[: int((self.strangeness > _OUTLYING).sum())]

    def originals(self) -> dict[str, str]:
        """Maps the id of each near-duplicate to the id of its original.

        Pairs with different labels are omitted, because they do not leak the right answer.
        """
        labels = self.embeddings.images.coded("label").codes
        alike = {row: other for row, other in self.copies.items() if labels[row] == labels[other]}
        return copies.by_id(alike, self.embeddings, self.embeddings)

    def summary(self) -> AuditSummary:
        """Returns the number of findings of each kind, and the learning curve."""
        return AuditSummary(
            images=len(self.doubt),
            likely_wrong=int(self.is_likely_wrong.sum()),
            outlier_count=len(self.outliers),
            copy_count=len(self.copies),
            test_copy_count=int(np.isin(self.embeddings.rows("test"), list(self.copies)).sum()),
            learning_curve=self.learning_curve,
        )


def examine(
    embeddings: Embeddings,
    is_frozen: bool,
    model: Model | None = None,
    earlier_curve: Sequence[CurvePoint] = (),
) -> Audit:
    """Audits the images that have these embeddings.

    `is_frozen` says that the backbone was not trained on these images; only then is a learning
    curve computed. `model`, if given, is the model that produced the embeddings.
    """
    patch_answers = _answers_by_patches(model, embeddings) if model else {}
    dataset, probe = embeddings.dataset, Probe(embeddings)
    task, classes = dataset.task, np.array(dataset.classes, object)
    chance, confidence = np.empty((2, len(embeddings.images)))
    suggestions = {}
    for rows in chunks(np.arange(len(chance))):
        probabilities, given = probe.probabilities(rows), probe.multi_hot(rows)
        # Use the probe or the patch head, whichever finds the given label likelier. The probe
        # alone cannot see a small defect.
        for at in np.flatnonzero(np.isin(rows, list(patch_answers))):
            both = np.stack([probabilities[at], patch_answers[rows[at]]])
            probabilities[at] = both[task.chance(both, given[[at, at]]).argmax()]
        chance[rows] = task.chance(probabilities, given)
        confidence[rows], decided = task.confidence(probabilities), task.decided(probabilities)
        for at in np.flatnonzero((decided != given).any(1)):
            suggestions[int(rows[at])] = task.label_of(classes[decided[at]].tolist())

    # A rare label is never likely, even where it is right, so it is doubted less.
    labels = embeddings.images.coded("label").codes
    frequency = np.bincount(labels) / np.bincount(labels).max()
    doubt = 1 - np.minimum(1, chance / np.sqrt(frequency[labels]))
    is_likely_wrong = (doubt > _LIKELY_SCORE) & (confidence > _LIKELY_CONFIDENCE)
    if model and (rule := model.card.review.inspection):
        if not rule.knows_defects:  # The probe would call most of a few test defects good.
            doubt[:], is_likely_wrong[:], suggestions = 0, False, {}
        for row, deviation in _unlike_the_good_parts(model, rule, embeddings).items():
            doubt[row] = max(doubt[row], 1 - (1 - _LIKELY_SCORE) * SUSPICIOUS / deviation)
            is_likely_wrong[row] |= deviation > SUSPICIOUS
            suggestions.setdefault(row, ANOMALY)
    log = Decisions(dataset.root)
    ids = list(filter(log.is_by_person, decisions.decisions_in_effect(log, dataset)))
    reviewed = np.flatnonzero(np.isin(embeddings.images.digests("id"), columnar.parse_ids(ids)))
    doubt[reviewed], is_likely_wrong[reviewed] = 0, False  # A person has reviewed these.
    for row in reviewed.tolist():
        suggestions.pop(row, None)
    return Audit(
        embeddings,
        doubt,
        suggestions,
        is_likely_wrong,
        _outlier_scores(embeddings),
        copies.across_splits(embeddings),
        _learning_curve(embeddings, probe, earlier_curve) if is_frozen else [],
    )


def _unlike_the_good_parts(
    model: Model, rule: Inspection, embeddings: Embeddings
) -> dict[int, float]:
    """Returns by row the deviations of the good parts that lie suspiciously far from the others."""
    if not (table := model.held_out_table()):
        return {}
    rows = columnar.positions(embeddings.images.digests("id"), table[0])
    deviations = inspection.deviations(rule, table[1][:, -1])
    is_far = (rows >= 0) & embeddings.images.where("label", rule.normal)[rows]
    is_far &= deviations > inspection.DOUBTFUL
    return dict(zip(rows[is_far].tolist(), deviations[is_far].tolist(), strict=True))


def _answers_by_patches(model: Model, embeddings: Embeddings) -> dict[int, Probabilities]:
    """Returns by row the model's held-out probabilities if it has a patch head, else nothing."""
    solved = model.card.training.solved_head
    used = {head.name for head in (solved and solved.tried) or () if head.is_used}
    if used <= set(LINEAR_HEADS) or model.classes != embeddings.dataset.classes:
        return {}
    ids, answers = embeddings.images.digests("id"), model.held_out
    rows = columnar.positions(ids, columnar.parse_ids(list(answers))).tolist()
    return {row: answer for row, answer in zip(rows, answers.values(), strict=True) if row >= 0}


def _outlier_scores(embeddings: Embeddings) -> Scores:
    """Returns each image's outlier score, in robust standard deviations of its log distance.

    Each half of the images is scored by an out-of-distribution model fitted to the other half.
    """
    vectors, scores = embeddings.vectors, np.empty(len(embeddings.vectors))
    for half in (0, 1):
        distance_model = out_of_distribution.DistanceModel.fit(vectors[1 - half :: 2])
        rows = np.arange(half, len(vectors), 2)
        distances = np.concatenate(
            [distance_model.distances(vectors[some]) for some in chunks(rows)]
        )
        beyond = np.log(distances + 1e-6) - np.median(np.log(distances + 1e-6))
        scores[rows] = 0.6745 * beyond / (np.median(np.abs(beyond)) + 1e-6)
    return scores


def _images(audit: Audit, rows: Rows | Sequence[int]) -> list[Example]:
    return list(audit.embeddings.images.take(np.array(rows, np.int64)))


def _copies(audit: Audit, most: int) -> list[tuple[Example, Example]]:
    sides = list(audit.copies)[:most], list(audit.copies.values())[:most]
    return list(zip(*(_images(audit, rows) for rows in sides), strict=True))


def as_result(run: Run, audit: Audit, model: Model) -> AuditResult:
    """Returns the audit as the record that `shardline audit` prints."""
    suspects, outliers = audit.suspects[:_LISTED], audit.outliers[:_LISTED]
    return AuditResult(
        **dict(audit.summary()),
        model=model.id,
        dataset=audit.embeddings.dataset.id,
        suspects=[
            Suspect(
                path=image.path,
                label=image.label,
                suggested=audit.suggestions[row],
                score=round(audit.doubt[row], 6),
                likely=bool(audit.is_likely_wrong[row]),
                split=image.split,
            )
            for row, image in zip(suspects, _images(audit, suspects), strict=True)
        ],
        outliers=[
            Outlier(path=image.path, label=image.label, score=round(score, 2), split=image.split)
            for score, image in zip(
                audit.strangeness[outliers], _images(audit, outliers), strict=True
            )
        ],
        copies=[
            Copy(path=copy.path, split=copy.split, original=first.path, original_split=first.split)
            for copy, first in _copies(audit, _LISTED)
        ],
        report=run.file("audit.html"),
        table=run.file("audit.csv"),
    )


def copies_in_test(audit: Audit) -> list[tuple[Example, Example]]:
    """Returns each test image that is a copy of one in another split, with that original."""
    pairs = _copies(audit, len(audit.copies))
    return [(copy, original) for copy, original in pairs if copy.split == "test"]


def as_page(audit: Audit, found: AuditResult, model: Model) -> bytes:
    """Renders the audit as a self-contained HTML page."""
    dataset = audit.embeddings.dataset
    ranked = audit.suspects[:_LISTED]
    places = np.argsort(~audit.is_likely_wrong[ranked], kind="stable")[:_SHOWN_SUSPECTS]
    suspects = _images(audit, ranked[places])
    outliers, copies = _images(audit, audit.outliers[:_SHOWN_OTHERS]), _copies(audit, _SHOWN_OTHERS)
    shown = {image.id for images in (suspects, outliers, *copies) for image in images}
    return pages.render(
        "audit.html",
        result=found,
        model=model,
        dataset=dataset,
        suspects=[(image, found.suspects[at]) for image, at in zip(suspects, places, strict=True)],
        outliers=outliers,
        copies=copies,
        thumbnails=stored_images.thumbnails(dataset, audit.embeddings.images.with_ids(shown)),
    )


def as_table(audit: Audit) -> bytes:
    """Returns the audit as CSV: a row for each file of each image, the most doubtful first."""
    index, images = audit.embeddings.dataset.index(), audit.embeddings.images
    files = index.take(index.where("outcome", "written", "duplicate"))
    rows = columnar.positions(images.digests("id"), files.digests("id"))
    order = np.argsort(-audit.doubt[rows], kind="stable")
    originals = {copy.id: first.path for copy, first in _copies(audit, len(audit.copies))}
    outliers = set(audit.outliers.tolist())

    def lines() -> Iterator[tuple[object, ...]]:
        for file, row in zip(files.take(order), rows[order].tolist(), strict=True):
            yield (
                *(file.path, file.listed_as or file.path, file.row or None, file.split, file.label),
                *(audit.suggestions.get(row), round(audit.doubt[row], 6)),
                *(int(audit.is_likely_wrong[row]), round(audit.strangeness[row], 2)),
                *(
                    int(row in outliers),
                    originals.get(file.id),
                    audit.embeddings.dataset.manifest.base,
                ),
            )

    return spreadsheet.encode(_COLUMNS, lines())
