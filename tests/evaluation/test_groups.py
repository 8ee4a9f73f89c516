"""With groups, intervals and tests count groups."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline import tasks
from shardline.table.examples import Example
from shardline.tasks import paired, statistics
from shardline.tasks.answers import Answers


def answered(task, probabilities, labels, copies, grouped):
    scored = [
        (Example("", f"{n}-{copy}", label, str(n) * grouped), np.float32(row))
        for n, (row, label) in enumerate(zip(probabilities, labels, strict=True))
        for copy in range(copies)
    ]
    return Answers(task.answers(scored, ["a", "b"]), ["a", "b"])


@pytest.mark.parametrize("name", ["single_label", "multi_label"])
def test_ten_copies_of_each_image_in_its_group_add_no_certainty(name):
    task, rng = tasks.named(name), np.random.default_rng(0)
    truth = rng.integers(2, size=60)
    labels = [task.label_of(["ab"[number]]) for number in truth]
    ours, theirs = (
        task.probabilities(np.eye(2)[truth] * skill + rng.normal(size=(60, 2)))
        for skill in (0.6, 1)
    )

    def certainty(copies, grouped):
        both = [answered(task, p, labels, copies, grouped) for p in (ours, theirs)]
        difference, guessing = task.paired(both[0], both[1]).overall, task.guessing(both[0])
        widths = np.ptp(task.score(both[0]).interval), np.ptp(difference.interval)
        return *widths, difference.p_value, guessing.chance_of(guessing.score + 0.1)

    once, grouped, ungrouped = certainty(1, False), certainty(10, True), certainty(10, False)
    assert grouped[:3] == pytest.approx(once[:3], rel=0.25)
    assert all(sure < honest / 2 for sure, honest in zip(ungrouped, grouped, strict=True))


@given(st.lists(st.integers(-4, 4), max_size=8))
def test_the_chance_of_a_drop_is_that_of_trying_every_sign(nets):
    signs = itertools.product((-1, 1), repeat=len(nets))
    expected = np.mean([np.dot(some, nets) <= sum(nets) for some in signs])
    assert statistics.sign_flip_p_value(np.array(nets, int)) == pytest.approx(expected)


def test_one_group_that_fails_wholly_is_not_a_significant_drop():
    champion, numbers = np.ones(100, bool), np.arange(100) // 10
    challenger = numbers > 0
    assert paired.tally(challenger, champion, np.arange(100)).p_value_of_drop < 0.001
    assert paired.tally(challenger, champion, numbers).p_value_of_drop == 0.5


def test_the_interval_covers_the_truth_when_groups_differ():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        numbers = np.arange(20).repeat(rng.integers(2, 30, 20))
        is_right = rng.random(len(numbers)) < rng.beta(3, 1, 20)[numbers]
        counts = statistics.effective_count(is_right, numbers), len(numbers)
        intervals = [statistics.proportion_interval(is_right.mean() * n, n) for n in counts]
        covered.append([low <= 0.75 <= high for low, high in intervals])
    by_groups, by_images = np.mean(covered, 0)
    assert by_groups > 0.92
    assert by_images < 0.75
