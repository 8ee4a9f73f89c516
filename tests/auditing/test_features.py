"""The audit's parts, on generated features whose truth is known."""

import numpy as np
import pytest

from shardline import tasks
from shardline.datasets.dataset import Dataset
from shardline.evaluation import audit as audits
from shardline.evaluation import copies
from shardline.evaluation.embeddings import Embeddings
from shardline.imaging import likeness
from shardline.records.datasets import Manifest
from shardline.table.examples import Example, Examples
from tests.helpers import picture

CLASSES = list("abcd")


def embedded(vectors, labels, task="single_label", groups=None):
    groups = [""] * len(labels) if groups is None else groups
    rows = (
        Example(f"{n}.png", f"{n + 1:032x}", label, str(group), "train")
        for n, (label, group) in enumerate(zip(labels, groups, strict=True))
    )
    dataset = Dataset("", Manifest.model_construct(task=task, classes=CLASSES))
    return Embeddings(dataset, Examples.collect(rows), np.float32(vectors))


@pytest.mark.parametrize("name", ["single_label", "multi_label"])
@pytest.mark.parametrize("seed", range(3))
def test_changed_labels_are_ranked_first_and_given_back(name, seed):
    dice, task = np.random.default_rng(seed), tasks.named(name)
    truth = np.eye(4, dtype=bool)[dice.choice(4, 600, p=[0.6, 0.2, 0.15, 0.05])]
    if name == "multi_label":
        truth |= dice.random((600, 4)) < 0.2
    given = truth.copy()
    if name == "multi_label":
        given[np.arange(20), dice.integers(4, size=20)] ^= True
    else:
        given[:20] = np.roll(truth[:20], 1, axis=1)
    true, written = (
        [task.label_of(np.array(CLASSES)[m].tolist()) for m in t] for t in (truth, given)
    )
    vectors = truth @ dice.normal(0, 2, (4, 48)) + dice.normal(size=(600, 48))
    found = audits.examine(embedded(vectors, written, name), is_frozen=True)
    assert set(found.suspects[:20]) == set(range(20))
    assert [found.suggestions[row] for row in range(20)] == true[:20]
    assert not found.is_likely_wrong[20:].any()


def test_no_image_vouches_for_itself_or_its_group():
    dice = np.random.default_rng(0)
    vectors, labels = dice.normal(size=(60, 256)).repeat(5, 0), dice.choice(CLASSES, 60).repeat(5)
    leaky, honest = (
        audits.examine(embedded(vectors, labels, groups=groups), is_frozen=True)
        for groups in (None, np.arange(60).repeat(5))
    )
    assert (leaky.learning_curve[-1].score > 0.9) == 1
    assert (honest.learning_curve[-1].score < 0.45) == 1
    assert not honest.is_likely_wrong.any()


@pytest.mark.parametrize(("signal", "rises"), [(0.1, True), (1.0, False)])
def test_the_learning_curve_rises_only_while_images_are_scarce(signal, rises):
    dice = np.random.default_rng(0)
    numbers = dice.integers(4, size=800)
    vectors = dice.normal(0, signal, (4, 256))[numbers] + dice.normal(size=(800, 256))
    half, whole = audits.examine(
        embedded(vectors, np.array(CLASSES)[numbers]), True
    ).learning_curve[-2:]
    assert whole.images == 800
    assert (whole.score - half.score > whole.margin) == rises


@pytest.mark.parametrize("count", [300, 12_000])
def test_a_near_twin_is_found_among_few_images_and_among_many(count):
    dice = np.random.default_rng(count)
    vectors = dice.normal(size=(40, 24))[dice.integers(40, size=count)]
    vectors = vectors + dice.normal(0, 0.7, vectors.shape)
    twins = dice.choice(np.arange(100, count), 100, replace=False)
    vectors[:100] = vectors[twins] + dice.normal(0, 0.05, (100, 24))
    known = embedded(vectors, ["a"] * count)
    rows, distances = copies.nearest(known, np.arange(100), known, np.arange(100, count), 8)
    assert rows[:, 0].tolist() == twins.tolist()
    assert (np.diff(distances) >= 0).all()


@pytest.mark.parametrize("seed", range(8))
def test_a_part_of_a_picture_is_its_copy_and_another_picture_is_not(seed):
    whole, other = (likeness.grey(picture((seed, n), size=(112, 90))) for n in range(2))
    top, left = np.random.default_rng(seed).integers(0, 20, 2)
    part = whole[top : top + 66, left : left + 85][:, :: (-1) ** seed]
    assert likeness.is_copy(part, whole)
    assert likeness.is_copy(whole, part)
    assert not likeness.is_copy(part, other)
    assert not likeness.is_copy(np.full_like(part, 9), np.full_like(whole, 9))
