"""A project that starts from an unlabelled folder, up to its first promoted model."""

import csv
import shlex
from pathlib import Path

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from shardline import InputError
from shardline.datasets import splits
from shardline.datasets.decision_log import Decisions
from shardline.review import deciding
from shardline.settings import parsing
from shardline.steps import reviewing
from shardline.table.examples import content_id
from tests import helpers
from tests.helpers import COLOURS, until
from tests.review import test_page

SIGLIP = {
    "model.name": "auto",
    "model.weights": str(Path(__file__).parents[1] / "backbones/references/siglip"),
    "data.image_size": 32,
}
"""Its weights are random, so it tells colours apart, and its idea of their names is nonsense."""
CLASSES = ["--classes", ",".join(COLOURS), *helpers.flags(SIGLIP)]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def folder(tmp_path):
    """240 pictures, in folders that are no classes. A file's name begins with its true class."""
    for number in range(240):
        name = list(COLOURS)[number % 3]
        data = helpers.picture(number, COLOURS[name], (32, 32))
        helpers.put(tmp_path / f"new photos/day {number % 2}/{name}-{number}.png", data)
    return tmp_path / "new photos"


def truth(path):
    return Path(path).name.partition("-")[0]


def open_session(root, folder, classes=COLOURS):
    settings = parsing.build(SIGLIP)
    (
        session := reviewing.open_session(str(root), [str(folder)], None, list(classes), settings)
    ).fill()
    return session


def label(session, items):
    deciding.save(session, "ann", [(item, [truth(item.file.example.path)]) for item in items])
    session.update_suggestions()


def share_right(items):
    return np.mean([item.suggested == [truth(item.file.example.path)] for item in items])


def test_the_first_rows_of_an_export_give_a_promoted_model_with_a_random_test_set(
    folder, root, tmp_path
):
    table = tmp_path / "queue.csv"
    helpers.cli("review", folder, *CLASSES, "--root", root, "--export", table)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == 240
    assert not any(row["label"] for row in rows)
    with pytest.raises(InputError, match="no labels of two classes yet"):
        helpers.run(folder, root, SIGLIP)

    def apply(count):
        lines = [f"{row['path']},{truth(row['path'])}" for row in rows[:count]]
        mine = helpers.put(tmp_path / "mine.csv", "\n".join(["path,label", *lines]).encode())
        helpers.cli("review", "--apply", mine, "--root", root)

    apply(15)
    with pytest.raises(InputError, match=r"(?s)Only 5 of the 15 .*Label up to 15 more"):
        helpers.run(folder, root, SIGLIP)
    apply(30)
    ended = helpers.run(folder, root, SIGLIP)
    assert (ended["status"], ended["evaluation"]["accuracy"]) == ("promoted", 1)
    assert ended["dataset"]["classes"] == list(COLOURS)
    assert ended["dataset"]["splits"] == {"train": 20, "validation": 0, "test": 10}
    counts = ended["dataset"]["counts"]
    assert (counts["found"], counts["written"], counts["ignored"]) == (240, 30, 210)
    by_hash = sorted((content_id(f.read_bytes()) for f in folder.glob("*/*")), key=splits.position)
    assert {record.id for record in helpers.records(root, "test")} == set(by_hash[:10])
    assert helpers.run(folder, root, SIGLIP)["status"] == "unchanged"

    session = reviewing.open_session(str(root), [], None, [], parsing.build())
    session.fill()
    waiting = session.waiting("unlabelled")
    assert share_right(waiting) == 1
    label(session, waiting[:30])
    later = helpers.run(folder, root, SIGLIP)
    assert later["dataset"]["splits"] == {"train": 40, "validation": 0, "test": 20}
    assert {record.id for record in helpers.records(root, "test")} == set(by_hash[:20])
    assert not any("passed over" in note for note in later["dataset"]["notes"])


