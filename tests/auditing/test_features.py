"""The audit's parts, on generated features whose truth is known."""

import dataclasses

import numpy as np
import pytest

from shardline import tasks
from shardline.datasets.dataset import Dataset
from shardline.evaluation import audit as audits
from shardline.evaluation import copies
from shardline.evaluation.embeddings import Embeddings
from shardline.evaluation.neighbours import Neighbours
from shardline.imaging import likeness
from shardline.records.datasets import Manifest
from shardline.table.columnar import Coded
from shardline.table.examples import Example, Examples
from tests.helpers import picture

CLASSES = list("abcd")


def embedded(vectors, labels, task="single_label", groups=None, root="", key="key"):
    groups = [""] * len(labels) if groups is None else groups
    rows = (
        Example(f"{n}.png", f"{n + 1:032x}", label, str(group), "train")
        for n, (label, group) in enumerate(zip(labels, groups, strict=True))
    )
    dataset = Dataset(str(root), Manifest.model_construct(task=task, classes=CLASSES))
    return Embeddings(dataset, Examples.collect(rows), np.float32(vectors), key)


@pytest.mark.parametrize("name", ["single_label", "multi_label"])
@pytest.mark.parametrize("seed", range(3))
def test_changed_labels_are_ranked_first_and_given_back(name, seed):
    rng, task = np.random.default_rng(seed), tasks.named(name)
    truth = np.eye(4, dtype=bool)[rng.choice(4, 600, p=[0.6, 0.2, 0.15, 0.05])]
    if name == "multi_label":
        truth |= rng.random((600, 4)) < 0.2
    given = truth.copy()
    if name == "multi_label":
        given[np.arange(20), rng.integers(4, size=20)] ^= True
    else:
        given[:20] = np.roll(truth[:20], 1, axis=1)
    true, written = (
        [task.label_of(np.array(CLASSES)[m].tolist()) for m in t] for t in (truth, given)
    )
    vectors = truth @ rng.normal(0, 2, (4, 48)) + rng.normal(size=(600, 48))
    found = audits.examine(embedded(vectors, written, name), is_frozen=True)
    assert set(found.suspects[:20]) == set(range(20))
    assert [found.suggestions[row] for row in range(20)] == true[:20]
    assert not found.is_likely_wrong[20:].any()


def test_no_image_vouches_for_itself_or_its_group():
    rng = np.random.default_rng(0)
    vectors, labels = rng.normal(size=(60, 256)).repeat(5, 0), rng.choice(CLASSES, 60).repeat(5)
    leaky, honest = (
        audits.examine(embedded(vectors, labels, groups=groups), is_frozen=True)
        for groups in (None, np.arange(60).repeat(5))
    )
    assert (leaky.learning_curve[-1].score > 0.9) == 1
    assert (honest.learning_curve[-1].score < 0.45) == 1
    assert not honest.is_likely_wrong.any()


@pytest.mark.parametrize(("signal", "rises"), [(0.1, True), (1.0, False)])
def test_the_learning_curve_rises_only_while_images_are_scarce(signal, rises):
    rng = np.random.default_rng(0)
    numbers = rng.integers(4, size=800)
    vectors = rng.normal(0, signal, (4, 256))[numbers] + rng.normal(size=(800, 256))
    half, whole = audits.examine(
        embedded(vectors, np.array(CLASSES)[numbers]), True
    ).learning_curve[-2:]
    assert whole.images == 800
    assert (whole.score - half.score > whole.margin) == rises


def test_an_earlier_curve_stands_only_while_the_images_and_their_score_are_about_the_same():
    rng = np.random.default_rng(0)
    numbers = rng.integers(4, size=900)
    vectors = rng.normal(0, 1, (4, 64))[numbers] + rng.normal(size=(900, 64))
    labels = np.array(CLASSES)[numbers]

    def curve(count, labels, earlier=()):
        images = embedded(vectors[:count], labels[:count])
        return audits.examine(images, True, earlier_curve=earlier).learning_curve

    first = curve(800, labels)
    assert curve(820, labels, first) == first
    assert curve(900, labels, first)[-1].images == 900
    relabelled = np.concatenate([np.roll(labels[:40], 1), labels[40:]])
    assert curve(800, relabelled, first) == curve(800, relabelled) != first


