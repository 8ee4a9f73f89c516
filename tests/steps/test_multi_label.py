"""Several labels per image, from the label file to the answers."""

import csv
import itertools
import json

import numpy as np
import pytest

import shardline
from shardline import InputError
from shardline.registry import models
from shardline.steps import exporting, maintaining, predicting
from tests import helpers
from tests.evaluation.patterns import advised_settings
from tests.helpers import picture, put
from tests.serving.server import PREDICT, serving

CLASSES = ["blue", "green", "red"]
SETS = [set(names) for size in range(4) for names in itertools.combinations(CLASSES, size)]
SETTINGS = {**helpers.LINEAR, "train.epochs": 12, "data.validation": 0.2}


def label_file(folder, labels_of=lambda number, names: names):
    """An image has a colour's label if that channel is bright."""
    rows = ["file,split,labels"]
    for number in range(160):
        names = SETS[number % 8]
        colour = [200 if name in names else 50 for name in CLASSES[::-1]]
        put(folder / f"{number}.png", picture(number, colour))
        split = "test" if number < 48 else "train"
        rows.append(f'{number}.png,{split},"{sorted(labels_of(number, names))}"')
    return put(folder / "labels.csv", "\n".join(rows).encode())


@pytest.mark.slow
def test_from_the_label_file_to_predict_and_a_paired_gate(tmp_path, root):
    file = label_file(tmp_path / "source")
    first = helpers.run(file, root, SETTINGS)
    score = first["evaluation"]
    assert first["status"] == "promoted"
    assert first["dataset"]["classes"] == CLASSES
    assert score["mean_average_precision"] > 0.99 > 0.6 > score["guessing"]
    assert "mean average precision" in (root / score["report"]).read_text()
    thresholds = models.load(str(root)).card.thresholds
    assert [row["threshold"] for row in score["per_class"].values()] == pytest.approx(thresholds)
    assert 0.5 not in thresholds

    files = [tmp_path / f"source/{number}.png" for number in range(8)]
    answers = predicting.predict(str(root), list(map(str, files)))
    served = helpers.serve(root, files)
    assert [set(answer.labels) for answer in answers] == SETS
    assert [set(filter(None, names)) for names in served["labels"]] == SETS
    for names, chances in zip(served["labels"], served["probabilities"], strict=True):
        in_order = [chances[CLASSES.index(name)] for name in names if name]
        assert in_order == sorted(in_order, reverse=True)
    exported = exporting.export(str(root), str(tmp_path / "model.onnx"), "onnx").path
    assert [a.labels for a in shardline.Classifier.load(exported).predict(files)] == [
        a.labels for a in answers
    ]
    with serving("--root", root) as client:
        (row,) = client.post(PREDICT, content=files[7].read_bytes()).json()["predictions"]
    assert row["labels"] == answers[7].labels
    assert row["needs_review"] == answers[7].needs_review
    assert shardline.ImageDataset(root)[0][1].shape == (3,)
    rows = csv.DictReader((root / score["predictions"]).read_text().splitlines())
    assert {row["path"]: set(json.loads(row["predicted"])) for row in rows}["7.png"] == SETS[7]

    def careless(number, names):
        return names ^ {"green"} if number >= 48 else names

    file = label_file(tmp_path / "source", careless)
    with pytest.raises(InputError, match="changed suspiciously") as refusal:
        helpers.run(file, root, SETTINGS | {"gate.margin": 1})
    worse = helpers.run(file, root, advised_settings(refusal.value))
    (against,) = worse["evaluation"]["comparisons"]
    assert worse["status"] == "kept"
    assert worse["dataset"]["decoded"] == 0
    assert "Its average precision for 'green' fell" in worse["reason"]
    assert against["difference_interval"][1] < 0


def test_load_gives_a_mark_for_each_class_also_after_a_class_is_added_or_a_shard_repaired(
    tmp_path, root
):
    def marks():
        batches = list(shardline.load(root, "test", 20))
        images, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
        return images.mean((1, 2))[:, ::-1] > 128, labels

    helpers.shard(label_file(tmp_path / "source"), root)
    np.testing.assert_array_equal(*marks())
    with_amber = label_file(
        tmp_path / "source", lambda n, names: names | ({"amber"} if n > 150 else set())
    )
    assert helpers.shard(with_amber, root)["decoded"] == 0
    bright, labels = marks()
    np.testing.assert_array_equal(labels, np.pad(bright, [(0, 0), (1, 0)]))

    manifest = json.loads((root / helpers.shard(with_amber, root)["manifest"]).read_text())
    shard = root / manifest["shards"][0]["path"]
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-5])
    assert maintaining.repair(str(root)).ok
    assert shard.read_bytes() == whole


@pytest.mark.parametrize("weights", ["tiny_dinov2", "tiny_weights"])
def test_a_solved_head_gets_thresholds_from_held_out_images(tmp_path, root, request, weights):
    settings = {**request.getfixturevalue(weights), "data.validation": 0.2}
    result = helpers.run(
        label_file(tmp_path / "source"), root, settings | {"train.class_weights": "balanced"}
    )
    assert result["evaluation"]["mean_average_precision"] > 0.75
    assert 0.5 not in models.load(str(root)).card.thresholds


@pytest.mark.slow
def test_one_global_batch_gives_the_same_weights_on_one_and_two_replicas(tmp_path, root):
    helpers.shard(label_file(tmp_path / "source"), root)
    settings = {**helpers.LINEAR, "train.epochs": 2, "train.augment": "none"}
    one = helpers.train(root, settings)
    flags = helpers.flags(
        helpers.SMALL | settings | {"train.accelerator": "cpu", "train.replicas": 2}
    )
    two = helpers.cli_json("train", "--root", root, "--force", *flags)
    cards = [models.load(str(root), result["model"]).card for result in (one, two)]
    assert one["replicas"] == 1
    assert two["replicas"] == 2
    for key in ("loss", "validation_loss"):
        first, second = (getattr(card.history["model"][-1], key) for card in cards)
        assert first == pytest.approx(second, rel=1e-4)
