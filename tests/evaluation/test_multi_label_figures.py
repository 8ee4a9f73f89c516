"""The figures for several labels per image, against scikit-learn's and Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk

from shardline import tasks
from shardline.nn import losses
from shardline.table.examples import Example
from shardline.tasks.answers import PADDING, Answers

CLASSES = ["a", "b", "c"]
TASK = tasks.named("multi_label")


def truth_of(rng, count):
    truth = np.int8(rng.random((count, 3)) < [0.5, 0.3, 0.2])
    truth[0] = 1
    return truth


def noisy(rng, truth, signal):
    return np.float32(special.expit(signal * (2 * truth - 1) + rng.normal(size=truth.shape)))


def answered(truth, probabilities):
    images = (
        Example(str(n), str(n), TASK.label_of(np.array(CLASSES)[row > 0].tolist()))
        for n, row in enumerate(truth)
    )
    return Answers(TASK.answers(zip(images, probabilities, strict=True), CLASSES), CLASSES)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 4))
def test_the_metrics_are_scikit_learn_s_also_with_ties(seed, count, digits):
    rng = np.random.default_rng(seed)
    probabilities = noisy(rng, truth := truth_of(rng, count), 1).round(digits)
    figures = TASK.metrics(answered(truth, probabilities), CLASSES)
    assert figures.score == pytest.approx(sk.average_precision_score(truth, probabilities))
    assert figures.accuracy == pytest.approx(sk.accuracy_score(truth, probabilities >= 0.5))
    assert figures.macro_f1 == pytest.approx(
        sk.f1_score(truth, probabilities >= 0.5, average="macro")
    )


def test_the_loss_is_keras_s_and_padding_adds_nothing():
    rng = np.random.default_rng(0)
    logits, truth = np.float32(rng.normal(size=(6, 3))), np.int32(truth_of(rng, 6))
    expected = (
        3 * keras.losses.binary_crossentropy(truth, logits, True, label_smoothing=0.2).numpy()
    )
    truth[-1], expected[-1] = PADDING, 0
    np.testing.assert_allclose(
        losses.per_image(TASK, tf.constant(logits), tf.constant(truth), 0.2, ()), expected, 1e-5
    )
    assert not losses.is_right(TASK, tf.constant(logits), tf.constant(truth))[-1]


def test_each_threshold_has_the_best_f1_on_the_held_out_images():
    rng = np.random.default_rng(0)
    probabilities = noisy(rng, truth := truth_of(rng, 400), 1)
    thresholds = TASK.fitted_thresholds(special.logit(probabilities), truth)
    for column, wanted, threshold in zip(probabilities.T, truth.T, thresholds, strict=True):
        precision, recall, _ = sk.precision_recall_curve(wanted, column)
        best = np.nanmax(2 * precision * recall / (precision + recall))
        assert sk.f1_score(wanted, column >= threshold) == pytest.approx(best)
    assert TASK.fitted_thresholds(special.logit(probabilities[:6]), truth[:6]) == [0.5] * 3


def test_the_tests_rarely_see_a_difference_that_is_not_there_and_do_see_one_that_is():
    def alarms(our_signal):
        drops = beat_guessing = 0
        for rng in map(np.random.default_rng, range(60)):
            truth = truth_of(rng, 80)
            ours, theirs = (answered(truth, noisy(rng, truth, s)) for s in (our_signal, 0.8))
            overall = TASK.paired(ours, theirs).overall
            drops += overall.p_value_of_drop < 0.05
            beat_guessing += TASK.guessing(ours).chance_of(overall.challenger) < 0.05
        return drops, beat_guessing

    (false_drops, good_ones), (true_drops, blind_ones) = alarms(0.8), alarms(0)
    assert max(false_drops, blind_ones) <= 7
    assert min(good_ones, true_drops) >= 57