def with_duplicates(count):
    """The first hundred are near-duplicates of those in the returned rows."""
    rng = np.random.default_rng(count)
    vectors = rng.normal(size=(40, 24))[rng.integers(40, size=count)]
    vectors = vectors + rng.normal(0, 0.7, vectors.shape)
    duplicates = rng.choice(np.arange(100, count), 100, replace=False)
    vectors[:100] = vectors[duplicates] + rng.normal(0, 0.05, (100, 24))
    return vectors, duplicates


@pytest.mark.parametrize("count", [300, 21_000])
def test_a_near_duplicate_is_found_among_few_images_and_among_many(count, tmp_path):
    vectors, duplicates = with_duplicates(count)
    known = embedded(vectors, ["a"] * count, root=tmp_path)
    among, asked = Neighbours(known), (known, np.arange(100), np.arange(100, count), 8)
    rows, distances = among.nearest(*asked)
    assert rows[:, 0].tolist() == duplicates.tolist()
    assert (np.diff(distances) >= 0).all()
    assert np.isclose(distances, among.exactly(*asked).distances, atol=1e-5).mean() > 0.95
    assert among.added == (count if count > 20_000 else 0)
    assert not list(tmp_path.iterdir())


def test_the_index_is_kept_and_a_run_adds_only_its_new_images(tmp_path):
    vectors, duplicates = with_duplicates(21_500)

    def audit(rows, key="key"):
        whole = embedded(vectors, ["a"] * len(vectors), root=tmp_path, key=key)
        known = dataclasses.replace(
            whole, images=whole.images.take(rows), vectors=whole.vectors[rows]
        )
        among = Neighbours(known, is_kept=True)
        found = among.nearest(known, np.arange(100), np.arange(100, len(rows)), 8).rows[:, 0]
        assert ((rows[found] == duplicates) == np.isin(duplicates, rows)).all()
        return among.added

    every = np.arange(21_500)
    assert audit(np.setdiff1d(every, duplicates[:30])) == 21_470
    assert audit(np.setdiff1d(every, duplicates[50:])) == 30
    assert audit(every) == 0
    assert audit(every, "another backbone") == 21_500
    (file,) = tmp_path.glob("cache/*")
    file.write_bytes(file.read_bytes()[:-9])
    assert audit(every, "another backbone") == 21_500


def test_a_later_run_proposes_the_duplicates_that_a_first_would(tmp_path):
    vectors, duplicates = with_duplicates(21_500)
    whole = embedded(vectors, ["a"] * len(vectors), root=tmp_path)
    hashed = whole.images.with_column("phash", np.ones(len(vectors), np.int64))

    def audit(missing, tested):
        rows = np.setdiff1d(np.arange(len(vectors)), missing)
        splits = Coded(np.isin(rows, tested).astype(int), ["train", "test"])
        images = hashed.take(rows).with_column("split", splits)
        known = dataclasses.replace(whole, images=images, vectors=whole.vectors[rows])
        pairs = {(rows[a], rows[b]) for a, b in copies.proposed_across_splits(known)}
        assert all(a in tested and b not in tested for a, b in pairs)
        return [number for number in range(100) if (number, duplicates[number]) in pairs]

    assert audit(duplicates[:10], range(90)) == list(range(10, 90))
    assert audit(duplicates[20:30], range(100)) == [*range(20), *range(30, 100)]
    assert audit([], [*range(100), *duplicates[:5]]) == list(range(5, 100))


@pytest.mark.parametrize("seed", range(8))
def test_a_part_of_a_picture_is_its_copy_and_another_picture_is_not(seed):
    whole, other = (likeness.grey(picture((seed, n), size=(112, 90))) for n in range(2))
    top, left = np.random.default_rng(seed).integers(0, 20, 2)
    part = whole[top : top + 66, left : left + 85][:, :: (-1) ** seed]
    assert likeness.is_copy(part, whole)
    assert likeness.is_copy(whole, part)
    assert not likeness.is_copy(part, other)
    assert not likeness.is_copy(np.full_like(part, 9), np.full_like(whole, 9))
