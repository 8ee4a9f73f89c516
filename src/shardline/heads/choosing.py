"""Tries each kind of head on the same held-out images, and takes the best or an average."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from shardline.base import machine
from shardline.heads import linear
from shardline.heads.head import Head, mean_of
from shardline.heads.linear import HeldOut, Problem, Solved
from shardline.heads.loss import Loss
from shardline.heads.memory import Candidate, Memory
from shardline.heads.patches import PatchTrainer
from shardline.records.models import FeatureLayout, HeadName, TriedHead
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows
from shardline.tasks.task import Targets

Details = Callable[[Rows], Vectors]
"""Gives the whole features of some rows, which are in order."""

_IN_DETAIL: tuple[HeadName, ...] = ("blocks", "attention", "peak")
_MOST_BYTES = 1 << 30
"""Of the features that those heads learn from: about 8,700 images at 224 px."""
_FEWEST_IMAGES = 40
_LEAST_GAIN = 0.005
"""In loss. Less is only more confidence in answers that are right already."""
_LITTLE_TO_LEARN = 0.05
"""New images, as a share of the others, both in number and in summed loss."""
_ROWS_AT_ONCE = 256


def best(
    problem: Problem,
    layout: FeatureLayout | None,
    details: Details,
    loss: Loss,
    seed: int = 0,
    earlier: Memory | None = None,
) -> Solved:
    """`problem` has the summaries. The linear head on those stays, unless others beat it by more
    than luck would.
    """
    if not (layout and problem.held_out) or len(problem.rows) < _FEWEST_IMAGES:
        plain = linear.solve(problem, loss, earlier)
        return replace(plain, head=replace(plain.head, layout=layout))
    fingerprints, labels = problem.fingerprints(), problem.labels[problem.judged]
    if earlier and (others := _kept(earlier, problem, fingerprints, details, loss)):
        plain, learnt = linear.solve(problem, loss, earlier, keeps_penalty=True), earlier.learnt
    else:
        plain, learnt = linear.solve(problem, loss, earlier), fingerprints
        others = _fitted(problem, layout, details, loss, seed)
    candidates = plain.memory.candidates | others
    memory = Memory(plain.memory.inverse_penalty, candidates, learnt, fingerprints[problem.judged])

    heads, logits = {"linear": plain.head}, {"linear": plain.held_out.logits}
    for name, candidate in others.items():
        fit = loss.calibrate(candidate.held_out, labels)
        heads[name] = candidate.head.scaled(1 / fit.temperature, fit.offsets)
        logits[name] = fit.applied(candidate.held_out)

    def averaged(team: tuple[HeadName, ...]) -> tuple[Head, Vectors]:
        if len(team) == 1:
            return heads[team[0]], logits[team[0]]
        mean = np.mean([logits[name] for name in team], 0)
        fit = loss.calibrate(mean, labels, is_again=True)
        head = mean_of([heads[name] for name in team])
        return head.scaled(1 / fit.temperature, fit.offsets), fit.applied(mean)

    teams = [t for n in range(len(candidates)) for t in itertools.combinations(candidates, n + 1)]
    losses = {team: loss.judged(averaged(team)[1], labels) for team in teams}
    team = min(teams, key=lambda names: float(losses[names].mean()))
    gains = losses["linear",] - losses[team]
    if gains.mean() <= max(_LEAST_GAIN, gains.std() / len(gains) ** 0.5):
        team = ("linear",)
    tried = [
        TriedHead(
            name=name,
            loss=float(losses[name,].mean()),
            accuracy=loss.accuracy(logits[name], labels),
            is_used=name in team,
        )
        for name in candidates
    ]
    head, held_out = averaged(team)
    summary = plain.summary.replace(held_out_accuracy=loss.accuracy(held_out, labels), tried=tried)
    answers = HeldOut(plain.held_out.rows, held_out)
    return Solved(replace(head, layout=layout), summary, answers, memory)


def _kept(
    earlier: Memory, problem: Problem, fingerprints: Rows, details: Details, loss: Loss
) -> dict[HeadName, Candidate] | None:
    """The earlier heads, if all that they learnt still holds, and new images add little to it."""
    learnt, judged = earlier.learnt, fingerprints[problem.judged]
    if len(fingerprints) > (1 + _LITTLE_TO_LEARN) * len(learnt):
        return None
    is_same_folds = list(earlier.candidates["peak"].members) == problem.held_out
    if not (is_same_folds and np.isin(learnt, fingerprints).all()):
        return None
    row_of = {fingerprint: row for row, fingerprint in enumerate(earlier.judged.tolist())}
    rows = np.array([row_of.get(fingerprint, -1) for fingerprint in judged.tolist()])
    new = np.flatnonzero(rows < 0)
    new = new[np.argsort(problem.judged[new])]
    places = problem.judged[new]
    vectors = details(problem.rows[places])
    kept = {}
    for name in _IN_DETAIL:
        members, before = earlier.candidates[name]
        logits = before[rows]
        for at, fold, features in zip(new, problem.folds[places], vectors, strict=True):
            logits[at] = members[fold].logits(features[None])[0]
        kept[name] = Candidate(members, logits)
    together = np.mean([candidate.held_out for candidate in kept.values()], 0)
    labels, is_learnt = problem.labels[problem.judged], np.isin(judged, learnt)
    losses = loss.judged(loss.calibrate(together, labels).applied(together), labels)
    return kept if losses[~is_learnt].sum() <= _LITTLE_TO_LEARN * losses[is_learnt].sum() else None


def _fitted(
    whole: Problem, layout: FeatureLayout, details: Details, loss: Loss, seed: int
) -> dict[HeadName, Candidate]:
    """They learn from a sample if the images are many, and are judged on all that are held out."""
    kinds = _kinds(whole.labels)
    sample = _sample(kinds, _MOST_BYTES // (4 * layout.width))
    places = np.union1d(sample, whole.judged)
    vectors = details(whole.rows[places])
    problem = whole._replace(
        vectors=vectors[:, : layout.pooled],
        rows=np.arange(len(places)),
        labels=whole.labels[places],
        folds=whole.folds[places],
    )
    odds = _stands_for(kinds, sample)
    if loss.class_weights and not loss.task.has_thresholds:
        odds *= np.array(loss.class_weights)[whole.labels[sample]]
    trainer = PatchTrainer(vectors, np.searchsorted(places, sample), layout)

    def without_fold(job: tuple[bool, int]) -> tuple[Head, Vectors]:
        is_peak, fold = job
        drawn = odds * (whole.folds[sample] != fold)
        head = trainer.fit(whole.labels[sample], drawn, whole.classes, loss, is_peak, seed + fold)
        rows = np.flatnonzero(problem.folds == fold)
        parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        return head, np.concatenate([head.logits(vectors[part]) for part in parts])

    def of_all_folds(fits: list[tuple[Head, Vectors]]) -> Candidate:
        heads, logits = zip(*fits, strict=True)
        return Candidate(dict(zip(whole.held_out, heads, strict=True)), np.concatenate(logits))

    with threadpool_limits(1):  # Each has a core to itself.
        jobs = itertools.product((False, True), whole.held_out)
        fits = list(machine.in_threads(without_fold, jobs, machine.cores()))
    return {
        "blocks": linear.solve(problem, loss).memory.candidates["linear"],
        "attention": of_all_folds(fits[: len(whole.held_out)]),
        "peak": of_all_folds(fits[len(whole.held_out) :]),
    }


def _kinds(labels: Targets) -> Rows:
    return np.unique(labels.reshape(len(labels), -1), axis=0, return_inverse=True)[1].ravel()


def _sample(kinds: Rows, most: int) -> Rows:
    """The places of at most so many images: the first of each label, so rare ones keep them all."""
    order = np.argsort(kinds, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(kinds[order], kinds[order])
    return np.sort(order[np.lexsort((order, ranks))[:most]])


def _stands_for(kinds: Rows, sample: Rows) -> Vectors:
    """How many images each of the sample stands for."""
    return np.asarray(np.bincount(kinds)[kinds[sample]] / np.bincount(kinds[sample])[kinds[sample]])
