"""Shardline from Python, as a notebook or a script uses it."""

import base64
import gzip
import io
import pickle
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shardline
from shardline.imaging import resizing
from shardline.nn import crops
from shardline.records.models import ResizeMode
from tests import helpers
from tests.helpers import COLOURS, picture


def test_run_and_shard_are_quiet_and_typed_and_raise_our_errors(source, promoted, root, capfd):
    sharded = shardline.shard(source, root.with_name("new"), {"data": {"image_size": 8}})
    assert isinstance(sharded, shardline.ShardResult)
    assert sharded.classes == list(COLOURS)
    assert sharded.counts.written == 120
    with pytest.raises(shardline.InputError, match="does not exist"):
        shardline.shard(source / "nowhere", root)
    with pytest.raises(shardline.InputError, match="Did you mean"):
        shardline.run(source, root, {"train.epoch": 1})
    assert capfd.readouterr() == ("", "")

    given = helpers.SMALL | {"train.epochs": 12, "data.validation": 0.2}
    ended = shardline.run(promoted.with_name("source"), root=root, settings=given, verbose=True)
    assert isinstance(ended, shardline.RunSummary)
    assert ended.status == "unchanged"
    assert ended.evaluation.accuracy == 1
    assert "Nothing changed" in capfd.readouterr().err


def test_every_form_of_an_image_gets_the_same_answer_and_a_bad_one_its_error(promoted, photos):
    classifier, data = shardline.Classifier.load(promoted), photos[2].read_bytes()
    image = Image.open(io.BytesIO(data))
    forms = [photos[2], str(photos[2]), data, image, np.asarray(image), image.convert("RGBA")]
    forms += [np.float32(image), np.asarray(image) / 255, np.transpose(image, (2, 0, 1)) / 255]
    bad = [b"junk", "missing.png", np.asarray(image) / 127.5 - 1, None]
    answers = classifier.predict([*forms, *bad], top_k=2)
    assert {(a.label, a.probability, len(a.top)) for a in answers[:9]} == {
        ("red", answers[0].probability, 2)
    }
    assert [a.source for a in answers[1:3]] == [str(photos[2]), "#2"]
    assert ["do not normalise" in a.error for a in answers[9:]] == [
        False,
        False,
        True,
        False,
    ]
    assert [a.label for a in classifier.predict(photos[0].parent)] == classifier.classes
    assert len(classifier.predict(image)) == len(classifier.predict(np.asarray(image))) == 1
    assert classifier.embed(np.stack([image] * 3)).shape == (3, 128)
    with pytest.raises(shardline.InputError, match="#1: not an image"):
        classifier.embed([data, b"junk"])


def test_predictions_become_a_table_in_pandas_and_in_a_notebook(promoted, photos):
    classifier = shardline.Classifier.load(promoted)
    answers = classifier.predict([*photos, "<b>.png"], top_k=2)
    frame = answers.to_pandas()
    assert list(frame.label[:3]) == list(COLOURS)
    assert list(frame.probability_2[:3]) == [a.top[1].probability for a in answers[:3]]
    assert list(frame.error.notna()) == [False, False, False, True]
    assert "<td>green</td>" in answers._repr_html_()
    assert "<td>&lt;b&gt;.png</td>" in answers._repr_html_()
    assert helpers.decode(classifier.explain(photos[0])[0]._repr_png_()).ndim == 3


def test_a_table_in_memory_is_a_source(source, tmp_path, monkeypatch):
    monkeypatch.chdir(source)
    root = tmp_path / "new"
    files = sorted(file.relative_to(source) for file in source.glob("*/*"))
    frame = pd.DataFrame({"file": files, "label": [file.parent.name for file in files]})
    ended = shardline.run(frame, root, helpers.SMALL | helpers.QUICK)
    assert ended.dataset.counts.written == 120
    assert "<td>green</td>" in ended._repr_html_()
    in_arrow = pa.table({"image": [f.read_bytes() for f in files], "label": frame.label})
    assert shardline.shard(in_arrow, root, helpers.SMALL).decoded == 0
    with pytest.raises(shardline.InputError, match="neither a path nor a table"):
        shardline.shard(7, root)


