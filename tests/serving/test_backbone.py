"""The ways in which a backbone runs: in 8 bits, under TensorFlow, and with no TensorFlow at all."""

import weakref

import keras
import numpy as np
import pytest

from shardline import Classifier, tasks
from shardline.exports import converting, keras_model
from shardline.heads.ensemble import Ensemble
from shardline.inference import eight_bits
from shardline.inference.extractor import Extractor
from shardline.inference.out_of_distribution import DistanceModel
from shardline.inference.runtimes import LiteModel
from shardline.recipes import hardware
from shardline.records.datasets import Preprocessing
from shardline.records.features import POOLED_ONLY
from shardline.records.models import Description, ResizeMode
from shardline.records.thresholds import Coverage, Review
from shardline.registry import models
from shardline.serving import loading
from shardline.settings import Data, Settings
from shardline.steps import drifting, evaluating, reviewing
from shardline.training import precision
from tests import helpers
from tests.tiny_dinov2 import write_tiny_dinov2

VIEW = ResizeMode(view="whole", side=8)


@pytest.fixture(scope="module")
def extractor():
    keras.utils.set_random_seed(1)
    pixels = keras.Input((8, 8, 3))
    hidden = keras.layers.Conv2D(64, 3, activation="relu")(pixels / 128 - 1)
    hidden = keras.layers.Conv2D(64, 3, activation="relu")(hidden)
    hidden = keras.layers.Conv2D(128, 3, groups=2, padding="same")(hidden)
    features = keras.layers.Dense(64)(keras.layers.Flatten()(hidden))
    return Extractor(
        converting.backbone_to_litert(keras.Model(pixels, features)), VIEW, POOLED_ONLY
    )


def noise(count, std=60):
    rng = np.random.default_rng(0)
    shared = rng.uniform(60, 190, (8, 8, 3))
    images = shared + rng.normal(0, std, (count, 8, 8, 3))
    return [helpers.encode(np.uint8(image.clip(0, 255))) for image in images]


def make_fast(monkeypatch, *runtimes):
    """Takes this processor for one that is quick in these runtimes. Any can compute in them."""
    monkeypatch.setattr(eight_bits, "_FLAGS", {runtime: {"fpu", "fp"} for runtime in runtimes})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fast", "contrast", "is_allowed"),
    [("LiteRT", 25, True), ("ONNX Runtime", 25, True), ("LiteRT", 1, False)],
)
def test_eight_bits_are_used_unless_they_change_the_answers(
    tmp_path, monkeypatch, fast, contrast, is_allowed
):
    """The classes differ in the brightness of one corner of a shared, busy picture."""
    make_fast(monkeypatch, fast)
    (weights := tmp_path / "weights").mkdir()
    rng = np.random.default_rng(0)
    shared = rng.integers(40, 200, (28, 28, 3))

    def picture(label):
        pixels = shared + rng.normal(0, contrast, shared.shape)
        pixels[:7, :7] += label * contrast * 2
        return helpers.encode(np.uint8(pixels.round().clip(0, 255)))

    for number in range(220):  # Hardly more than the fewest that get 8 bits.
        helpers.put(tmp_path / f"own/{number % 2}/{number}.png", picture(number % 2))
    write_tiny_dinov2(weights, width=192)
    settings = {"model.name": "auto", "model.weights": str(weights), "data.image_size": 28}
    helpers.shard(tmp_path / "own", root := tmp_path / "own-root", settings | {"data.test": 0.02})
    trained = helpers.train(root, settings)
    assert trained.get("in_eight_bits", False) == is_allowed
    if is_allowed:
        assert trained["backbone_runtime"] == fast
        runtime, fresh = loading.for_model(models.load(str(root))), list(map(picture, [0.5] * 150))
        exact = list(runtime.from_features(np.stack(list(map(runtime.features, fresh)))))
        quick = list(map(runtime.answer, fresh))
        assert [(p.argmax(), r) for p, r, _ in quick] == [(p.argmax(), r) for p, r, _ in exact]
        assert any(not np.allclose(a[0], b[0], 0, 1e-5) for a, b in zip(quick, exact, strict=True))
        explained = [runtime.with_evidence(stored)[0] for stored in fresh]
        assert [(p.argmax(), r) for p, r, _ in explained] == [(p.argmax(), r) for p, r, _ in exact]

        helpers.cli("promote", trained["model"], "--root", root)
        new = [helpers.put(tmp_path / f"new/{n}.png", picture(n % 2)) for n in range(60)]
        in_float = root / "features" / models.load(str(root)).card.features
        evaluating.evaluate(helpers.start(root, "evaluate", settings=settings))
        before = helpers.contents(in_float)
        assert not drifting.drift(helpers.start(root, "drift"), [str(tmp_path / "new")]).drifted
        assert reviewing.similar(
            str(root), [str(new[0])], str(tmp_path / "new"), None, 3, Settings()
        )
        assert helpers.contents(in_float) == before, "both compare 8-bit features with their like"

        # A machine that is quick only in the other runtime mixes none of that one's features in.
        make_fast(monkeypatch, *{"LiteRT", "ONNX Runtime"} - {fast})
        moved = LiteModel(runtime.description, runtime.extractor, runtime.files)
        assert moved.as_trained() is moved
        np.testing.assert_allclose(moved.answer(fresh[0])[0], exact[0][0], atol=1e-5)
        for number in range(220, 230):
            helpers.put(tmp_path / f"own/{number % 2}/{number}.png", picture(number % 2))
        helpers.shard(tmp_path / "own", root, settings | {"data.test": 0.02})
        later = helpers.train(root, settings | {"beam.runner": "DirectRunner"})
        assert (later["backbone_runtime"], later["in_eight_bits"]) == (fast, True)
        assert 0 < later["embedded"] <= 10


