"""Wrong feedback does not reach the served model, right feedback does, and a rollback holds."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardline import Classifier
from shardline.registry import champion
from shardline.settings import Retention
from shardline.steps import maintaining, promoting, reviewing
from tests import helpers
from tests.helpers import COLOURS, picture, put
from tests.review.test_capture import ask
from tests.serving.server import serving

GREYER = {name: (3 * np.array(colour) + 128) // 4 for name, colour in COLOURS.items()}
FOLLOWING = dict(zip(COLOURS, ["green", "red", "blue"], strict=True))


def served(numbers, colours=None):
    """Pairs of a picture and its true label. By default they are greyer than the source's."""
    colours = colours or GREYER
    return [(picture(("served", name, n), c), name) for n in numbers for name, c in colours.items()]


def send(root, images, label_of, who="line 3"):
    """`label_of` takes the truth and the answer, and returns None to send no feedback."""
    with serving("--root", root, "--capture") as client:
        answers = [ask(client, data) for data, _ in images]
        for answer, (_, true) in zip(answers, images, strict=True):
            if label := label_of(true, answer["label"]):
                feedback = {"id": answer["id"], "label": label, "who": who}
                assert client.post("/feedback", json=feedback).json()["saved"]


def accuracy(root, colours=None):
    images = served(range(1000, 1020), colours)
    answers = Classifier.load(root).predict([data for data, _ in images])
    return np.mean(
        [answer.label == true for answer, (_, true) in zip(answers, images, strict=True)]
    )


def follow(reason, command):
    """Runs the command that a reason gives in backticks."""
    (advice,) = (part for part in reason.split("`") if part.startswith(f"shardline {command}"))
    helpers.cli(*shlex.split(advice)[1:])


@pytest.fixture
def run(source, root, tiny_weights):
    return lambda settings=None: helpers.run(source, root, tiny_weights | (settings or {}))


def test_labels_that_are_off_by_one_wait_for_a_person_who_can_withdraw_them(source, root, run):
    send(root, served(range(40)), lambda true, _: FOLLOWING[true], who="it's 3")
    ended = run()
    assert ended["status"] == "kept"
    assert accuracy(root) > 0.95
    result = ended["evaluation"]
    assert result["verdict"]["needs_person"]
    assert result["production"][0]["overall"]["is_excessive"]
    assert "120 new feedback labels" in ended["reason"]
    report = Path(result["report"]).read_text()
    assert "Was: blue<br><b>Now: green</b>" in report
    assert (
        "waits for a person"
        in helpers.cli("status", "--root", root, "--max-age", "1h", status=1).stderr
    )

    follow(ended["reason"], "review")
    helpers.make_source(source, 2, start=60)
    assert run()["status"] == "promoted"
    assert accuracy(root) > 0.95


def test_wrong_labels_that_are_too_few_to_be_learnt_wait_for_a_person(root, run):
    wrong = served(range(5), COLOURS)
    send(root, served(range(5, 40), COLOURS), lambda *_: None)
    send(root, wrong, lambda true, _: FOLLOWING[true])
    ended = run()
    assert ended["evaluation"]["production"][0]["overall"]["overturned"] == 0
    assert "contradict the new feedback on 15 of 1" in ended["reason"]
    assert "<b>Feedback: green</b>" in Path(ended["evaluation"]["report"]).read_text()
    follow(ended["reason"], "promote")
    assert run({"train.seed": 1})["status"] == "promoted", "a person has accepted them"


def test_a_root_without_the_recent_sample_is_judged_on_the_feedback_itself(root, run):
    send(root, served(range(40)), lambda true, _: FOLLOWING[true])
    for folder in ("recent", "captured"):
        shutil.rmtree(root / "review" / folder, ignore_errors=True)
    assert "overturns" in run()["reason"]
    assert accuracy(root) > 0.95


