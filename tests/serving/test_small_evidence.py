"""Pictures whose label lies in one small spot: the head that finds it, its maps, and its routes."""

import base64
import io
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import shardline
from shardline import Classifier, InputError
from shardline.registry import models
from shardline.steps import explaining, exporting
from tests import helpers
from tests.serving.server import instance, serving
from tests.serving.test_export import ALONE, EXAMPLE, IN_MEDIAPIPE, mediapipe_python

pytestmark = pytest.mark.slow

WIDTH, HEIGHT = 168, 112
SPOTS = {"blue": (0, 0, 255), "red": (255, 0, 0)}
SETTINGS = {"data.image_size": 112, "data.test": 0.2}


def spotted(seed, *labels, size=(WIDTH, HEIGHT), cells=8):
    """Blotches, whose colours drown a spot's in any mean; and the middle of the last spot.

    A spot fills a cell of a grid, since a random backbone knows no part of a patch from another.
    """
    rng, cell = np.random.default_rng(seed), np.array(size) // cells
    blotches = np.uint8(rng.integers(185, 215, 3) + rng.integers(-15, 15, (3, 3, 3)))
    pixels, place = np.array(Image.fromarray(blotches).resize(size)), None
    for label in labels:
        x, y = corner = rng.integers(cells, size=2) * cell
        pixels[y : y + cell[1], x : x + cell[0]], place = SPOTS[label], corner + cell / 2
    return pixels, place


def is_near(peak, place, reach=16):
    return np.hypot(*np.subtract(peak, place)) < reach


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_dinov2):
    folder = tmp_path_factory.mktemp("spots")
    for number in range(180):
        label = ("blue", "plain", "red")[number % 3]
        pixels, _ = spotted(number, *SPOTS.keys() & {label})
        helpers.put(folder / f"source/{label}/{number}.png", helpers.encode(pixels))
    return folder, helpers.run(folder / "source", folder / "root", tiny_dinov2 | SETTINGS)


@pytest.fixture
def root(trained):
    return trained[0] / "root"


@pytest.fixture
def fresh(tmp_path):
    """Files, their labels, and where their spots are."""
    labels = ["blue", "red"] * 6
    pictures, places = zip(*(spotted(1000 + n, name) for n, name in enumerate(labels)), strict=True)
    files = [
        helpers.put(tmp_path / f"new/{n}.png", helpers.encode(p)) for n, p in enumerate(pictures)
    ]
    return files, labels, places


def test_a_head_that_sees_patches_wins_and_is_named(trained):
    ended = trained[1]
    tried = {head["name"]: head for head in ended["training"]["solved_head"]["tried"]}
    assert tried.keys() == {"linear", "blocks", "attention", "peak"}
    assert tried["attention"]["is_used"] or tried["peak"]["is_used"]
    assert ended["evaluation"]["accuracy"] > 0.95 > tried["linear"]["accuracy"]
    assert ended["evaluation"]["audit"]["likely_wrong"] == 0


def test_the_peak_is_on_the_spot(root, fresh):
    files, labels, places = fresh
    classifier = Classifier.load(root)
    explained = classifier.explain([*files, b"junk"])
    assert explained.pop().error
    assert [why.label for why in explained] == labels
    assert [w.probability for w in explained] == [a.probability for a in classifier.predict(files)]
    assert all(is_near(why.peak, place) for why, place in zip(explained, places, strict=True))
    assert classifier.embed(files).shape == (12, 64)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_the_map_is_drawn_on_the_upright_original(root, orientation):
    pixels, place = spotted(7, "red", size=(4 * WIDTH, 4 * HEIGHT))
    (why,) = Classifier.load(root).explain(helpers.oriented(pixels, orientation))
    assert why.picture.size == (4 * WIDTH, 4 * HEIGHT)
    assert is_near(why.peak, place, 64)
    changed = np.abs(np.asarray(why.picture).astype(int) - pixels).sum(2) > 60
    assert is_near(np.argwhere(changed).mean(0)[::-1], place, 64)


def test_the_command_writes_a_picture_for_each_file_and_replaces_only_its_own(
    root, fresh, tmp_path
):
    files, labels, places = fresh
    namesake = shutil.copy(files[1], helpers.put(tmp_path / "other/0.PNG", b""))
    given = [files[0], namesake, helpers.put(tmp_path / "bad.png", b"junk")]
    *good, bad = helpers.cli_json("explain", *given, "-o", tmp_path / "new", "--root", root)
    assert bad["error"]
    assert bad["picture"] is None
    assert [result["label"] for result in good] == labels[:2]
    assert all(map(is_near, (result["peak"] for result in good), places))
    assert len({result["picture"] for result in good}) == 2
    assert Image.open(good[0]["picture"]).size == (WIDTH, HEIGHT)
    again = str(root), [str(tmp_path / "new")], str(tmp_path / "new"), None
    assert len(explaining.explain(*again)) == len(files)
    (tmp_path / "new/0.heat.jpg").write_bytes(b"mine")
    with pytest.raises(InputError, match="has been edited"):
        explaining.explain(*again)


