"""Scores every image: is its label wrong, is it unlike the rest, is it a copy?"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardline.auditing import copies
from shardline.auditing.embeddings import Embeddings, chunks
from shardline.auditing.probe import Probe, learning_curve
from shardline.models import novelty
from shardline.records.audits import AuditSummary, CurvePoint
from shardline.sources.columnar import Mask, Rows

Scores = npt.NDArray[np.float64]

FEWEST_IMAGES = 20
_LIKELY_SCORE, _LIKELY_CONFIDENCE = 0.9, 0.75
_OUTLYING = 3.5
"""Robust standard deviations, as Iglewicz and Hoaglin advise."""


@dataclass(frozen=True)
class Audit:
    """Each array has a value for each row of the embeddings."""

    embeddings: Embeddings
    doubt: Scores
    """From 0 to 1: how little the other images bear out its label."""
    suggestions: dict[int, str]
    """By row, where they would give it another."""
    is_likely_wrong: Mask
    strangeness: Scores
    copies: dict[int, int]
    learning_curve: list[CurvePoint]

    @property
    def suspects(self) -> Rows:
        """The rows that have a suggestion, the likeliest first."""
        rows = np.array(list(self.suggestions), np.int64)
        return rows[np.argsort(-self.doubt[rows], kind="stable")]

    @property
    def outliers(self) -> Rows:
        """The strangest first."""
        return np.argsort(-self.strangeness)[: int((self.strangeness > _OUTLYING).sum())]

    def originals(self) -> dict[str, str]:
        """`copies`, by id. A look-alike with another label gives away no answer, and is none."""
        labels = self.embeddings.images.coded("label").codes
        alike = {row: other for row, other in self.copies.items() if labels[row] == labels[other]}
        return copies.by_id(alike, self.embeddings, self.embeddings)

    def summary(self) -> AuditSummary:
        """In counts."""
        return AuditSummary(
            images=len(self.doubt),
            likely_wrong=int(self.is_likely_wrong.sum()),
            outlier_count=len(self.outliers),
            copy_count=len(self.copies),
            learning_curve=self.learning_curve,
        )


def of(embeddings: Embeddings, is_frozen: bool) -> Audit:
    """`is_frozen` if the features have learnt nothing from these images."""
    dataset, probe = embeddings.dataset, Probe(embeddings)
    task, classes = dataset.task, np.array(dataset.classes, object)
    chance, confidence = np.empty((2, len(embeddings.images)))
    suggestions = {}
    for rows in chunks(np.arange(len(chance))):
        probabilities, given = probe.probabilities(rows), probe.marks(rows)
        chance[rows] = task.chance(probabilities, given)
        confidence[rows], decided = task.confidence(probabilities), task.decided(probabilities)
        for at in np.flatnonzero((decided != given).any(1)):
            suggestions[int(rows[at])] = task.label_of(classes[decided[at]].tolist())

    # A rare label is never likely, even where it is right, so it is doubted less.
    labels = embeddings.images.coded("label").codes
    frequency = np.bincount(labels) / np.bincount(labels).max()
    doubt = 1 - np.minimum(1, chance / np.sqrt(frequency[labels]))
    is_likely_wrong = (doubt > _LIKELY_SCORE) & (confidence > _LIKELY_CONFIDENCE)
    return Audit(
        embeddings,
        doubt,
        suggestions,
        is_likely_wrong,
        _strangeness(embeddings),
        copies.across_splits(embeddings),
        learning_curve(embeddings, probe) if is_frozen else [],
    )


def _strangeness(embeddings: Embeddings) -> Scores:
    """Each half of the images is measured against the other."""
    vectors, scores = embeddings.vectors, np.empty(len(embeddings.vectors))
    for half in (0, 1):
        spread, rows = novelty.Spread.fit(vectors[1 - half :: 2]), np.arange(half, len(vectors), 2)
        distances = np.concatenate([spread.distances(vectors[some]) for some in chunks(rows)])
        beyond = np.log(distances + 1e-6) - np.median(np.log(distances + 1e-6))
        scores[rows] = 0.6745 * beyond / (np.median(np.abs(beyond)) + 1e-6)
    return scores
