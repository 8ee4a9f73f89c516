"""A first model must beat guessing."""

import shutil

import pytest

from shardline.evaluation import guessing
from shardline.settings import Gate
from shardline.table.examples import Example
from shardline.tasks import SINGLE_LABEL
from shardline.tasks.answers import Answer, Answers
from tests import helpers


def scored(counts, start=0):
    """From each class's number of images, and of those that are found."""
    names, by_id = list(counts), {}
    for at, (name, (count, right)) in enumerate(counts.items()):
        for number in range(count):
            said, id = name if number < right else names[at - 1], f"{name}{start + number}"
            by_id[id] = Answer(Example(id, id, name), said, said == name, 1, 1, 1)
    answers = Answers(by_id, sorted(names))
    return answers, SINGLE_LABEL.metrics(answers, answers.classes)


def standing(tested, pooled=None, **rules):
    found = guessing.against_guessing(
        SINGLE_LABEL, scored(tested), scored(pooled or tested), Gate(**rules)
    )
    return "objection" if found.objection else "warning" if found.warning else "passes"


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [
        ((50, 33), (50, 32), "passes"),
        ((50, 28), (50, 27), "objection"),
        ((50, 0), (50, 0), "objection"),
        ((190, 190), (10, 0), "objection"),
        ((97, 97), (3, 0), "objection"),
        ((11, 11), (1, 0), "objection"),
        ((190, 190), (10, 8), "passes"),
        ((285, 270), (15, 13), "passes"),
        ((98, 98), (2, 1), "warning"),
        ((6, 5), (4, 2), "warning"),
        ((8, 8), (6, 0), "objection"),
        ((2, 0), (2, 0), "warning"),
    ],
)
def test_a_small_test_set_warns_and_a_large_one_decides_by_every_class(good, bad, expected):
    assert standing({"good": good, "bad": bad}) == expected
    assert standing({"good": good, "bad": bad}, beat_guessing=False) == "passes"


def test_held_out_images_decide_where_the_test_images_are_too_few():
    tested = {"good": (95, 95), "bad": (1, 0)}
    assert standing(tested, {"good": (950, 940), "bad": (50, 38)}) == "passes"
    assert standing(tested, {"good": (950, 950), "bad": (50, 1)}) == "objection"


def test_one_class_that_is_never_found_is_not_outweighed_by_the_others():
    assert standing({"good": (200, 200), "dent": (20, 20), "crack": (20, 0)}) == "objection"
    assert standing({"good": (200, 200), "dent": (20, 20), "crack": (20, 8)}) == "passes"


def test_a_model_that_is_significantly_but_hardly_better_than_guessing_stays_out():
    assert standing({f"exposure{n}": (36, 11) for n in range(6)}) == "objection"
    assert standing({f"class{n}": (20, int(n < 60)) for n in range(200)}) == "objection"
    assert standing({f"class{n}": (36, 16) for n in range(6)}) == "warning"
    assert standing({f"class{n}": (36, 20) for n in range(6)}) == "passes"


def test_a_test_split_that_is_labelled_otherwise_is_kept_out_with_its_cause(tmp_path, root):
    source = helpers.make_source(tmp_path / "source/train").parent
    shifted = dict(zip(["green", "red", "blue"], helpers.COLOURS.values(), strict=True))
    helpers.make_source(source / "test", 8, shifted)
    kept = helpers.run(source, root, helpers.QUICK)
    assert kept["status"] == "kept"
    assert kept["evaluation"]["accuracy"] == 0
    assert "where guessing gets 33.3%" in kept["reason"]
    assert "the test images are probably labelled differently" in kept["reason"]

    shutil.copytree(root, other := tmp_path / "other")
    assert (
        helpers.run(source, other, helpers.QUICK | {"gate.beat_guessing": False})["status"]
        == "promoted"
    )
    few = helpers.run(source, root, helpers.QUICK | {"gate.min_images": 30})
    assert few["status"] == "promoted"
    assert "24 test images are too few to tell" in few["warnings"][0]
