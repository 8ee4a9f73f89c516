"""The audit's linear probe is a ridge regression, however few or many the images are."""

import numpy as np
import pytest

from shardline.datasets import dataset as datasets
from shardline.evaluation import audit
from shardline.evaluation.embeddings import Embeddings
from tests import helpers


@pytest.mark.parametrize("width", [3, 300])
def test_each_fold_is_scored_by_a_ridge_regression_on_the_others(source, root, width):
    helpers.shard(source, root)
    dataset = datasets.load(str(root))
    images = dataset.images("train", "validation", "test").by_id()
    assert 3 < len(images) < 300, "one width needs the dual problem, and the other does not"
    vectors = np.float32(np.random.default_rng(0).normal(2, 3, (len(images), width)))
    embeddings, rows = Embeddings(dataset, images, vectors, "key"), np.arange(len(images))
    probe = audit.Probe(embeddings)
    inputs = np.c_[embeddings.standardised(vectors), np.ones(len(images))]
    penalties = np.diag([*[audit._PENALTY * width] * width, 1])
    for fold in set(probe._folds.tolist()):
        is_own = probe._folds == fold
        others, targets = inputs[~is_own], probe.multi_hot(rows[~is_own])
        weights = np.linalg.solve(others.T @ others + penalties, others.T @ targets)
        np.testing.assert_allclose(probe._scores(rows[is_own]), inputs[is_own] @ weights, atol=1e-4)
