"""A root of ddb3f7c with a frozen backbone, captures, feedback and a person's decisions."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline.datasets.decision_log import Decisions
from shardline.records import migrations
from shardline.records.logs import ChampionEntry
from shardline.registry import champion
from tests import helpers
from tests.helpers import cli_json
from tests.release.test_stored_root import lost
from tests.serving.server import serving

ROOT = ("--root", "reviewed")

with_reviews = pytest.mark.parametrize("release", ["ddb3f7c"], indirect=True)


@with_reviews
def test_it_verifies_and_gives_the_same_labels_and_its_answers_still_take_feedback(release, folder):
    before = release["reviewed"]
    assert cli_json("verify", *ROOT)["ok"]
    now = cli_json("predict", "parts", *ROOT)
    assert [a["label"] for a in now] == [a["label"] for a in before["predict"]]
    assert lost(before["predict"], now) == []
    with serving(*ROOT, "--capture") as client:
        feedback = {"id": before["answer_ids"][5], "label": "red"}
        assert client.post("/feedback", json=feedback).json()["saved"]


@with_reviews
def test_its_feedback_is_told_from_a_person_and_it_trains_on_with_its_features(release, folder):
    log, ids = Decisions("reviewed"), [id[:32] for id in release["reviewed"]["answer_ids"]]
    assert log.feedback() == dict.fromkeys([*ids[:4], ids[-1]], "line 3")
    assert log.standing[ids[4]].labels is None, "Feedback had overruled the person"

    table = Path("parts/labels.csv")
    table.write_text(table.read_text().replace("blue0.png,blue,a\n", ""))
    flags = helpers.flags(release["reviewed"]["settings"])
    ended = cli_json("run", table, *ROOT, *flags)
    written = {i.id for i in helpers.index("reviewed").values() if i.outcome == "written"}
    assert written & set(ids) == set(ids[:4])
    assert ended["training"]["embedded"] == 0
    assert ended["evaluation"]["production"]
    assert cli_json("rollback", *ROOT)["champion"]


@with_reviews
def test_its_cumulative_regressions_are_carried_forward_under_typed_keys(folder):
    stored = json.loads(Path("reviewed/log/champion/00000002.json").read_text())["shortfalls"]
    regressions = champion.promotion("reviewed").cumulative_regressions
    shares = {tuple(dict(r.score).values()): r.share for r in regressions}
    assert len(shares) == len(stored)
    assert shares["test", False, "overall", "", ""] == stored["test: accuracy"]["share"]
    assert shares["test", False, "class_mean", "", ""] == stored["test: mean recall"]["share"]
    assert shares["held_out", False, "class", "red", ""] > 0
    assert shares["held_out", False, "slice", "a", "camera"] > 0
    verdict = cli_json("status", *ROOT)["runs"][-1]["evaluation"]["verdict"]
    assert verdict["cumulative_regressions"] == [r.model_dump() for r in regressions]


@given(st.text(), st.text("ab =:", min_size=1))
def test_any_class_or_slice_is_recovered_from_its_old_key(name, column):
    old = {
        f"accepted, with new classes: average precision for {name!r}": {"share": 0.1, "images": 1},
        f"test: score where {column}={name!r}": {"share": 0.1, "images": 1},
    }
    entry = {"action": "promote", "model": None, "run": None, "reason": "", "shortfalls": old}
    upgraded = ChampionEntry.model_validate(
        migrations.upgrade_values("ChampionEntry", entry, "", "")
    )
    assert [tuple(dict(r.score).values()) for r in upgraded.cumulative_regressions] == [
        ("accepted", True, "class", name, ""),
        ("test", False, "slice", name, column),
    ]
