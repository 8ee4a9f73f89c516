"""The solved head, fine-tuning from it, and the backbone's pass."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import shardline
from shardline import Classifier, tasks
from shardline.exports import converting
from shardline.heads import linear
from shardline.heads.ensemble import Ensemble
from shardline.heads.linear import Solver, problem_for
from shardline.heads.loss import Loss
from shardline.inference.extractor import Extractor
from shardline.nn import backbones, losses, networks
from shardline.records.models import ResizeMode
from shardline.settings import Model
from shardline.training.step import Objective, Step
from shardline.training.tensorflow_engine import StrategyDevices
from tests import helpers

PLAIN, ONE_DEVICE = Loss(tasks.SINGLE_LABEL), tf.distribute.get_strategy()


def blobs(count, width=40, signal=0.3):
    """Five classes, in features that are correlated and differ in scale and offset."""
    rng = np.random.default_rng(0)
    centres, mixing = signal * rng.normal(size=(5, width)), np.eye(width) + 0.2
    scales = rng.uniform(0.1, 30, width)
    labels = rng.integers(0, 5, count)
    return np.float32(
        (centres[labels] + rng.normal(size=(count, width))) @ mixing * scales + 9
    ), labels


@pytest.mark.parametrize(
    ("count", "weights"), [(300, ()), (300, (1.0, 3.0, 0.5, 1.0, 2.0)), (9000, ())]
)
def test_the_solver_converges_to_scikit_learn_s_solution(count, weights):
    features, labels = blobs(count)
    folds, loss = np.arange(count) % 5, Loss(tasks.SINGLE_LABEL, weights)
    solution = Solver(problem_for(features, np.arange(count), labels, folds, 5), loss).fit(0.1, 4)
    scaled = StandardScaler().fit_transform(np.float64(features))
    reference = LogisticRegression(
        C=0.1, tol=1e-8, max_iter=9999, class_weight=dict(enumerate(weights))
    )
    expected = reference.fit(scaled[folds != 4], labels[folds != 4]).predict_proba(scaled)
    ours = special.softmax(solution.head.logits(features), 1)
    assert solution.iterations < 100
    assert np.abs(ours - expected).max() < 0.01


@pytest.mark.parametrize(("count", "held_out"), [(400, 400), (12_000, 2400)])
def test_its_probabilities_are_calibrated_on_images_that_it_never_saw(count, held_out):
    features, labels = blobs(count + 8000, width=200, signal=0.15)
    solved = linear.solve(
        problem_for(features, np.arange(count), labels[:count], np.arange(count) % 5, 5), PLAIN
    )
    probabilities = special.softmax(solved.head.logits(features[count:]), 1)
    accuracy = np.mean(probabilities.argmax(1) == labels[count:])
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.04)
    assert solved.summary.held_out_accuracy == pytest.approx(accuracy, abs=0.05)
    assert solved.summary.held_out == held_out


@pytest.mark.parametrize("name", ["single_label", "multi_label"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_head_s_loss_and_its_gradients_are_the_loop_s(name, smoothing):
    rng, task = np.random.default_rng(0), tasks.named(name)
    logits = tf.Variable(np.float32(rng.normal(0, 60, (50, 3))))
    labels = rng.integers(0, 2, (50, 3)) if task.is_multi_label else rng.integers(0, 3, 50)
    with tf.GradientTape() as tape:
        expected = losses.per_image(task, logits, np.int32(labels), smoothing, ())
    ours, gradients = Loss(task, (), smoothing).with_gradients(logits.numpy(), labels)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    np.testing.assert_allclose(gradients, tape.gradient(expected, logits), atol=1e-5)


def test_features_that_are_read_again_on_each_pass_give_the_same_head(monkeypatch):
    features, labels = blobs(9000)
    problem = problem_for(features, np.arange(9000), labels, np.arange(9000) % 5, 5)
    held = Solver(problem, PLAIN).fit(0.1)
    monkeypatch.setattr(linear, "_MOST_BYTES_HELD", 0)
    np.testing.assert_array_equal(Solver(problem, PLAIN).fit(0.1).head.kernel, held.head.kernel)


@pytest.mark.parametrize("count", [600, 11_000])
def test_from_an_earlier_head_it_reaches_the_same_one_sooner(count):
    features, labels = blobs(count, width=200, signal=0.15)

    def solved(images, earlier=None, labels=labels):
        rows = np.arange(images)
        return linear.solve(problem_for(features, rows, labels[rows], rows, 5), PLAIN, earlier)

    afresh, near = solved(count), solved(count, solved(count - 6).warm_start)
    misled = solved(count, solved(count, labels=np.roll(labels, 1)).warm_start)
    for other in (near, misled):
        assert other.summary.inverse_penalty == afresh.summary.inverse_penalty
        np.testing.assert_allclose(other.held_out.logits, afresh.held_out.logits, atol=0.05)
        np.testing.assert_allclose(
            other.head.logits(features), afresh.head.logits(features), atol=0.05
        )
    solver = Solver(problem_for(features, np.arange(count), labels, np.arange(count), 5), PLAIN)
    cold = solver.fit(0.01)
    assert solver.fit(0.01, start=cold.head).iterations < cold.iterations / 2


def test_the_penalty_follows_the_data():
    """A clean signal beneath a loud common noise needs large weights; pure noise needs none."""
    rng, labels = np.random.default_rng(0), np.arange(500) % 2
    hidden = (
        20 * rng.normal(size=(500, 1)) + labels[:, None] * [1, -1] + rng.normal(0, 0.5, (500, 2))
    )
    features = np.float32(np.hstack([hidden, rng.normal(size=(500, 8))]))
    solved = linear.solve(
        problem_for(features, np.arange(500), labels, np.arange(500) % 5, 2), PLAIN
    )
    assert solved.summary.inverse_penalty >= 1
    assert solved.summary.held_out_accuracy > 0.85


def backbone_of(root, result):
    model = helpers.keras_model(root, result["model"])
    return np.concatenate([array.ravel() for array in model.get_layer("backbone").get_weights()])


@pytest.mark.slow
def test_fine_tuning_that_does_not_help_leaves_the_frozen_model(root, tiny_dinov2):
    frozen = helpers.train(root, tiny_dinov2)
    assert frozen["name"] == "dinov2_small"
    assert frozen["mode"] == "frozen"
    assert frozen["embedded"] == 99
    harmful = {"train.fine_tune": True, "train.learning_rate": 0.5, "train.epochs": 1}
    tried = helpers.train(root, tiny_dinov2 | harmful)
    assert tried["mode"] == "frozen"
    assert tried["steps"] == 10
    assert tried["fine_tuning"]["kept"] is False
    ours, theirs = (helpers.keras_model(root, result["model"]) for result in (tried, frozen))
    images, _ = next(iter(shardline.load(root, "validation", 15)))
    answers = (tf.nn.softmax(model(images[:, :14, :14])) for model in (ours, theirs))
    np.testing.assert_allclose(*answers, atol=1e-3)
    assert tried["embedded"] == 0
    np.testing.assert_array_equal(backbone_of(root, tried), backbone_of(root, frozen))


@pytest.mark.slow
def test_fine_tuning_that_helps_is_kept_and_stored(tmp_path, tiny_dinov2):
    """A faint pattern in noise: a random backbone's few channels lose most of it."""
    pattern = np.tile(np.random.default_rng(999).choice([-3, 3], (7, 7, 3)), (2, 2, 1))
    for number in range(700):
        label, noise = number % 2, np.random.default_rng(number).normal(128, 25, (14, 14, 3))
        pixels = np.kron((noise + pattern * (-1) ** label).clip(0, 255), np.ones((2, 2, 1)))
        helpers.put(tmp_path / f"source/{label}/{number}.png", helpers.encode(np.uint8(pixels)))
    settings = {"data.image_size": 28, "data.validation": 0.2, "data.test": 0.15}
    settings |= {"train.fine_tune": True, "train.learning_rate": 0.001, "train.epochs": 15}
    settings |= {"train.batch_size": 32}
    ended = helpers.run(
        tmp_path / "source", tmp_path / "new", tiny_dinov2 | settings | {"train.augment": "none"}
    )
    tuning = ended["training"]["fine_tuning"]
    assert ended["training"]["mode"] == "fine_tune"
    assert tuning["kept"]
    images, labels = next(iter(shardline.load(tmp_path / "new", "validation", 700)))
    stored = helpers.keras_model(tmp_path / "new")
    assert np.mean(np.argmax(stored(images), 1) == labels) == tuning["accuracy"]
    assert tuning["accuracy"] > tuning["frozen_accuracy"]


