"""Scores by the user's own columns, and the gate's refusal of a drop in one."""

import csv
from pathlib import Path

import pytest

from shardline import InputError
from shardline.steps import evaluating
from tests import helpers
from tests.evaluation.patterns import advised_settings
from tests.helpers import picture, put

BY_DAY = {"red": (200, 40, 40), "blue": (40, 40, 200)}
BY_NIGHT = {"red": (200, 200, 200), "blue": (40, 200, 40)}
LENIENT = {**helpers.QUICK, "gate.margin": 1, "gate.significance": 0.002, "data.validation": 0}


def source_with(folder, nights_swapped):
    rows = [("path", "label", "split", "=light", "serial", "size")]
    for light, colours, tested in (("day", BY_DAY, 20), ("night", BY_NIGHT, 6)):
        for label, colour in colours.items():
            for number in range(20 + tested):
                name, is_tested = f"{light}-{label}-{number}.png", number >= 20
                put(folder / name, picture(name, colour))
                is_swapped = nights_swapped and light == "night" and not is_tested
                given = ({"red", "blue"} - {label}).pop() if is_swapped else label
                rows.append((name, given, "test" if is_tested else "train", light, name, "small"))
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def test_a_drop_in_a_slice_is_shown_always_and_refused_unless_that_is_turned_off(tmp_path, root):
    helpers.run(source_with(tmp_path / "data", False), root, LENIENT)
    source = source_with(tmp_path / "data", True)
    with pytest.raises(InputError) as caught:
        helpers.run(source, root, LENIENT)
    settings = advised_settings(caught.value) | {"train.epochs": 30, "train.learning_rate": 0.01}
    ended = helpers.run(source, root, settings | {"data.slices": "=light,size"})
    assert ended["status"] == "kept"
    assert "where =light='night' fell from 100.0% to 0.0% on 12 test images" in ended["reason"]
    assert list(ended["evaluation"]["slices"]) == ["=light", "size"]

    settings |= {"gate.slices": False}
    result = evaluating.evaluate(helpers.start(root, "evaluate", settings=settings))
    result = result.with_full_paths(str(root))
    assert "=light" not in result.verdict.reason
    assert list(result.slices) == ["=light"]
    day, night = result.slices["=light"].values()
    assert day.count == 40
    assert day.accuracy == 1
    assert night.count == 12
    assert night.accuracy == 0
    assert night.accuracy_interval == pytest.approx([0, 0.2646], abs=1e-4)
    assert result.comparisons[0].slices["=light"]["night"].p_value == pytest.approx(2 / 2**12)
    rows = list(csv.DictReader(Path(result.predictions).read_text().splitlines()))
    assert all(row["path"].startswith(row["'=light"]) for row in rows)
    assert "<td>=light = night</td><td>12</td>" in Path(result.report).read_text()


def test_an_unknown_column_is_refused_before_any_work(tmp_path, root):
    source = source_with(tmp_path / "data", False)
    with pytest.raises(InputError, match=r"names 'camera'.*'=light', 'serial'") as caught:
        helpers.run(source, root, {"data.slices": ["camera", "serial"]})
    assert not (root / "shards").exists()
    assert advised_settings(caught.value)["data.slices"] == ["serial"]
