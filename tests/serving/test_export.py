"""Exports, each under its own runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import shardline
from shardline.registry import models
from shardline.steps import exporting
from tests import helpers
from tests.helpers import COLOURS, put

EXAMPLE = Path(__file__).parents[2] / "examples/run_export.py"
ALONE = """
import runpy, sys
sys.modules["tensorflow"] = sys.modules["shardline"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("name", "format", "bits"), [("a.tflite", "litert", 8), ("a.onnx", "onnx", 32)]
)
def test_a_file_answers_as_the_root_does_and_needs_no_tensorflow_or_shardline(
    promoted, photos, tmp_path, name, format, bits
):
    result = exporting.export(str(promoted), str(tmp_path / "out" / name), format)
    tested = shardline.info(promoted)["splits"]["test"]
    assert result.bits == bits
    assert result.agreement == 1
    assert result.count == tested
    weights = Path(models.load(str(promoted)).find(models.BACKBONE_FILE)).stat().st_size
    assert Path(result.path).stat().st_size == result.bytes < weights * (0.4 if bits == 8 else 1.3)

    noise = np.random.default_rng(0).choice(np.uint8([0, 255]), (16, 16, 3))
    files = [*photos, put(tmp_path / "noise.png", helpers.encode(noise))]
    ours, theirs = (
        shardline.Classifier.load(path).predict(files) for path in (promoted, result.path)
    )
    assert [a.reason for a in theirs] == [a.reason for a in ours]
    assert ours[-1].reason == "unlike the training images"
    assert [a.probability for a in theirs[:3]] == pytest.approx(
        [a.probability for a in ours[:3]], abs=0.01
    )
    printed = subprocess.check_output([sys.executable, "-c", ALONE, EXAMPLE, result.path, *files])
    answers = list(map(json.loads, printed.splitlines()))
    assert [answer["labels"] for answer in answers[:3]] == [[name] for name in COLOURS]
    assert [answer["needs_review"] for answer in answers] == [a.needs_review for a in ours]


IN_MEDIAPIPE = """
import json, sys
import mediapipe
from mediapipe.tasks.python import vision
classifier = vision.ImageClassifier.create_from_model_path(sys.argv[1])
for path in sys.argv[2:]:
    first = classifier.classify(mediapipe.Image.create_from_file(path)).classifications[0]
    print(json.dumps([first.categories[0].category_name, first.categories[0].score]))
"""


def mediapipe_python():
    """Returns the Python that has MediaPipe, or skips the test."""
    python = Path(__file__).parents[2] / "build/mediapipe/bin/python"
    if not python.exists():
        pytest.skip("MediaPipe is not installed; run `make mediapipe`")
    return python


IN_OPENCV = """
import json, sys, cv2, numpy
assert cv2.__version__.startswith("4.")
network = cv2.dnn.readNetFromONNX(sys.argv[1])
network.setInput(numpy.load(sys.argv[2]))
print(json.dumps([output.ravel().tolist() for output in network.forward(sys.argv[3:])]))
"""


def require_same_in_opencv_4(path):
    """MediaPipe's environment has OpenCV 4, and ours has 5."""
    session = onnxruntime.InferenceSession(path)
    shape, names = session.get_inputs()[0].shape[1:], [one.name for one in session.get_outputs()]
    np.save(
        file := f"{path}.npy", np.float32(np.random.default_rng(0).integers(0, 256, (1, *shape)))
    )
    printed = subprocess.check_output([mediapipe_python(), "-c", IN_OPENCV, path, file, *names])
    expected = session.run(names, {"pixels": np.load(file)})
    for theirs, ours in zip(json.loads(printed), expected, strict=True):
        np.testing.assert_allclose(theirs, ours.ravel(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("bits", [8, 32])
def test_mediapipe_s_image_classifier_gives_our_labels(promoted, photos, tmp_path, bits):
    python = mediapipe_python()
    path = exporting.export(str(promoted), str(tmp_path / "a.tflite"), "litert", bits=bits).path
    printed = subprocess.check_output([python, "-c", IN_MEDIAPIPE, path, *photos])
    theirs, ours = (
        map(json.loads, printed.splitlines()),
        shardline.Classifier.load(path).predict(photos),
    )
    assert list(theirs) == [[a.label, pytest.approx(a.probability, abs=0.02)] for a in ours]


def test_a_saved_model_goes_only_to_a_free_place(promoted, photos, tmp_path):
    command = ["export", "--root", promoted, "--format", "saved_model", "-o", tmp_path / "saved"]
    assert helpers.cli_json(*command)["agreement"] == 1
    assert (tmp_path / "saved/saved_model.pb").is_file()
    assert [a.label for a in shardline.Classifier.load(tmp_path / "saved").predict(photos)] == list(
        COLOURS
    )
    assert "is taken" in helpers.cli(*command, status=2).stderr
    with pytest.raises(shardline.InputError, match="cannot be used as a model"):
        shardline.Classifier.load(photos[0])


def test_an_unfaithful_export_fails_and_leaves_nothing_and_its_advice_works(
    promoted, root, tmp_path
):
    helpers.run(
        promoted.with_name("source"),
        root,
        {"model.name": "user_models:lopsided", "train.epochs": 8},
    )
    model, path = models.load(str(root)).id, tmp_path / "out/model.tflite"
    with pytest.raises(shardline.ShardlineError, match=r"labels only .* With --bits 32"):
        exporting.export(str(root), str(path), "litert", model, bits=8)
    assert list(path.parent.iterdir()) == []
    for bits in (32, None):
        result = exporting.export(str(root), str(path), "litert", model, bits)
        assert (result.bits, result.agreement) == (bits or 16, 1)


def test_a_transformer_with_a_solved_head_runs_under_litert_and_onnx(
    source, photos, tmp_path, tiny_dinov2
):
    helpers.run(source, root := tmp_path / "new", tiny_dinov2)
    assert models.load(str(root)).lite_files()
    exported = exporting.export(str(root), str(tmp_path / "a.onnx"), "onnx").path
    ours, theirs = (shardline.Classifier.load(path).embed(photos) for path in (root, exported))
    np.testing.assert_allclose(theirs, ours, atol=1e-3)
    require_same_in_opencv_4(exported)