def built(tiny_dinov2, size=28, name="dinov2_small"):
    model = Model(name=name, weights=tiny_dinov2["model.weights"])
    return networks.build(model, [model.weights], size, 3, "float32")


def test_each_lower_block_learns_more_slowly(tiny_dinov2):
    network, kernel = built(tiny_dinov2), np.random.default_rng(0).normal(size=(64, 3))
    whole = networks.with_head(
        network.backbone, Ensemble(kernel, np.zeros(3), (), network.layout)
    ).whole
    loop = StrategyDevices.of(ONE_DEVICE, "cpu").compile(
        Step(whole, Objective(tasks.SINGLE_LABEL, 2, 1, 0.01, layer_decay=0.5))
    )
    kernels = [v for v in whole.trainable_variables if v.name == "kernel"]
    before, pixels = (
        [v.numpy() for v in kernels],
        np.random.default_rng(0).uniform(0, 255, (2, 28, 28, 3)),
    )
    loop.train(iter(tf.data.Dataset.from_tensors((pixels, [0, 1]))), 1)
    # Adam's first step moves a weight by its rate.
    moved = [
        round(float(np.abs(v.numpy() - b).max()) / 0.01, 2)
        for v, b in zip(kernels, before, strict=True)
    ]
    assert moved == [0.25, *[0.5] * 6, *[1] * 7]
    assert backbones.depth_from_top(keras.Sequential([keras.layers.Dense(1)])) == {}


