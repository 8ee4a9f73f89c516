"""A model is a backbone and a head, and a root stores a frozen backbone once."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from shardline import Classifier, ShardlineError
from shardline.registry import models
from shardline.settings import Retention
from shardline.steps import maintaining
from tests import helpers


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory, tiny_dinov2):
    folder = tmp_path_factory.mktemp("frozen")
    for each in (40, 42):
        source = helpers.make_source(folder / "source", each)
        assert helpers.run(source, folder / "root", tiny_dinov2)["status"] == "promoted"
    return folder


@pytest.fixture
def root(two_runs, tmp_path):
    return shutil.copytree(two_runs / "root", tmp_path / "root")


def size(paths):
    return sum(path.stat().st_size for path in paths if path.is_file())


def test_a_second_run_stores_no_second_backbone(root):
    (backbone,) = (root / "backbones").iterdir()
    first, second = (root / "models").iterdir()
    for model in (first, second):
        assert size(model.rglob("*")) < (backbone / "backbone.tflite").stat().st_size / 2


def test_pruning_keeps_a_backbone_while_any_model_has_it(two_runs, root):
    at_once = Retention(days=0, predecessors=0)
    removed = maintaining.prune(str(root), at_once).removed
    assert len(removed["models"]) == 1
    assert removed["backbones"] == []
    assert maintaining.verify(str(root)).ok

    helpers.run(two_runs / "source", root, helpers.TRAINED | {"retention.auto": False})
    assert maintaining.prune(str(root), at_once).removed["backbones"] == removed["models"]


def test_a_damaged_backbone_is_never_served_or_reused(two_runs, root, tiny_dinov2):
    next(root.glob("backbones/*/backbone.tflite")).write_bytes(b"junk")
    with pytest.raises(ShardlineError, match=r"backbone\.tflite fails its checksum"):
        Classifier.load(root)
    assert maintaining.repair(str(root)).ok
    assert helpers.run(two_runs / "source", root, tiny_dinov2)["status"] == "promoted"
    assert Classifier.load(root).predict(two_runs / "source/red/0.png")[0].label == "red"


@pytest.mark.slow
def test_one_command_makes_the_saved_model_and_the_keras_file(root):
    photo = helpers.picture(0, helpers.COLOURS["red"], size=(18, 18))
    (expected,) = Classifier.load(root).predict(photo)
    paths, model = helpers.cli_json("export", "--root", root), models.load(str(root))
    assert paths["saved_model"] == model.path("saved_model/1")

    signatures = tf.saved_model.load(paths["saved_model"]).signatures
    serve = signatures["serving_default"]
    assert all(len(spec.shape) == 1 for spec in signatures["top_label"].structured_outputs.values())
    served = serve(image_bytes=tf.constant([photo]))["probabilities"]
    assert np.max(served) == pytest.approx(expected.probability, abs=1e-3)
    side = model.card.resize_mode.side
    logits = keras.saving.load_model(paths["keras"])(np.full((1, side, side, 3), (200.0, 40, 40)))
    assert model.classes[np.argmax(logits)] == "red"
    assert maintaining.verify(str(root)).ok


def test_a_warm_start_reads_the_shared_backbone(two_runs, root, tiny_dinov2):
    parent = models.load(str(root))
    child = helpers.train(root, tiny_dinov2 | {"train.warm_start": True})
    assert child["parent"] == parent.id
    assert models.load(str(root)).card.backbone_crc32c == parent.card.backbone_crc32c


@pytest.mark.slow
def test_a_network_that_litert_cannot_run_is_stored_as_a_saved_model(source, tmp_path, capsys):
    settings = {"model.name": "user_models:beyond_litert", "train.epochs": 8}
    training = helpers.run(source, tmp_path / "new", settings)["training"]
    assert "will need TensorFlow" in capsys.readouterr().err
    assert training["saved_model"].endswith("saved_model/1")
    assert Classifier.load(tmp_path / "new").predict(source / "red/0.png")[0].label == "red"
