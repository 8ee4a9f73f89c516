import subprocess

import numpy as np
import pytest
import tensorflow as tf
import user_models
from hypothesis import given
from hypothesis import strategies as st

from shardline import InputError, ShardlineError, tasks
from shardline.datasets import dataset as datasets
from shardline.recipes import recipe as recipes
from shardline.records.models import Hardware
from shardline.registry import champion, models
from shardline.settings import parsing
from shardline.training.fit import Pacer
from shardline.training.step import Objective, Step
from shardline.training.tensorflow_engine import StrategyDevices
from tests import forked, helpers
from tests.helpers import LINEAR
from tests.training import probe


@pytest.mark.slow
def test_steps_per_execution_changes_neither_the_updates_nor_the_result(root, tmp_path):
    settings = {"model.name": "user_models:with_dropout", "train.epochs": 3}
    results = [
        probe.fit(root, {**settings, "train.steps_per_execution": steps}, tmp_path / str(steps))
        for steps in (1, 4, 7, 33, "auto")
    ]
    for result in results:
        assert [epoch["step"] for epoch in result["history"]] == [10, 20, 30]
        assert result["updates"] == 30
        assert result["traces"] == 1
        assert result["weights"] == results[0]["weights"]


@given(st.floats(1e-6, 2), st.floats(0, 0.05), st.integers(1, 100_000))
def test_auto_settles_within_an_epoch_and_about_half_a_second(step, overhead, per_epoch):
    pacer, chosen = Pacer("auto", per_epoch), []
    for _ in range(12):
        pacer.observe(pacer.steps, overhead + step * pacer.steps)
        chosen.append(pacer.steps)
    assert chosen[-1] == chosen[-3] <= per_epoch
    assert chosen[-1] == 1 or chosen[-1] * step < 0.8
    assert chosen[-1] == min(per_epoch, 4096) or chosen[-1] * step > 0.2


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_the_loss_is_keras_s_with_smoothing_class_weights_and_padding(kind):
    import keras

    keras.utils.set_random_seed(1)
    model, weights = user_models.linear(3, 8), (0.5, 1.0, 4.0)
    images, labels = np.random.default_rng(0).integers(0, 255, (6, 8, 8, 3)), [0, 1, 2, 2, 1, 0]
    logits, targets = model(images), np.eye(3)[labels]
    handicapped = logits - np.log(weights, dtype=np.float32)
    plain, smoothed = (
        keras.losses.categorical_crossentropy(targets, handicapped, True, smoothing).numpy()
        for smoothing in (0.0, 0.2)
    )
    devices = StrategyDevices.of(tf.distribute.get_strategy(), kind)  # "gpu" scales the loss.
    loop = devices.compile(Step(model, Objective(tasks.SINGLE_LABEL, 6, 10, 1e-4, 0, 0.2, weights)))

    def totals(steps, labels):
        return steps(iter(tf.data.Dataset.from_tensors((images, labels))), 1)

    correct = np.sum(np.argmax(logits, 1)[:4] == labels[:4])
    padded = [*labels[:4], -1, -1]
    assert totals(loop.validate, padded) == pytest.approx((plain[:4].sum(), correct, 4))
    first, second = (totals(loop.train, labels).loss for _ in range(2))
    assert first == pytest.approx(smoothed.sum(), rel=1e-5)
    assert second < first


def test_early_stopping_ends_training_and_the_best_weights_are_kept(tmp_path):
    colours = dict(zip(helpers.COLOURS, list(helpers.COLOURS.values())[::-1], strict=True))
    helpers.make_source(tmp_path / "source/train", 16)
    helpers.make_source(tmp_path / "source/validation", 4, colours)  # Learning only hurts here.
    helpers.shard(tmp_path / "source", tmp_path / "root", {"data.test": 0})
    result = helpers.train(tmp_path / "root", {**LINEAR, "train.epochs": 9, "train.patience": 2})
    assert result["best_epoch"] == 1
    assert result["epochs"] == 3
    assert result["steps"] == 18

    import keras

    import shardline

    model = models.load(str(tmp_path / "root"))
    images, labels = next(iter(shardline.load(tmp_path / "root", "validation", 12)))
    logits = keras.saving.load_model(model.path(models.KERAS_FILE))(images)
    loss = np.mean(keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True))
    assert loss == pytest.approx(model.card.history["model"][0].validation_loss, rel=1e-4)


