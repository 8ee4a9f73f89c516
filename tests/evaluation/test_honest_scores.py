"""What a run prints and draws says what will happen in production."""

import re
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image, ImageOps

import shardline
from shardline.records.thresholds import Review
from shardline.tasks import statistics
from tests import helpers
from tests.helpers import COLOURS, picture, put
from tests.serving.server import serving

GOOD, CRACKED = (40, 200, 40), (200, 40, 40)


def part(seed, is_defective=False):
    """Every other defect cannot be seen."""
    return picture((seed, is_defective), CRACKED if is_defective and seed % 2 else GOOD)


@pytest.fixture(scope="module")
def parts(tmp_path_factory, tiny_weights):
    """A run on 300 good parts and 14 defective ones, none of which is in the test split."""
    folder = tmp_path_factory.mktemp("parts")
    for number in range(300):
        put(folder / f"source/{'train' if number % 8 else 'test'}/good/{number}.png", part(number))
    for number in range(14):
        put(folder / f"source/train/defect/{number}.png", part(number, True))
    settings = tiny_weights | {"review.precision": 0.9}
    return folder / "root", helpers.run(folder / "source", folder / "root", settings)


def test_the_headline_covers_a_class_that_has_no_test_image(parts):
    result = parts[1]["evaluation"]
    good, defect = result["per_class"]["good"], result["per_class"]["defect"]["with_held_out"]
    assert result["mean_recall"] == pytest.approx((good["recall"] + defect["recall"]) / 2)
    assert result["mean_recall_interval"][0] < 0.75 < result["mean_recall_interval"][1] < 0.95
    assert "of 14 held-out defects" in parts[1]["reason"]


def test_defects_do_not_pass_unreviewed_because_good_parts_meet_the_target(parts):
    root, ended = parts
    classifier = shardline.Classifier.load(root, ended["training"]["model"])
    answers = classifier.predict([part(number, True) for number in range(100, 200)])
    assert sum(a.label == "good" and not a.needs_review for a in answers) <= 10
    assert ended["evaluation"]["escapes"]["count"] == 0


def test_nor_do_they_where_no_class_is_the_normal_one(parts, tiny_weights, tmp_path):
    settings = tiny_weights | {"review.precision": 0.9, "review.normal": "none"}
    ended = helpers.run(parts[0].parent / "source", tmp_path, settings)
    assert "on held-out images of 'defect'" in ended["reason"]
    assert ended["evaluation"]["review"]["escapes"] == {
        "commonest": "good",
        "others": 14,
        "passed": 0,
    }


@pytest.mark.parametrize(
    ("others", "found", "is_met"), [(60, 0, False), (60, 60, True), (4, 4, False), (0, 0, False)]
)
def test_a_target_is_met_only_if_enough_images_of_other_classes_show_it(others, found, is_met):
    labels = np.array(["defect"] * others + ["good"] * (1000 - others))
    is_right = (labels == "good") | (np.arange(1000) < found)
    confidences = np.random.default_rng(0).uniform(0.9, 1, 1000)
    review = Review(
        precision=0,
        least_confidence=0,
        most_distance=None,
        held_out=statistics.coverage_curve(confidences, is_right),
        balanced=statistics.balanced_coverage(confidences, is_right, labels.tolist(), 1),
    )
    assert statistics.review_aimed_at(review.replace(balanced=None), 0.9).least_confidence
    assert (statistics.review_aimed_at(review, 0.9).least_confidence is not None) == is_met


def test_an_unreadable_image_needs_review_on_every_route(parts, tmp_path):
    root, ended = parts
    model = ("--root", root, "--model", ended["training"]["model"])
    files = [put(tmp_path / "cut.png", part(0)[:80]), put(tmp_path / "whole.png", part(0))]
    answers = [
        shardline.Classifier.load(root, model[-1]).predict(files)[0].model_dump(),
        helpers.cli_json("predict", *files, *model)[0],
        helpers.cli_json("predict", *files, *model, "--parquet", tmp_path / "all.parquet")[0],
    ]
    with serving(*model) as client:
        replies = (client.post(route, content=b"junk") for route in ("/predict", "/explain"))
        answers += [reply.json()["predictions"][0] for reply in replies]
    assert [(a["needs_review"], a["reason"]) for a in answers] == [(True, "unreadable")] * 5


def test_a_report_s_figures_agree_with_each_other(tmp_path, root, tiny_weights):
    source = helpers.make_source(tmp_path / "source/train", 50).parent
    helpers.make_source(source / "test", 20, {name: COLOURS[name] for name in ("blue", "green")})
    for number in range(6):  # Half of them look green.
        put(
            source / f"test/red/{number}.png",
            picture(number, COLOURS["red" if number % 2 else "green"]),
        )
    helpers.run(source, root, tiny_weights)
    helpers.make_source(source / "train", 1, start=50)
    ended = helpers.run(source, root, tiny_weights)
    page = BeautifulSoup(Path(ended["evaluation"]["report"]).read_text(), "html.parser")
    assert page.select_one(".tiles b").text == "83.3%"
    assert "its mean recall is 83.3% against the champion's 83.3%" in ended["reason"]
    assert "Weakest: 'red' 3 right of 6" in page.header.text
    table = page.find("h2", string="Classes").find_next("table")
    cells = [cell.text for cell in table.find("td", string="red").parent("td")]
    assert cells[3:5] == ["50.0%", "12 to 88%"]
    assert re.fullmatch(r"9\d\.\d% of 57 \(\d+ to \d+%\)", cells[5])


@pytest.mark.parametrize(("split", "flatters"), [("validation", False), ("test", True)])
def test_only_copies_among_the_test_images_are_said_to_flatter_the_score(
    tmp_path, root, split, flatters
):
    for name, count in (("train", 20), ("validation", 3), ("test", 4)):
        helpers.make_source(tmp_path / "source" / name, count, size=(64, 64))
    mirrored = ImageOps.mirror(Image.open(tmp_path / "source/train/red/0.png"))
    put(tmp_path / f"source/{split}/red/mirrored.png", helpers.encode(mirrored))
    settings = {"model.name": "user_models:sorting", "data.image_size": 64, "train.epochs": 1}
    result = helpers.run(tmp_path / "source", root, settings)["evaluation"]
    assert result["audit"]["copy_count"] == 1
    assert ("flatter the score" in Path(result["report"]).read_text()) == flatters
