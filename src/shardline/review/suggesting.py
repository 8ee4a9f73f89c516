"""Suggests labels before any model is trained: from the class names, and from the labels so far."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardline import tasks
from shardline.heads import class_names, linear, names_prior
from shardline.heads.class_names import NamesHead
from shardline.heads.loss import Loss
from shardline.records.features import POOLED, TEXT_ALIGNED, FeatureLayout
from shardline.registry.features import Vectors, moments
from shardline.review.similarity import unit
from shardline.table.columnar import Rows

_FEWEST_EXAMPLES = 3
"""A class with fewer labels borrows the images that fit its name best, for the suggestions only."""
_MOST_EXAMPLES = 2000
_IMAGES_PER_GROUP, _MOST_GROUPS, _MOST_CLUSTERED = 25, 20, 5000


class Suggestion(NamedTuple):
    """A suggested class and its probability; or, where nothing suggests one, a group."""

    label: str | None
    confidence: float
    group: str


class Suggester:
    """Keeps the embeddings of a project's images, and fits a linear head to their labels."""

    def __init__(
        self, layout: FeatureLayout, classes: Sequence[str], head: NamesHead | None
    ) -> None:
        """`head` gives a logit for each of `classes`, if their names mean something."""
        self._layout, self._classes, self._head = layout, list(classes), head
        self.ids: list[str] = []
        self._batches: list[dict[str, Vectors]] = []
        self._k_means: Any = None

    def add(self, ids: Sequence[str], vectors: Vectors) -> None:
        """Takes in some more images' features."""
        features = self._layout.split(vectors)
        kept = {POOLED, TEXT_ALIGNED} & features.keys()
        self._batches.append({name: features[name].copy() for name in kept})
        self.ids += ids

    def _feature(self, name: str) -> Vectors:
        if len(self._batches) > 1:
            names = self._batches[0]
            self._batches = [{n: np.concatenate([b[n] for b in self._batches]) for n in names}]
        return self._batches[0][name]

    @cached_property
    def _moments(self) -> tuple[Vectors, Vectors]:
        return moments(self._feature(POOLED)[:_MOST_CLUSTERED])

    def standardised(self, rows: list[int] | slice) -> Vectors:
        """Returns the embeddings at these places in `ids`, standardised and of unit length."""
        mean, std = self._moments
        return unit((self._feature(POOLED)[rows] - mean) / std)

    def suggest(self, labels: Mapping[str, str]) -> dict[str, Suggestion]:
        """Returns a suggestion for every image, by id, given the classes of some."""
        known = {row: labels[id] for row, id in enumerate(self.ids) if id in labels}
        if self._head:
            by_names = self._head.logits(self._feature(TEXT_ALIGNED))
            by_names = tasks.SINGLE_LABEL.probabilities(by_names + class_names.offsets(by_names))
            classes, probabilities = self._classes, by_names
            if known and (fitted := self._fit(self._with_borrowed(known, by_names))):
                classes, probabilities = fitted
            groups = np.full(len(self.ids), -1)
        else:
            # A group that has no label yet may be a class that nobody has named.
            groups = self._cluster()
            classes, probabilities = self._fit(known) or (
                [],
                np.zeros((len(groups), 1), np.float32),
            )
            groups = np.where(np.isin(groups, groups[list(known)]) & bool(classes), -1, groups)
        return {
            id: Suggestion(classes[row.argmax()], float(row.max()), "")
            if group < 0
            else Suggestion(None, 0, f"Group {group + 1}")
            for id, row, group in zip(self.ids, probabilities, groups.tolist(), strict=True)
        }

    def _with_borrowed(self, known: dict[int, str], by_names: Vectors) -> dict[int, str]:
        """Adds examples for the classes with too few labels, or those would never be suggested."""
        examples, given = dict(known), list(known.values())
        for number, name in enumerate(self._classes):
            rows = np.flatnonzero(by_names.argmax(1) == number)
            surest = [row for row in rows[np.argsort(-by_names[rows, number])] if row not in known]
            examples |= dict.fromkeys(surest[: max(0, _FEWEST_EXAMPLES - given.count(name))], name)
        return examples

    def _fit(self, examples: dict[int, str]) -> tuple[list[str], Vectors] | None:
        """Returns the examples' classes and each image's probabilities; None for one class."""
        if len(classes := sorted(set(examples.values()))) < 2:
            return None
        rows: Rows = np.array(sorted(examples, key=self.ids.__getitem__)[:_MOST_EXAMPLES])
        targets = np.array([classes.index(examples[row]) for row in rows.tolist()])
        folds = np.argsort(np.argsort(targets, stable=True))  # Each class is spread over the folds.
        pooled, loss = self._feature(POOLED), Loss(tasks.SINGLE_LABEL)
        problem = linear.problem_for(pooled, rows, targets, folds, len(classes))
        solved = linear.solve(problem, loss)
        if not self._head:
            return classes, loss.task.probabilities(solved.head.logits(pooled))
        # A class that a reviewer has added has no text, and gets the mean of the others'.
        texts, aligned = self._head.texts(), self._feature(TEXT_ALIGNED)
        by_name = dict(zip(self._classes, texts, strict=True))
        texts = np.stack([by_name.get(name, texts.mean(0)) for name in classes])
        layout = FeatureLayout(shapes={POOLED: pooled.shape[1:], TEXT_ALIGNED: aligned.shape[1:]})
        head = names_prior.with_names(solved, problem, texts, aligned.__getitem__, loss).head
        logits = replace(head, layout=layout).logits(np.hstack([pooled, aligned]))
        return classes, loss.task.probabilities(logits)

    def _cluster(self) -> Rows:
        """Returns a group's number for each image. The groups are found once, and then stay."""
        from sklearn.cluster import KMeans

        vectors = self.standardised(slice(None))
        if not self._k_means:
            count = min(_MOST_GROUPS, max(2, len(vectors) // _IMAGES_PER_GROUP), len(vectors))
            sample = vectors[np.argsort(self.ids)[:_MOST_CLUSTERED]]
            with warnings.catch_warnings(action="ignore"):  # Some clusters may stay empty.
                self._k_means = KMeans(count, n_init=1, random_state=0).fit(sample)
        return np.asarray(self._k_means.predict(vectors))
