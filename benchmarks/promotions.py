"""A year of daily runs before the real gate, with simulated models whose true scores are known.

Each image has a difficulty that all models share. Each model adds noise of its own, image by image
and class by class, so that two equal ones disagree on about 7% of the images, as two trainings of a
small network from scratch do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from benchmarks.harness import Setup
from shardline.evaluation import gate
from shardline.evaluation.comparison import Comparison
from shardline.records.evaluations import ClassScore, LeftOut, Metrics
from shardline.settings import Gate
from shardline.tasks.paired import Paired, Tally

DAYS, YEARS, SIZES = 365, 20, (100, 300, 3000)
SHARES = np.array([0.3, 0.2, 0.15, 0.15, 0.1, 0.1])
RECALLS = np.array([0.96, 0.93, 0.9, 0.9, 0.85, 0.74])
"""Of the first model. Its accuracy is 90%."""
_OWN_NOISE, _CLASS_NOISE = 0.15**0.5, 0.03
_NEW_EACH_DAY = 0.002
"""The share of the test images that are replaced."""

Recalls = Callable[[int, np.ndarray], np.ndarray]
"""A run's challenger, from its day and the champion's true recalls."""


@dataclass
class Model:
    recalls: np.ndarray
    noise: np.ndarray


@dataclass
class Year:
    promoted: list[bool] = field(default_factory=list)
    served: list[np.ndarray] = field(default_factory=list)
    """Each day's true recalls."""

    def deepest_drop(self, weights: np.ndarray) -> float:
        scores = np.array(self.served) @ weights
        return float((np.maximum.accumulate(scores) - scores).max())


class Line:
    """A root: its test images, its champion, and what the gate has handed on."""

    def __init__(self, images: int, seed: int, held_out: int = 0) -> None:
        self.rng, self.images = np.random.default_rng(seed), images
        classes = np.repeat(np.arange(len(SHARES)), np.round(SHARES * images).astype(int))
        self.classes = np.tile(classes, 1 + held_out)
        self.difficulty = self.rng.normal(size=len(self.classes))
        self.is_old = np.ones(len(self.classes), bool)
        self.champion, self.standing = self.trained(RECALLS), gate.Standing()

    def trained(self, recalls: np.ndarray) -> Model:
        wobble = self.rng.normal(0, _CLASS_NOISE, len(recalls))
        noise = self.rng.normal(size=len(self.classes))
        return Model(special.ndtr(special.ndtri(recalls.clip(0.001, 0.999)) + wobble), noise)

    def is_right(self, model: Model) -> np.ndarray:
        hardness = (1 - _OWN_NOISE**2) ** 0.5 * self.difficulty + _OWN_NOISE * model.noise
        return hardness < special.ndtri(model.recalls)[self.classes]

    def renew_some_images(self) -> None:
        new = self.rng.random(len(self.classes)) < _NEW_EACH_DAY
        self.difficulty[new], self.champion.noise[new] = self.rng.normal(size=(2, new.sum()))
        self.is_old[new] = False

    def decision(self, challenger: Model):
        ours, theirs = self.is_right(challenger), self.is_right(self.champion)
        is_test = np.arange(len(ours)) < self.images

        def compared(evidence: str, chosen: np.ndarray) -> Comparison:
            kinds = (chosen, chosen & theirs, chosen & ours & ~theirs, chosen & theirs & ~ours)
            counts = np.array([np.bincount(self.classes[k], minlength=len(SHARES)) for k in kinds])
            by_class = {str(c): Tally(*row) for c, row in enumerate(counts.T.tolist()) if row[0]}
            overall = Tally(*counts.sum(1).tolist())
            return Comparison("", evidence, [], [], LeftOut(), Paired(overall, by_class))

        comparisons = [compared("test", is_test), compared("accepted", is_test & self.is_old)]
        if not is_test.all():
            comparisons.append(compared("held_out", np.ones_like(is_test)))
        row = ClassScore(precision=1, recall=1, f1=1, count=1)
        metrics = Metrics.model_construct(
            count=self.images, accuracy=1, per_class=dict.fromkeys(map(str, range(6)), row)
        )
        return gate.decide(metrics, comparisons, Gate(), standing=self.standing)

    def run(self, recalls: np.ndarray) -> bool:
        self.renew_some_images()
        decision = self.decision(challenger := self.trained(recalls))
        if decision.promote:
            self.champion, self.standing = (
                challenger,
                gate.Standing(decision.cumulative_regressions),
            )
            self.is_old[:] = True
        return decision.promote


def year(line: Line, challengers: Recalls, days: int = DAYS) -> Year:
    lived, aimed = Year(), RECALLS
    for day in range(days):
        recalls = challengers(day, aimed)
        lived.promoted.append(line.run(recalls))
        aimed = recalls if lived.promoted[-1] else aimed
        lived.served.append(aimed)
    return lived


def equal(day: int, champion: np.ndarray) -> np.ndarray:
    return RECALLS


def sliding(day: int, champion: np.ndarray) -> np.ndarray:
    return champion - 0.01


def one_class_sliding(day: int, champion: np.ndarray) -> np.ndarray:
    return champion - 0.05 * (np.arange(len(champion)) == 4)


def mixed(rng: np.random.Generator) -> Recalls:
    return lambda day, champion: RECALLS + rng.choice([-0.1, -0.05, 0, 0.02])


def passing(line: Line, change: float, tries: int = 25) -> float:
    """The share of challengers, so much better than the first model, that would be promoted now."""
    models = (line.trained(RECALLS + change) for _ in range(tries))
    return float(np.mean([line.decision(model).promote for model in models]))


def a_year(setup: Setup) -> None:
    cases = [(images, held_out) for held_out in (1, 9) for images in SIZES]
    changes = (-0.1, -0.05, -0.02, 0.0, 0.02)
    titles = "".join(f" {100 * change:+.0f} points |" for change in changes)
    print(f"\n| Test images | Held out | Equal, all year |{titles}\n|--:|--:|--:|{'--:|' * 5}")
    for images, held_out in cases:
        rates = []
        for seed in range(YEARS):
            lived = year(line := Line(images, seed, held_out), equal)
            rates.append([np.mean(lived.promoted), *(passing(line, c) for c in changes)])
        cells = "".join(f" {rate:.0%} |" for rate in np.mean(rates, 0))
        print(f"| {images:,} | {images * held_out:,} |{cells}", flush=True)

    print("\n| Test images | Held out | Mixed | All sliding | One class sliding |")
    print("|--:|--:|--:|--:|--:|")
    for images, held_out in cases:
        deepest = [
            [
                year(Line(images, seed, held_out), challengers).deepest_drop(weights)
                for challengers, weights in (
                    (mixed(np.random.default_rng(seed)), SHARES),
                    (sliding, SHARES),
                    (one_class_sliding, np.arange(6) == 4),
                )
            ]
            for seed in range(YEARS)
        ]
        pairs = zip(np.median(deepest, 0), np.max(deepest, 0), strict=True)
        cells = "".join(f" {100 * usual:.0f} ({100 * worst:.0f}) |" for usual, worst in pairs)
        print(f"| {images:,} | {images * held_out:,} |{cells}", flush=True)
