"""How often each 95% statement is true, on simulated images whose truth is known.

Each function draws one test set, and says whether its statement held.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from scipy import special

from benchmarks.harness import Setup
from shardline import tasks
from shardline.inference import out_of_distribution
from shardline.table.examples import Example
from shardline.tasks import multi_label_metrics, paired, statistics
from shardline.tasks.answers import Answer, Answers

SINGLE, MULTI = tasks.named("single_label"), tasks.named("multi_label")
_ROUNDS = 1000
_ALIKE = 0.5
"""The share of the variance that the images of a group have in common."""

Trial = Callable[[np.random.Generator], bool]


def _noise(rng, numbers: np.ndarray) -> np.ndarray:
    """Standard normal, and alike within a group."""
    shared = rng.normal(size=numbers.max() + 1)[numbers]
    return _ALIKE**0.5 * shared + (1 - _ALIKE) ** 0.5 * rng.normal(size=len(numbers))


def _groups(rng, count: int, size: int) -> np.ndarray:
    return np.arange(count) if size == 1 else rng.integers(count // size, size=count)


def _answers(truth: np.ndarray, said: np.ndarray, numbers: np.ndarray) -> Answers:
    by_id = {
        str(n): Answer(Example("", str(n), str(t), f"g{g}"), str(s), t == s, 1, 1, 1)
        for n, (t, s, g) in enumerate(
            zip(*(a.tolist() for a in (truth, said, numbers)), strict=True)
        )
    }
    return Answers(by_id, sorted({str(c) for c in (*truth.tolist(), *said.tolist())}))


def share(count: int, true: float, size: int, rng) -> bool:
    """Accuracy, a slice's, and a class's recall."""
    numbers = _groups(rng, count, size)
    is_right = _noise(rng, numbers) < special.ndtri(true)
    worth = statistics.effective_count(is_right, numbers)
    low, high = statistics.proportion_interval(is_right.mean() * worth, worth)
    return low <= true <= high


def mean_recall(counts: tuple[int, ...], recalls: tuple[float, ...], size: int, rng) -> bool:
    truth = np.repeat(np.arange(len(counts)), counts)
    numbers = _groups(rng, len(truth), size)
    is_right = _noise(rng, numbers) < special.ndtri(recalls)[truth]
    answers = _answers(truth, np.where(is_right, truth, (truth + 1) % len(counts)), numbers)
    low, high = SINGLE.metrics(answers, answers.classes).mean_recall_interval
    return low <= np.mean(recalls) <= high


def _two_models(rng, count: int, size: int, ours: float, theirs: float) -> paired.Tally:
    numbers = _groups(rng, count, size)
    shared = _noise(rng, numbers)
    rights = (
        0.9 * shared + 0.19**0.5 * _noise(rng, numbers) < special.ndtri(true)
        for true in (ours, theirs)
    )
    return paired.tally(*rights, numbers)


def difference(count: int, size: int, rng) -> bool:
    low, high = _two_models(rng, count, size, 0.9, 0.95).interval
    return low <= -0.05 <= high


def no_difference(count: int, size: int, rng) -> bool:
    return _two_models(rng, count, size, 0.85, 0.85).p_value >= 0.05


def no_better_than_guessing(counts: tuple[int, ...], habits: tuple[float, ...], rng) -> bool:
    truth = np.repeat(np.arange(len(counts)), counts)
    said = rng.choice(len(counts), len(truth), p=habits)
    score = np.mean([np.mean(said[truth == c] == c) for c in range(len(counts))])
    return SINGLE.guessing(_answers(truth, said, np.arange(len(truth)))).chance_of(score) >= 0.05


def _ranked(rng, count: int, classes: int, signal: float, truth=None):
    if truth is None:
        truth = rng.random((count, classes)) < np.linspace(0.4, 0.1, classes)
        truth[0] |= ~truth.any(0)
    noise = (rng.normal(size=(count, 1)) + rng.normal(size=truth.shape)) / 2**0.5
    return truth, np.float32(special.expit(signal * (truth - 0.5) + noise))


@cache
def _true_precision(classes: int, signal: float) -> float:
    truth, probabilities = _ranked(np.random.default_rng(1), 100_000, classes, signal)
    return multi_label_metrics.mean_average_precision(probabilities, truth)


def _multi_answers(truth: np.ndarray, probabilities: np.ndarray) -> Answers:
    classes = [f"{c:02}" for c in range(truth.shape[1])]
    labels = (MULTI.label_of(np.array(classes)[row].tolist()) for row in truth)
    by_id = {
        str(n): Answer(Example("", str(n), label), "[]", False, 1, 1, 1, probabilities=row)
        for n, (label, row) in enumerate(zip(labels, probabilities, strict=True))
    }
    return Answers(by_id, classes)


def mean_average_precision(count: int, classes: int, signal: float, rng) -> bool:
    low, high = MULTI.score(_multi_answers(*_ranked(rng, count, classes, signal))).interval
    return low <= _true_precision(classes, signal) <= high


def class_average_precision(count: int, signal: float, rng) -> bool:
    answers = _multi_answers(*_ranked(rng, count, 1, signal))
    low, high = MULTI.metrics(answers, answers.classes).per_class["00"].interval
    return low <= _true_precision(1, signal) <= high


def precision_difference(count: int, signal: float, rng) -> bool:
    truth, ours = _ranked(rng, count, 5, signal - 0.5)
    _, theirs = _ranked(rng, count, 5, signal, truth)
    low, high = MULTI.paired(_multi_answers(truth, ours), _multi_answers(truth, theirs))[0].interval
    return low <= _true_precision(5, signal - 0.5) - _true_precision(5, signal) <= high


def random_ranking(count: int, rng) -> bool:
    truth, probabilities = _ranked(rng, count, 5, 0)
    score = multi_label_metrics.mean_average_precision(probabilities, truth)
    return MULTI.guessing(_multi_answers(truth, probabilities)).chance_of(score) >= 0.05


def review(count: int, target: float, slope: float, size: int, rng) -> bool:
    """With no `slope`, every threshold falls just short of the target: the hardest case."""
    numbers = _groups(rng, count, size)
    confidence, surest = rng.random(count), (1 - target) * (0.5 if slope else 1.05)
    is_right = special.ndtr(_noise(rng, numbers)) > surest + slope * (1 - confidence)
    worth_each = statistics.effective_count(is_right, numbers) / count
    threshold = statistics.least_confidence(
        statistics.coverage_curve(confidence, is_right), target, worth_each
    )
    return threshold is None or 1 - surest - slope * (1 - threshold) / 2 >= target


def familiar(count: int, rng) -> bool:
    """One more ordinary image lies within the limit. The manual says 98%."""
    *held_out, new = np.float32(
        np.sqrt(rng.chisquare(20, count + 1)) * rng.lognormal(0, 0.2, count + 1)
    )
    return new <= out_of_distribution.limit(np.array(held_out))


def statements(large: int = 2000) -> Iterator[tuple[str, list[Trial]]]:
    """Each with its cases: small and large counts, good and poor models, and groups of 8."""
    sizes = [(10, 1), (30, 1), (large, 1), (80, 8), (large, 8)]
    yield (
        "Accuracy, and a class's recall",
        [partial(share, count, true, size) for count, size in sizes for true in (0.6, 0.9, 0.985)],
    )
    yield (
        "Mean recall",
        [
            partial(mean_recall, counts, recalls, size)
            for counts, recalls in (
                ((95, 5), (0.99, 0.55)),
                ((15,) * 6, (0.98,) * 6),
                ((30, *(2,) * 30), (0.95, *(0.8,) * 30)),
                ((large // 2, large // 10, 20), (0.97, 0.8, 0.5)),
            )
            for size in (1, 8)
        ],
    )
    yield "The difference of two accuracies", [partial(difference, *case) for case in sizes]
    yield "The test of a difference", [partial(no_difference, *case) for case in sizes]
    yield (
        "The floor's test",
        [
            partial(no_better_than_guessing, counts, habits)
            for counts, habits in (
                ((8, 6), (0.5, 0.5)),
                ((95, 5), (0.9, 0.1)),
                ((95, 5), (0.5, 0.5)),
                ((60, 60, 60, 60, 3, 3), (0, 0, 0, 0, 0.5, 0.5)),
                ((large // 4,) * 4, (0.25,) * 4),
            )
        ],
    )
    yield (
        "Mean average precision",
        [
            partial(mean_average_precision, count, classes, signal)
            for count, classes in ((20, 5), (70, 5), (40, 20), (large // 4, 5))
            for signal in (0.5, 2, 4)
        ],
    )
    yield (
        "A class's average precision",
        [
            partial(class_average_precision, count, signal)
            for count in (15, large // 4)
            for signal in (0.5, 2, 4)
        ],
    )
    yield (
        "The difference of two of those means",
        [
            partial(precision_difference, count, signal)
            for count in (20, large // 8)
            for signal in (1.5, 4)
        ],
    )
    yield (
        "The floor's test, with several labels",
        [partial(random_ranking, count) for count in (20, large // 8)],
    )
    yield (
        "`review.precision`",
        [
            partial(review, count, target, slope, size)
            for count, size in ((100, 1), (400, 1), (5 * large, 1), (large, 8))
            for target in (0.95, 0.99)
            for slope in (0, 0.2)
        ],
    )
    yield "An ordinary image is not unfamiliar", [partial(familiar, n) for n in (5, 20, large)]


def held(trial: Trial, rounds: int) -> float:
    rng = np.random.default_rng(0)
    return float(np.mean([trial(rng) for _ in range(rounds)]))


def confidence(setup: Setup) -> None:
    print("\n| Statement | Cases | True in the worst | In the median |\n|---|--:|--:|--:|")
    for name, trials in statements():
        rates = [held(trial, _ROUNDS) for trial in trials]
        print(f"| {name} | {len(rates)} | {min(rates):.1%} | {np.median(rates):.1%} |", flush=True)