def test_suggestions_improve_with_no_run_but_not_under_the_reviewer_s_eyes(folder, root):
    session = open_session(root, folder)
    first = session.waiting()
    assert share_right(first) < 0.8
    session.on_screen = {item.id for item in first[:48]}
    label(session, first[:30])
    now = session.waiting()
    assert [(i.id, i.suggested) for i in now[:18]] == [(i.id, i.suggested) for i in first[30:48]]
    assert share_right(now[18:]) > 0.95
    assert len(Decisions(str(root)).standing) == 30, "no suggestion is stored as a label"


def test_labelling_one_at_a_time_keeps_a_third_for_the_test(folder, root):
    session = open_session(root, folder)
    for _ in range(12):
        label(session, session.waiting()[:1])
    assert sum(bool(decision.is_test) for decision in session.log.standing.values()) == 4


def test_picking_from_the_random_sample_is_noted_and_the_rest_of_it_then_comes_first(folder, root):
    session = open_session(root, folder)
    label(session, [i for i in session.waiting() if truth(i.file.example.path) != "red"][:90])
    notes = helpers.run(folder, root, SIGLIP)["dataset"]["notes"]
    assert any("test images were passed over" in note for note in notes)
    (first, *_) = (i for i in session.waiting() if splits.position(i.id) < 1 / 3)
    assert truth(first.file.example.path) == "red"


def test_without_names_images_are_grouped_until_their_group_has_a_label(folder, root):
    session = open_session(root, folder, classes=[])
    groups = {}
    for item in session.waiting():
        assert item.suggested == []
        groups.setdefault(item.group, []).append(item)
    assert len(groups) > 3
    assert all(len({truth(i.file.example.path) for i in items}) == 1 for items in groups.values())
    known = [items for items in groups.values() if truth(items[0].file.example.path) != "red"]
    label(session, [item for items in known for item in items[:8]])
    for item in session.waiting():
        name = truth(item.file.example.path)
        assert item.suggested == ([] if name == "red" else [name])


def test_a_labelled_root_takes_no_class_names_and_a_flat_folder_is_pointed_to_review(
    folder, root, tmp_path
):
    helpers.shard(helpers.make_source(tmp_path / "labelled", 5), root)
    for number in range(3):
        helpers.put(tmp_path / f"flat photos/{number}.png", helpers.picture(number))
    assert (
        "another --root" in helpers.cli("review", folder, *CLASSES, "--root", root, status=2).stderr
    )
    refusal = helpers.cli(
        "run", tmp_path / "flat photos", "--root", tmp_path / "new", status=2
    ).stderr
    advice = shlex.split(" ".join(refusal.split()).split("`")[1])
    assert advice[:4] == ["shardline", "review", str(tmp_path / "flat photos"), "--classes"]
    helpers.cli("review", tmp_path / "absent", "--root", tmp_path / "never", status=2)
    assert not (tmp_path / "never").exists()


@test_page.needs_browser
@pytest.mark.slow
def test_the_page_labels_a_group_at_a_time_and_then_suggests(folder, root):
    with (
        test_page.reviewing(folder, "--root", root, *helpers.flags(SIGLIP)) as (url, _),
        test_page.browser() as opened,
    ):
        page = opened(url)
        expect(page.locator("#about")).to_contain_text("Group")
        test_page.press(page, "Enter")
        expect(page.locator("#status")).to_contain_text("Nothing is suggested yet")
        while (
            len({d.labels[0] for d in Decisions(str(root)).standing.values() if not d.is_test}) < 3
        ):
            name = truth(before := page.locator("#large").get_attribute("alt"))
            test_page.press(page, "a", "l", *name, "Enter")
            expect(page.locator("#large")).not_to_have_attribute("alt", before)
            expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")

        def suggested():
            view = httpx.post(f"{url}view", json={"shown": []}, trust_env=False).json()
            return {name for names, _ in view["suggestions"] for name in names}

        until(lambda: len(suggested()) > 1)
    standing = Decisions(str(root)).standing.values()
    assert all(decision.labels == [truth(decision.path)] for decision in standing)
