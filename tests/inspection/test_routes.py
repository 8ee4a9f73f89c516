"""Every way to run a model gives the same anomaly score, label and reason."""

import csv
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from shardline import Classifier
from shardline.registry import models
from shardline.steps import exporting
from tests import helpers
from tests.inspection.parts import SPOTS, add, held_up
from tests.review.test_capture import ask
from tests.serving.server import serving
from tests.serving.test_export import EXAMPLE, require_same_in_opencv_4


@pytest.fixture
def files(tmp_path):
    return [f for kind in ("good", *SPOTS) for f in add(tmp_path / "new", kind, range(700, 704))]


def same_as(expected, rows):
    assert [(r["label"], r["reason"] or None) for r in rows] == [
        (a.label, a.reason) for a in expected
    ]
    scores = [float(row["anomaly_score"]) for row in rows]
    assert scores == pytest.approx([answer.anomaly_score for answer in expected], abs=0.05)
    return True


def test_the_server_and_its_captures(line, files):
    _, root, _ = line
    expected = Classifier.load(root).predict(files)
    with serving("--root", root, "--capture") as client:
        assert same_as(expected, [ask(client, file.read_bytes()) for file in files])
        outputs = client.get("/v2/models/classifier").json()["outputs"]
        assert "anomaly_score" in [output["name"] for output in outputs]
    assert len(list(root.glob("review/captured/*.png"))) >= sum(held_up(expected)) >= 12


def test_bulk_prediction(first_day, files, tmp_path):
    root = f"{first_day[0]}/root"
    expected = Classifier.load(root).predict(files)
    for option in ("csv", "parquet"):
        helpers.cli("predict", *files, "--root", root, f"--{option}", tmp_path / option)
    assert same_as(expected, list(csv.DictReader((tmp_path / "csv").read_text().splitlines())))
    assert same_as(expected, pq.read_table(tmp_path / "parquet").to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["good parts alone", "with defects", "from scratch"])
def test_the_exports(line, files, tmp_path, model):
    source, root, run = line
    if model != "good parts alone":
        add(source / "train/rust", "rust", range(20))
        scratch = {"model.name": "convnet", "model.weights": "auto", "data.validation": 0.3}
        run(scratch if model == "from scratch" else {})
    id = models.load(str(root)).id
    expected = Classifier.load(root, id).predict(files)
    for format in ("litert", "onnx"):
        file = exporting.export(str(root), str(tmp_path / format), format, id, bits=32).path
        answers = Classifier.load(file).predict(files)
        assert same_as(expected, [{"reason": None} | answer.model_dump() for answer in answers])
    require_same_in_opencv_4(file)
    printed = subprocess.check_output([sys.executable, EXAMPLE, tmp_path / "litert", *files])
    assert [(a["labels"], a["needs_review"]) for a in map(json.loads, printed.splitlines())] == [
        ([answer.label], answer.needs_review) for answer in expected
    ]
    served = helpers.serve(root, files)
    assert same_as(
        expected, [{name: served[name][at] for name in served} for at in range(len(files))]
    )
