"""Properties of the anomaly score, and of the score for a kind of image that was never seen."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline.inference import out_of_distribution
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records.thresholds import Inspection
from shardline.review import new_classes, similarity
from shardline.tasks import SINGLE_LABEL, inspection

CLASSES = ["crack", "good", "rust"]


@given(st.integers(0, 1000), st.floats(0.1, 10), st.sampled_from([1.0, 10.0]))
def test_a_part_is_labelled_good_below_the_threshold_and_by_the_head_above(seed, threshold, weight):
    rng = np.random.default_rng(seed)
    rule = Inspection(
        normal="good",
        knows_defects=True,
        centre=-1,
        scale=0.1,
        head_weight=weight,
        false_rejects=0.05,
        threshold=threshold,
    )
    head = SINGLE_LABEL.probabilities(np.float32(rng.normal(0, 3, (50, 3))))
    distances = np.float32(np.exp(rng.normal(-1, 0.3, 50)))
    final, scores = inspection.apply(rule, CLASSES, head, distances)
    assert (final.argmax(1) == np.where(scores < threshold, 1, head.argmax(1))).all()
    assert final.sum(1) == pytest.approx(1, abs=1e-5)
    assert (inspection.apply(rule, CLASSES, head, 2 * distances)[1] > scores).all()


def kinds(rng, centres, each=60):
    """Images that vary much in a few directions, as with lighting, and little in all others."""
    labels = rng.permutation(np.repeat(np.arange(len(centres)), each))
    noise = rng.normal(0, 1, (len(labels), 200)) * np.r_[[20] * 5, [1] * 195]
    return np.float32(centres[labels] + noise), labels


@pytest.mark.parametrize("seed", range(3))
def test_a_new_kind_between_the_classes_is_unfamiliar(seed):
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 1.5, (5, 200))
    model = DistanceModel.fit(*kinds(rng, centres))
    model = DistanceModel.decode(
        model.with_angle_scale(held_out := kinds(rng, centres)[0]).encode()
    )
    limit = out_of_distribution.limit(model.distances(held_out))
    new = kinds(rng, centres[:3].mean(0, keepdims=True))[0]
    assert (model.distances(new) > limit).mean() > 0.9
    assert (model.distances(kinds(rng, centres)[0]) > limit).mean() < 0.1
    in_keras = model.distances(keras.ops.convert_to_tensor(new), keras.ops)
    assert np.asarray(in_keras) == pytest.approx(model.distances(new), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_images_that_resemble_each_other_and_no_class_are_grouped(seed):
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 1, (5, 64))

    def around(numbers):
        return similarity.unit(centres[numbers] + rng.normal(0, 0.7, (len(numbers), 64)))

    labelled = around([0, 1, 2] * 50)
    strays = similarity.unit(rng.normal(0, 1, (20, 64)))
    unfamiliar = np.concatenate([around([3] * 12 + [4] * 8 + [0] * 10), strays])
    found = new_classes.groups(unfamiliar, (unfamiliar @ labelled.T).max(1))
    assert [rows[rows < 30].tolist() for rows in found] == [[*range(12)], [*range(12, 20)]]
    assert sum(map(len, found)) <= 22, "hardly a stray image joins them"