@pytest.mark.parametrize("size", [8, 50, 56])
def test_a_transformer_takes_any_image_size(tiny_dinov2, size):
    network = built(tiny_dinov2, size, "hf://facebook/dinov2-small")
    features = network.layout.split(network.backbone(np.zeros((1, size, size, 3))).numpy())
    assert list(features) == ["pooled", "earlier_blocks", "patches"]
    assert features["pooled"].shape == (1, 64)


def test_the_extractor_gives_the_network_s_features(tiny_dinov2):
    backbone = (network := built(tiny_dinov2)).backbone
    pixels = np.random.default_rng(0).integers(0, 256, (4, 28, 28, 3), np.uint8)
    converted, view = converting.backbone_to_litert(backbone), ResizeMode(view="whole", side=28)
    extractor = Extractor(converted, view, network.layout)
    features = [extractor(helpers.encode(image)) for image in pixels]
    np.testing.assert_allclose(features, backbone(np.float32(pixels)), atol=2e-3)


@pytest.mark.slow
def test_the_same_images_give_the_same_model_whether_they_came_at_once_or_not(
    tmp_path, tiny_dinov2
):
    source = helpers.make_source(tmp_path / "source", 30)
    helpers.run(source, tmp_path / "in turn", tiny_dinov2)
    helpers.make_source(source, 40)
    files, answers = [str(file) for file in sorted(source.glob("*/1?.*"))], []
    for root in (tmp_path / "in turn", tmp_path / "at once"):
        model = helpers.run(source, root, tiny_dinov2)["training"]["model"]
        answers.append(Classifier.load(root, model).predict(files, top_k=3))
    for in_turn, at_once in zip(*answers, strict=True):
        assert (in_turn.label, in_turn.needs_review) == (at_once.label, at_once.needs_review)
        assert in_turn.probability == pytest.approx(at_once.probability, abs=1e-4)