@pytest.mark.parametrize(
    ("flags", "runtimes"),
    [
        ("avx fma", []),
        ("avx2 fma", ["ONNX Runtime"]),
        ("avx2 avx_vnni", ["LiteRT", "ONNX Runtime"]),
        ("fp asimddp", ["LiteRT"]),
    ],
)
def test_the_processor_s_features_decide(tmp_path, flags, runtimes):
    helpers.put(tmp_path / "proc/cpuinfo", f"flags : {flags}\n".encode())
    assert eight_bits.fast_runtimes(tmp_path) == runtimes


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_close_calls_are_made_in_float_so_labels_and_reviews_are_float_s(
    extractor, monkeypatch, task
):
    make_fast(monkeypatch, "LiteRT")
    quantised = extractor.in_eight_bits("LiteRT")
    assert len(quantised.content) < len(extractor.content) / 2
    images = noise(1500)
    rows = np.stack(list(map(extractor, images)))
    kernel = np.float32(np.random.default_rng(0).normal(0, 0.5, (64, 3)) / rows.std(0)[:, None])
    head = Ensemble(kernel, -rows.mean(0) @ kernel)
    described = Description(
        model="m",
        task=task,
        classes=["a", "b", "c"],
        thresholds=None,
        preprocessing=Preprocessing.from_settings(Data()),
        resize_mode=VIEW,
        least_confidence=0.8,
        most_distance=None,
    )
    exact, quick = (
        LiteModel(about, extractor, {models.HEAD_WEIGHTS_FILE: head.encode()})
        for about in (described, described.replace(suits_eight_bits=True))
    )

    def verdicts(outputs):
        return [(exact.task.decided(p[None]).tolist(), review) for p, review, _ in outputs]

    expected, answers = list(map(exact.answer, images)), list(map(quick.answer, images))
    unchecked = exact.from_features(np.stack(list(map(quantised, images))))
    assert verdicts(answers) == verdicts(expected) != verdicts(unchecked)
    in_float = sum(np.array_equal(a[0], b[0]) for a, b in zip(answers, expected, strict=True))
    assert 0 < in_float < 0.7 * len(images)

    unsure = LiteModel(quick.description.replace(close_calls=0.9), extractor, quick.files)
    assert all(np.array_equal(unsure.answer(i)[0], exact.answer(i)[0]) for i in images[:100])
    assert unsure.as_trained().extractor is quantised

    fresh = Extractor(extractor.content, VIEW, POOLED_ONLY)
    as_trained = LiteModel(quick.description, fresh, quick.files).as_trained()
    assert verdicts(as_trained.from_features(rows)) == verdicts(expected)
    assert not fresh._quantised, "cached features need only the head"
    np.testing.assert_array_equal(as_trained.features(images[0]), quantised(images[0]))
    in_float = weakref.ref(fresh)
    del fresh
    assert in_float() is None, "the float32 weights are freed"


