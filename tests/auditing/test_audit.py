"""The audit of real trained models, on pictures whose faults were planted."""

import csv
import html
import io
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests import helpers
from tests.helpers import COLOURS, cli, cli_json, picture, put

SIZE = (64, 48)
WRONG = {"red-3": "blue", "green-8": "red", "blue-21": "green", "red-45": "green"}
COPIES = {"mirrored": "red-10", "cropped": "green-11"}


def tinted(name):
    label, _, number = name.partition("-")
    tint = np.random.default_rng(int(number)).integers(-30, 30, 3)
    return picture(name, tint + COLOURS[label], SIZE)


def altered(data, how):
    image = Image.open(io.BytesIO(data))
    return helpers.encode(
        ImageOps.mirror(image) if how == "mirrored" else image.crop((5, 2, 60, 43))
    )


def write_labels(folder, rows):
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([("image", "label", "split"), *rows])
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """Its label file names the images without their folder or their suffix."""
    folder, rows = tmp_path_factory.mktemp("audit"), []

    def add(name, data, label, split):
        put(folder / "data/images" / f"{name}.png", data)
        rows.append((name, label, split))

    for label in COLOURS:
        for number in range(50):
            name, split = f"{label}-{number}", "train" if number < 40 else "test"
            add(name, tinted(name), WRONG.get(name, label), split)
    for how, name in COPIES.items():
        label = name.partition("-")[0]
        add(how, altered(tinted(name), how), label, "test")
    stripes = np.zeros((48, 64, 3), np.uint8)
    stripes[::8], stripes[:, 40:] = (255, 0, 255), (255, 255, 0)
    add("<b>=odd", helpers.encode(stripes), "red", "train")
    source, root = write_labels(folder / "data", rows), folder / "root"
    settings = {"model.name": "user_models:sorting", "data.image_size": 48, "data.validation": 0}
    ended = helpers.run(source, root, settings)
    before = helpers.stored_files(root), helpers.contents(folder / "data")
    result = cli_json("audit", "--root", root, "--csv", folder / "audit.csv")
    assert (helpers.stored_files(root), helpers.contents(folder / "data")) == before
    return result | {"source": source, "root": root, "ended": ended, "settings": settings}


def test_the_changed_labels_lead_with_their_true_class_whatever_their_split(audited):
    suspects = [s for s in audited["suspects"] if "odd" not in s["path"]][: len(WRONG)]
    found = {Path(s["path"]).stem: (s["label"], s["suggested"], s["likely"]) for s in suspects}
    assert found == {name: (given, name.partition("-")[0], True) for name, given in WRONG.items()}
    scores = [suspect["score"] for suspect in audited["suspects"]]
    assert scores == sorted(scores, reverse=True)
    assert audited["outliers"][0]["path"] == "<b>=odd.png"


def test_the_table_joins_to_the_label_file_and_the_gallery_shows_names_as_text(audited):
    theirs = list(csv.DictReader(audited["source"].read_text().splitlines()))
    ours = list(csv.DictReader(Path(audited["table"]).read_text().splitlines()))
    assert Path(audited["table"]).name == "audit.csv"
    assert {r["listed_as"]: (r["label"], int(r["row"])) for r in ours} == {
        row["image"]: (row["label"], number) for number, row in enumerate(theirs, 2)
    }
    page = Path(audited["report"]).read_text()
    assert f'<span class="file">{html.escape("<b>=odd.png")}</span>' in page
    assert all(f'<span class="file">{name}.png</span>' in page for name in WRONG)


def test_the_run_advises_the_audit_with_a_command_that_works(audited):
    evaluation = audited["ended"]["evaluation"]
    assert evaluation["audit"]["likely_wrong"] == audited["likely_wrong"]
    advice, command = evaluation["next_steps"][0].values()
    assert advice.startswith(f"Check the labels: {audited['likely_wrong']} of 153")
    assert "red-3.png: blue → red" in cli(*shlex.split(command)[1:]).stdout
    last = cli_json("status", "--root", audited["root"])["runs"][-1]
    assert last["command"] == "audit"
    assert last["status"] == "done"
    assert "of 153" in last["reason"]
    assert cli_json("verify", "--root", audited["root"])["ok"]


def test_crops_and_mirror_images_are_found_and_the_gate_leaves_them_out(audited):
    found = {Path(c["path"]).stem: Path(c["original"]).stem for c in audited["copies"]}
    assert found == COPIES
    assert audited["ended"]["dataset"]["near_duplicates"] == 0
    ended = helpers.run(audited["source"], audited["root"], audited["settings"] | {"train.seed": 1})
    (against,) = ended["evaluation"]["comparisons"]
    assert against["left_out"]["similar"] == 2
    assert against["count"] == 30


def test_with_no_model_the_advice_is_to_train_one(source, root):
    helpers.shard(source, root)
    assert f"shardline train --root {root}" in cli("audit", "--root", root, status=2).stderr
