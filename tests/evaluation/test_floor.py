"""A first model must beat guessing."""

import shutil

import pytest

from shardline.evaluation import floor
from shardline.settings import Gate
from shardline.sources.example import Example
from shardline.tasks import SINGLE_LABEL
from shardline.tasks.task import Answer, Answers
from tests import helpers


@pytest.mark.parametrize(
    ("commonest", "others", "right", "expected"),
    [
        (50, 50, 65, ""),
        (50, 50, 55, "objection"),
        (50, 50, 0, "objection"),
        (190, 10, 190, "objection"),
        (190, 10, 198, ""),
        (95, 5, 97, "warning"),
        (8, 6, 10, "warning"),
        (8, 6, 8, "objection"),
        (2, 2, 0, "warning"),
        (11, 1, 11, "warning"),
    ],
)
def test_a_small_test_set_warns_and_a_large_one_decides(commonest, others, right, expected):
    labels = ["good"] * commonest + ["bad"] * others
    by_id = {
        str(n): Answer(Example(str(n), label=label), label, n < right, 1, 1, 1)
        for n, label in enumerate(labels)
    }
    answers = Answers(by_id, ["bad", "good"])
    figures = SINGLE_LABEL.metrics(answers, answers.classes), SINGLE_LABEL.guessing(answers)
    standing = floor.standing(*figures, Gate())
    assert [name for name, text in standing._asdict().items() if text] == [expected] * bool(
        expected
    )
    assert not any(floor.standing(*figures, Gate(beat_guessing=False)))


def test_a_test_split_that_is_labelled_otherwise_is_kept_out_with_its_cause(tmp_path, root):
    source = helpers.make_source(tmp_path / "source/train").parent
    shifted = dict(zip(["green", "red", "blue"], helpers.COLOURS.values(), strict=True))
    helpers.make_source(source / "test", 8, shifted)
    kept = helpers.run(source, root, helpers.QUICK)
    assert (kept["status"], kept["evaluation"]["accuracy"]) == ("kept", 0)
    assert "where always guessing" in kept["reason"]
    assert "the test images are probably labelled differently" in kept["reason"]

    shutil.copytree(root, other := tmp_path / "other")
    assert (
        helpers.run(source, other, helpers.QUICK | {"gate.beat_guessing": False})["status"]
        == "promoted"
    )
    few = helpers.run(source, root, helpers.QUICK | {"gate.min_images": 30})
    assert (few["status"], "24 test images are too few to tell" in few["warnings"][0]) == (
        "promoted",
        True,
    )