@pytest.mark.parametrize(
    ("task", "images", "expected"),
    [("single_label", 40, 0.15), ("multi_label", 40, 1.8), ("single_label", 39, 0.5)],
)
def test_the_error_to_allow_for_is_that_which_the_probabilities_feel(task, images, expected):
    """A softmax feels only that the changes are 0.2 apart. A small sample is not trusted."""
    precise = np.float32(np.random.default_rng(0).normal(0, 1, (images, 3)))
    rounded = precise.copy()
    rounded[0] += [1.0, 1.1, 1.2]
    head = Ensemble(np.eye(3, dtype=np.float32), np.zeros(3, np.float32))
    error = precision.measured_error(
        tasks.named(task), head, DistanceModel.fit(precise), precise, rounded, POOLED_ONLY
    )
    assert error.logit == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("threshold", "share"), [(None, 0.1), (0.0, 0.1), (0.99, 0.3)])
def test_close_calls_are_those_near_a_tie_or_the_threshold(threshold, share):
    counts = {1.0: 50, 0.995: 70, 0.9: 90, 0.6: 100}
    curve = [Coverage(confidence=c, answered=n, right=n) for c, n in counts.items()]
    review = Review(precision=0.95, least_confidence=threshold, most_distance=None, held_out=curve)
    assert review.close_calls(0.5) == share


def test_the_backbone_for_a_gpu_answers_as_litert_does(source, root, tiny_dinov2, monkeypatch):
    """On the CPU, since nothing here has a GPU."""
    model = models.load(str(root), helpers.train(root, tiny_dinov2)["model"])
    stored, usual = (source / "red/2.png").read_bytes(), loading.for_model(model)
    network = keras_model.under_tensorflow(model)
    extractor = Extractor(
        usual.extractor.content, model.card.resize_mode, model.card.layout, network
    )
    ours, theirs = (
        runtime.with_evidence(stored)
        for runtime in (LiteModel(model.description, extractor, usual.files), usual)
    )
    np.testing.assert_allclose(ours[0].probabilities, theirs[0].probabilities, atol=1e-3)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-2)

    del usual
    monkeypatch.setattr(hardware.glob, "glob", lambda _: ["a driver that TensorFlow cannot use"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert hardware.gpus()
    assert Classifier.from_model(model).predict(stored)[0].label == "red"


@pytest.mark.slow
def test_a_later_run_imports_no_tensorflow_and_outlasts_a_damaged_memory(tmp_path, tiny_dinov2):
    source, root = helpers.make_source(tmp_path / "own"), tmp_path / "own-root"

    def run(number):
        helpers.make_source(source, 1, start=100 + number)
        flags = helpers.flags(helpers.SMALL | tiny_dinov2)
        ended = helpers.cli_json("run", source, "--root", root, *flags, env=helpers.IMPORTS)
        assert ended["status"] == "promoted"
        log = (root / ended["log"]).read_text()
        return "tensorflow" in helpers.imported(log), ended["training"]["embedded"], log

    assert run(0)[0]
    has_imported, embedded, log = run(1)
    assert not has_imported
    assert 0 < embedded <= 3
    lines = [line for line in log.splitlines() if not line.startswith("import time")]
    assert len(lines) < 40
    assert any(line.endswith("== evaluate") for line in lines)
    memory = root / "cache/heads"
    memory.write_bytes(memory.read_bytes()[:-100])
    assert not run(2)[0]