FORMS = {
    "an open file": io.BytesIO,
    "a memoryview": memoryview,
    "a row of bytes": lambda data: np.frombuffer(data, np.uint8),
    "a column of bytes": lambda data: np.frombuffer(data, np.uint8)[:, None],
    "an array of files": lambda data: np.array([data], object),
    "a column of Arrow's": lambda data: pa.array([data]),
    "base64": lambda data: base64.b64encode(data).decode(),
    "base64 in lines": base64.encodebytes,
    "a data URL": lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_programs_pass_it_is_one_image(promoted, photos, form):
    classifier = shardline.Classifier.load(promoted)
    (answer,) = classifier.predict(FORMS[form](photos[2].read_bytes()))
    assert answer == classifier.predict(photos[2])[0].replace(source="#0")


def test_what_is_no_image_gets_one_short_error_that_names_the_cause(promoted, photos):
    classifier, data = shardline.Classifier.load(promoted), photos[2].read_bytes()
    twelve_bits = helpers.decode(data).astype(np.uint16) * 16
    with open(photos[2], "rb") as whole, open(photos[2]) as text:
        assert classifier.predict(whole)[0].source == str(photos[2])
        causes = [
            (text, '"rb"'),
            (whole, "empty file"),
            (gzip.compress(data), "gzip"),
            (base64.b64encode(bytes(9000)).decode(), "no image in base64"),
            ("http://127.0.0.1/a.png", "never fetched"),
            (helpers.decode(data).tolist(), "int64 of shape"),
            ({"bytes": data}, "expected a path"),
            (cv2.imencode(".png", twelve_bits)[1], "uses 12 bits"),
            (twelve_bits[..., 0], "uses 12 bits"),
        ]
        for image, cause in causes:
            (answer,) = classifier.predict(image)
            assert cause in answer.error
            assert len(answer.source + answer.error) < 400
    assert (
        classifier.predict(cv2.imencode(".png", twelve_bits[..., ::-1] * 16)[1])[0].label == "red"
    )


def test_a_pillow_image_keeps_its_orientation(promoted):
    upright = Image.open(io.BytesIO(picture(0, size=(30, 16))))
    turned = helpers.oriented(upright, 6, "PNG")
    plain, *others = shardline.Classifier.load(promoted).embed(
        [upright, turned, Image.open(io.BytesIO(turned))]
    )
    np.testing.assert_array_equal(others, [plain, plain])


def test_predicting_and_reading_the_shards_import_no_tensorflow_and_print_nothing(promoted, photos):
    script = """
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = sys.modules["apache_beam"] = None
import shardline
print(shardline.Classifier.load(sys.argv[1]).predict(sys.argv[2])[0].label)
print(shardline.ImageDataset(sys.argv[1])[0][0].mode)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, promoted, photos[1]], capture_output=True, text=True
    )
    assert done.stdout == "green\nRGB\n"
    assert done.stderr == ""


def test_a_dataset_by_number_holds_what_the_shards_hold(promoted):
    images = pickle.loads(pickle.dumps(shardline.ImageDataset(promoted, "test")))
    records = helpers.records(promoted, "test")
    assert [label for _, label in images] == [record.labels[0] for record in records]
    np.testing.assert_array_equal(images[-1][0], helpers.decode(records[-1].encoded))


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from(["centre", "whole"]),
    st.sampled_from(["PNG", "JPEG"]),
    st.sampled_from([1, 3]),
)
def test_the_model_s_input_is_the_same_without_tensorflow(shape, view, format, bands):
    pixels = np.random.default_rng(shape).integers(0, 256, (*shape, bands), np.uint8)
    stored = helpers.encode(pixels if bands == 3 else pixels[..., 0], format)
    frame = ResizeMode(view=view, side=28, is_sharp=view == "whole" and bands == 3)
    apart = (
        resizing.model_input(stored, frame).astype(int)
        - crops.model_input(crops.decode(stored), frame).numpy()
    )
    assert np.abs(apart).max() <= 1  # An exact half may be rounded either way.
    assert np.abs(apart).mean() < 0.2
