"""Out-of-fold probabilities for every image, from ridge regression on its features.

One pass over the features fits all folds, so its cost grows only as the images do.
"""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
from scipy import linalg, optimize

from shardline.auditing.embeddings import Embeddings, chunks
from shardline.datasets import folds
from shardline.records.audits import CurvePoint
from shardline.registry.features import Vectors
from shardline.sources.columnar import Rows
from shardline.tasks.task import Marks, Probabilities

_FOLDS = 10
_PENALTY = 2.5
"""Per feature. So strong a one keeps a wrong label from teaching the probe to agree with it."""
_CLASS_SLOPE_PENALTY, _OFFSET_PENALTY = 50.0, 0.1
_SAMPLE_CELLS, _SAMPLE_IMAGES = 1_000_000, (2_000, 20_000)
_CURVE_SHARES = (8, 4, 2)
_FEWEST_FOR_A_POINT = 25


class Probe:
    """With `one_in`, it learns from only that share of the groups."""

    def __init__(self, embeddings: Embeddings, one_in: int = 1) -> None:
        self._embeddings, dataset = embeddings, embeddings.dataset
        self._task, self._classes = dataset.task, len(dataset.classes)
        self._targets = dataset.targets(embeddings.images)
        draws, self._folds = np.divmod(folds.lots(embeddings.images), _FOLDS)
        learnt_from = np.flatnonzero(draws % one_in == 0)
        self.images = len(learnt_from)
        size = int(np.clip(_SAMPLE_CELLS // self._classes, *_SAMPLE_IMAGES))
        self.sample = np.arange(min(size, len(self._folds)))
        self._weights = list(self._fitted(learnt_from))
        self._slopes, self._offsets = self._calibration()

    def marks(self, rows: Rows) -> Marks:
        """The labels as they were given."""
        return self._task.marks(self._targets[rows], self._classes)

    def probabilities(self, rows: Rows) -> Probabilities:
        """Each from the fold that did not see it, nor its group."""
        return self._task.probabilities(self._scores(rows) * self._slopes + self._offsets)

    def _inputs(self, rows: Rows) -> Vectors:
        standardised = self._embeddings.standardised(self._embeddings.vectors[rows])
        return np.pad(standardised, [(0, 0), (0, 1)], constant_values=1)

    def _fitted(self, rows: Rows) -> Iterator[Vectors]:
        width = self._embeddings.vectors.shape[1]
        squares = np.zeros((_FOLDS, width + 1, width + 1), np.float32)
        products = np.zeros((_FOLDS, width + 1, self._classes), np.float32)
        for fold in range(_FOLDS):
            for some in chunks(rows[self._folds[rows] == fold]):
                inputs = self._inputs(some)
                squares[fold] += inputs.T @ inputs
                products[fold] += inputs.T @ self.marks(some).astype(np.float32)
        penalised = squares.sum(0, float) + np.diag([*[_PENALTY * width] * width, 1])
        for own_squares, own_products in zip(squares, products, strict=True):
            factor = linalg.cho_factor(penalised - own_squares, check_finite=False)
            yield linalg.cho_solve(factor, products.sum(0) - own_products).astype(np.float32)

    def _scores(self, rows: Rows) -> Vectors:
        scores = np.empty((len(rows), self._classes), np.float32)
        for fold, weights in enumerate(self._weights):
            is_its = self._folds[rows] == fold
            scores[is_its] = self._inputs(rows[is_its]) @ weights
        return scores

    def _calibration(self) -> tuple[Vectors, Vectors]:
        """A slope and an offset for each class, since ridge regression slights the rare ones."""
        scores, marks = self._scores(self.sample), self.marks(self.sample)
        mean, spread = scores.mean(0), scores.std(0) + 1e-6
        standardised = (scores - mean) / spread.astype(float)

        def loss(point: npt.NDArray[np.float64]) -> tuple[float, npt.NDArray[np.float64]]:
            shared, (own, offsets) = point[0], point[1:].reshape(2, -1)
            probabilities = self._task.probabilities(standardised * shared * (1 + own) + offsets)
            errors = probabilities - marks
            by_slope = (errors * standardised).sum(0)
            pulls = np.r_[0, _CLASS_SLOPE_PENALTY * own, _OFFSET_PENALTY * offsets]
            gradient = np.r_[by_slope @ (1 + own), shared * by_slope, errors.sum(0)] + pulls
            return self._task.surprise(probabilities, marks) + pulls @ point / 2, gradient

        start = np.r_[1.0, np.zeros(2 * self._classes)]
        # A fold that has much of a class leaves the others less, which a negative slope would use.
        bounds = [(0, None), *[(-1, None)] * self._classes, *[(None, None)] * self._classes]
        options = {"maxiter": 60, "ftol": 1e-6}
        point = optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).x
        own, offsets = point[1:].reshape(2, -1)
        slopes = point[0] * (1 + own) / spread
        return slopes.astype(np.float32), (offsets - mean * slopes).astype(np.float32)


def learning_curve(embeddings: Embeddings, whole: Probe) -> list[CurvePoint]:
    """With an eighth, a quarter, a half and all of the images, each scored on the same ones."""
    task, truth = embeddings.dataset.task, whole.marks(whole.sample)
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