def test_one_rare_class_that_is_mislabelled_is_not_lost_among_the_rest(root, run):
    rare = [pair for pair in served(range(25)) if pair[1] == "red"]
    common = served(range(200), {name: COLOURS[name] for name in ("blue", "green")})
    send(root, rare + common, lambda true, _: "green" if true == "red" else None)
    ended = run()
    assert "answers of 'red' on images from production" in ended["reason"]
    assert accuracy(root) > 0.95


def test_right_feedback_is_promoted_with_no_person(root, run):
    send(root, served(range(20)), lambda true, _: true)
    ended = run()
    assert ended["status"] == "promoted"
    assert ended["evaluation"]["production"][0]["overall"]["overturned"] == 0


def test_a_few_corrections_among_many_answers_are_promoted_with_no_person(root, run):
    missed = served(range(5), {"red": (150, 190, 40)})
    send(root, missed + served(range(100), COLOURS), lambda true, said: true != said and true)
    ended = run()
    assert ended["dataset"]["decisions"]["added"] == 5
    assert ended["status"] == "promoted"


def test_right_feedback_after_a_change_of_camera_takes_one_command(root, run):
    camera = {"blue": (40, 200, 200), "green": (200, 200, 40), "red": (200, 40, 200)}
    assert accuracy(root, camera) < 0.7
    send(root, served(range(40), camera), lambda true, said: true != said and true)
    follow(run()["reason"], "promote")
    assert accuracy(root, camera) > 0.9
    send(root, served(range(40, 45), camera), lambda true, _: true)
    assert run()["status"] == "promoted"


def test_the_model_from_before_any_feedback_is_kept_and_compared_with(source, root, run):
    first = champion.current(str(root)).model
    send(root, served(range(2)), lambda true, _: true)
    assert run()["status"] == "promoted"
    helpers.make_source(source, 1, start=60)
    assert run()["status"] == "promoted"
    assert maintaining.prune(str(root), Retention(days=0, predecessors=0)).bytes
    assert maintaining.verify(str(root)).ok
    send(root, served(range(2, 40)), lambda true, _: FOLLOWING[true])
    result = run()["evaluation"]
    assert [one["model"] for one in result["production"]] == [result["verdict"]["champion"], first]


def test_a_rollback_holds_until_the_feedback_is_withdrawn(source, root, run):
    send(root, served(range(1)), lambda true, _: true)
    helpers.make_source(source, 3, start=60)
    rolled_back = run()["training"]["model"]
    promoting.rollback(str(root))
    for number in (70, 71):
        helpers.make_source(source, 1, start=number)
        ended = run()
        assert ended["status"] == "kept"
        assert ended["evaluation"]["verdict"]["needs_person"]
        assert ended["reason"].startswith(f"Model {rolled_back} was rolled back")
        assert "3 by 'line 3', 9 in the source" in ended["reason"]
        maintaining.prune(str(root), Retention(days=0, predecessors=0))
    reviewing.withdraw(str(root), "line 3")
    assert run()["status"] == "promoted"


@pytest.mark.parametrize("way_out", ["removed", "accepted"])
def test_a_rollback_of_a_change_in_the_source_holds_too(source, root, run, way_out):
    added = [put(source / f"red/new{n}.png", picture(n, COLOURS["red"])) for n in range(4)]
    assert run()["status"] == "promoted"
    promoting.rollback(str(root))
    held = run({"train.seed": 1})
    assert "4 in the source" in held["reason"]
    if way_out == "accepted":
        follow(held["reason"], "promote")
    else:
        for file in added:
            file.unlink()
    helpers.make_source(source, 1, start=70)
    assert run()["status"] == "promoted"


def test_a_rollback_of_a_setting_holds_while_that_is_set(source, root, run):
    assert run({"train.label_smoothing": 0.1})["status"] == "promoted"
    promoting.rollback(str(root))
    helpers.make_source(source, 1, start=70)
    assert "'train.label_smoothing'" in run({"train.label_smoothing": 0.1})["reason"]
    assert run()["status"] == "promoted"
