"""The benchmarks' simulations, in small."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import confidence, promotions

ROUNDS = 60
STATEMENTS = dict(confidence.statements(large=400))


@pytest.mark.parametrize("name", STATEMENTS)
def test_each_95_percent_statement_holds_that_often(name):
    rates = [confidence.held(trial, ROUNDS) for trial in STATEMENTS[name]]
    assert np.mean(rates) >= 0.93
    assert min(rates) >= stats.binom.ppf(0.002, ROUNDS, 0.95) / ROUNDS


@pytest.fixture(scope="module")
def after_a_year():
    lines = [promotions.Line(100, seed, held_out=1) for seed in range(3)]
    for line in lines:
        promotions.year(line, promotions.equal)
    return lines


def test_after_a_year_an_equal_model_is_still_promoted(after_a_year):
    assert np.mean([promotions.passing(line, 0.0) for line in after_a_year]) > 0.5


def test_after_a_year_a_much_worse_model_is_still_kept_out(after_a_year):
    assert np.mean([promotions.passing(line, -0.1) for line in after_a_year]) < 0.1


def test_a_point_lost_each_day_does_not_add_up():
    lived = promotions.year(promotions.Line(300, 0, held_out=9), promotions.sliding, days=100)
    assert lived.deepest_drop(promotions.SHARES) <= 0.04


def test_nor_does_the_slide_of_one_class():
    line = promotions.Line(300, 0, held_out=9)
    lived = promotions.year(line, promotions.one_class_sliding, days=100)
    assert lived.deepest_drop(np.arange(6) == 4) <= 0.2
