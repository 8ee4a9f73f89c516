"""Drift: its tests on generated features, and the command and component on pictures."""

import html
import runpy
from pathlib import Path

import numpy as np
import pytest

from shardline import InputError
from shardline.evaluation import drift
from shardline.steps import drifting
from tests import helpers
from tests.helpers import COLOURS, make_source

EXAMPLE = Path(__file__).parents[2] / "examples/nightly_check.py"


def alarms(seed, foreign=0, shift=0.0, shares=None):
    rng = np.random.default_rng(seed)
    old, new = (np.float32(rng.normal(size=(count, 16))) for count in (120, 50))
    new[:foreign] *= 4
    new += shift

    def sample(vectors, shares):
        marks = np.eye(3, dtype=bool)[rng.choice(3, len(vectors), p=shares)]
        return drift.Sample(vectors, np.linalg.norm(vectors, axis=1), marks)

    tests = drift.compare_samples(
        sample(old, None), sample(new, shares), "abc", 0.1 if seed else 0.01
    )
    return {test.name for test in tests if test.alarm}


def test_like_images_raise_an_alarm_no_more_often_than_stated():
    assert 0 < sum(bool(alarms(seed)) for seed in range(1, 101)) <= 12


def test_each_kind_of_change_has_its_test():
    assert alarms(0) == set()
    assert "strangers" in alarms(0, foreign=8)
    assert alarms(0, shift=0.3) == {"features"}
    assert alarms(0, shares=[0.8, 0.1, 0.1]) == {"classes"}


def test_no_class_is_said_to_have_changed_if_none_has():
    vectors = np.float32(np.random.default_rng(0).normal(size=(20, 4)))
    sample = drift.Sample(vectors, vectors[:, 0], np.eye(3, dtype=bool)[[2] * 20])
    classes = drift.compare_samples(sample, sample, "abc", 0.01)[-1]
    assert classes.finding == "each class has the same share of answers as before"


def test_the_command_shows_what_is_new_and_changes_no_model(root, tmp_path):
    week, before = make_source(tmp_path / "week", 15), helpers.stored_files(root)
    assert not drifting.drift(helpers.start(root, "drift"), [str(week)]).drifted
    make_source(week, 12, {"<grey>": (230, 230, 230)})
    helpers.put(week / "bad.jpg", b"junk")
    result = helpers.cli_json("drift", week, "--root", root, "--fail", status=1)
    assert result["drifted"]
    assert result["count"] == 57
    assert result["unreadable"] == 1
    assert {Path(name).parent.name for name in result["strangest"][:12]} == {"<grey>"}
    assert html.escape(result["strangest"][0]) in Path(result["report"]).read_text()
    assert helpers.stored_files(root) == before
    assert "They differ" in helpers.cli("status", "--root", root).stdout
    with pytest.raises(InputError, match="only in 10 images or more, and 1 could"):
        drifting.drift(helpers.start(root, "drift"), [str(week / "red/0.png")])


@pytest.mark.filterwarnings("ignore:You may be attemping")
def test_the_example_runs_both_components(root, tmp_path):
    from kfp import local

    day, table = make_source(tmp_path / "day", 30, {"red": COLOURS["red"]}), tmp_path / "day.csv"
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path / "outputs"))
    pipeline = runpy.run_path(str(EXAMPLE))["pipeline_on"]("unused")
    assert pipeline(root=str(root), images=str(day), table=str(table)).output is True
    assert table.read_text().count(",red,") == 30