def test_balanced_class_weights_rescue_a_rare_class(tmp_path):
    source = helpers.make_source(tmp_path / "source/train", 76, {"common": (120, 120, 120)}).parent
    helpers.make_source(source / "train", 4, {"rare": (135, 120, 105)})
    helpers.make_source(source / "test", 10, {"common": (120, 120, 120), "rare": (135, 120, 105)})
    recalls = [
        helpers.run(
            source,
            tmp_path / weights,
            {**LINEAR, "data.validation": 0, "train.epochs": 12, "train.class_weights": weights},
        )["evaluation"]["per_class"]["rare"]["recall"]
        for weights in ("none", "balanced")
    ]
    assert recalls[0] + 0.5 <= recalls[1]


@pytest.mark.slow
def test_tensorboard_reads_each_epoch_s_scalars(root):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = helpers.train(root, LINEAR)
    events = EventAccumulator(str(root / result["tensorboard"] / "model")).Reload()
    assert [event.step for event in events.Scalars("validation_accuracy")] == [10, 20, 30, 40]
    command = [
        forked.python(),
        "-m",
        "tensorboard.main",
        "--inspect",
        "--logdir",
        root / "tensorboard",
    ]
    assert "validation_accuracy" in subprocess.check_output(command, text=True)


def test_a_nan_loss_fails_the_run_and_nothing_is_promoted(source, tmp_path):
    with pytest.raises(ShardlineError, match="NaN"):
        helpers.run(source, tmp_path / "new", {"model.name": "user_models:exploding"})
    assert not (tmp_path / "new/models").exists()
    assert champion.current(str(tmp_path / "new")).model is None


@pytest.mark.parametrize("cache", ["pixels", "none"])
def test_a_manifest_that_promises_too_many_records_is_never_a_short_epoch(root, cache):
    dataset = datasets.load(str(root))
    first, *rest = dataset.shards()
    manifest = dataset.manifest.replace(shards=[first.replace(records=first.records + 3), *rest])
    datasets.stage(str(root), manifest, dataset.read_index()).commit()
    with pytest.raises(ShardlineError, match="manifest promises"):
        helpers.train(root, {**LINEAR, "train.cache": cache})


@pytest.mark.parametrize(
    ("hardware", "images", "batch", "mode"),
    [
        (Hardware(kind="cpu", replicas=1), 10**6, 32, "frozen"),
        (Hardware(kind="gpu", replicas=2), 10**6, 128, "fine_tune"),
        (Hardware(kind="tpu", replicas=8), 10**6, 1024, "fine_tune"),
        (Hardware(kind="tpu", replicas=4), 1200, 64, "fine_tune"),
    ],
)
def test_defaults_follow_the_hardware(hardware, images, batch, mode):
    planned = recipes.resolve_and_check(parsing.build({"model.name": "resnet18"}), hardware, images)
    assert planned.batch_size == batch
    assert planned.mode == mode
    base = 1e-3 if mode == "frozen" else 1e-4
    assert planned.learning_rate == pytest.approx(base * (batch / 32) ** 0.5)


@pytest.mark.parametrize(
    ("batch", "replicas", "images", "message"),
    [
        (8, 1, 5, "5 training images, fewer than one batch of 8"),
        (100, 8, 999, "nearest that does is 104"),
        (3, 8, 999, "nearest that does is 8"),
    ],
)
def test_an_impossible_batch_is_refused(batch, replicas, images, message):
    with pytest.raises(InputError, match=message):
        recipes.resolve_and_check(
            parsing.build({"model.name": "convnet", "train.batch_size": batch}),
            Hardware(kind="cpu", replicas=replicas),
            images,
        )


def test_fine_tuning_keeps_its_last_epoch_though_validation_prefers_the_first(
    tmp_path, tiny_weights
):
    colours = dict(zip(helpers.COLOURS, list(helpers.COLOURS.values())[::-1], strict=True))
    helpers.make_source(tmp_path / "source/train", 8)
    helpers.make_source(tmp_path / "source/validation", 4, colours)
    helpers.shard(tmp_path / "source", tmp_path / "root", {"data.test": 0})
    result = helpers.train(tmp_path / "root", tiny_weights | {"train.fine_tune": True})
    first, *_, last = models.load(str(tmp_path / "root")).card.history["model"]
    assert first.validation_loss < last.validation_loss
    assert result["best_epoch"] == 4