def test_the_server_explains_on_request_without_tensorflow(root, fresh):
    files, labels, places = fresh
    asked = {"instances": [instance(files[0].read_bytes()), instance(b"junk")]}
    with serving("--root", root) as client:
        plain = client.post("/predict", json=asked).json()["predictions"]
        row, bad = client.post("/v1/models/classifier:explain", json=asked).json()["predictions"]
    picture, peak = row.pop("picture"), row.pop("peak")
    assert [row, bad] == plain
    assert row["label"] == labels[0]
    assert is_near(peak, places[0])
    assert Image.open(io.BytesIO(base64.b64decode(picture["b64"]))).size == (WIDTH, HEIGHT)


def test_a_relabel_sends_no_image_through_the_backbone_and_lost_details_are_made_again(
    trained, tiny_dinov2, tmp_path
):
    source, root = (shutil.copytree(trained[0] / n, tmp_path / n) for n in ("source", "root"))
    (source / "red/2.png").rename(source / "blue/2.png")
    ended = helpers.run(source, root, tiny_dinov2 | SETTINGS)
    assert ended["training"]["embedded"] == 0
    page = (root / ended["evaluation"]["report"]).read_text()
    assert "Head: peak" in page
    for file in root.glob("features/*/*.details.parquet"):
        file.write_bytes(file.read_bytes()[:-20])
    again = helpers.run(source, root, tiny_dinov2 | SETTINGS, force=True)
    before, after = (run["training"]["solved_head"]["tried"] for run in (ended, again))
    assert after[1:] == before[1:]
    assert again["evaluation"]["log_loss"] == pytest.approx(ended["evaluation"]["log_loss"], 1e-2)


@pytest.mark.parametrize("format", ["litert", "onnx", "saved_model"])
def test_each_export_answers_as_the_root_does(root, fresh, tmp_path, format):
    (files, labels, places), path = fresh, str(tmp_path / f"export.{format}")
    assert exporting.export(str(root), path, format).agreement == 1
    ours, exported = Classifier.load(root), Classifier.load(path)
    expected = [answer.probability for answer in ours.predict(files)]
    assert [a.probability for a in exported.predict(files)] == pytest.approx(expected, abs=0.03)
    assert exported.embed(files).shape == (12, 64)
    assert is_near(exported.explain(files[0])[0].peak, places[0], 25)
    if format == "saved_model":
        assert helpers.serve(root, list(map(str, files)))["label"] == labels
        return
    printed = subprocess.check_output([sys.executable, "-c", ALONE, EXAMPLE, path, *files])
    assert re.findall('"(blue|plain|red)"', printed.decode()) == labels


def test_mediapipe_runs_the_patch_heads(root, fresh, tmp_path):
    (files, labels, _), python = fresh, mediapipe_python()
    exporting.export(str(root), path := str(tmp_path / "export.tflite"), "litert")
    printed = subprocess.check_output([python, "-c", IN_MEDIAPIPE, path, *files], text=True)
    assert re.findall('"(blue|plain|red)"', printed) == labels


def test_with_several_labels_each_spot_is_found(tiny_dinov2, tmp_path):
    rows = ["path,blue,red"]
    for number in range(200):
        marks = {"blue": number % 2, "red": number // 2 % 2}
        pixels, _ = spotted(number, *(name for name in marks if marks[name]))
        helpers.put(tmp_path / f"source/{number}.png", helpers.encode(pixels))
        rows.append("{}.png,{blue},{red}".format(number, **marks))
    table = helpers.put(tmp_path / "source/labels.csv", "\n".join(rows).encode())
    ended = helpers.run(table, tmp_path / "root", tiny_dinov2 | SETTINGS)
    assert ended["evaluation"]["accuracy"] > 0.9
    pixels, place = spotted(999, "red")
    (why,) = Classifier.load(tmp_path / "root").explain(pixels)
    assert why.label == "red"
    assert is_near(why.peak, place)


@pytest.mark.parametrize(("cells", "is_enlarged"), [(64, True), (4, False)])
def test_large_images_get_a_larger_input_only_if_that_pays(
    tiny_dinov2, tmp_path, cells, is_enlarged
):
    for number in range(100):
        label = ("blue", "red")[number % 2]
        pixels, _ = spotted(number, label, size=(896, 896), cells=cells)
        helpers.put(tmp_path / f"source/{label}/{number}.png", helpers.encode(pixels))
    settings = tiny_dinov2 | {"data.image_size": "auto", "data.test": 0.2}
    ended = helpers.run(tmp_path / "source", root := tmp_path / "root", settings)
    size = shardline.info(root)["image_size"]
    assert (size > 224) == is_enlarged
    assert ended["evaluation"]["accuracy"] > 0.85
    assert ended["training"]["embedded"] == 0, "the trial's features serve"
    assert models.load(str(root)).card.resize_mode.side == size
    assert helpers.run(tmp_path / "source", root, settings)["status"] == "unchanged"
    (tmp_path / "source/red/1.png").unlink()
    assert helpers.run(tmp_path / "source", root, settings)["dataset"]["decoded"] == 0
    assert shardline.info(root)["image_size"] == size


def test_a_model_from_scratch_is_explained_by_hiding_parts(promoted):
    pixels = np.full((48, 64, 3), 128, np.uint8)
    pixels[24:, :32] = helpers.COLOURS["red"]
    (why,) = Classifier.load(promoted).explain(pixels)
    assert why.label == "red"
    assert why.peak[0] < 32
    assert why.peak[1] >= 24
