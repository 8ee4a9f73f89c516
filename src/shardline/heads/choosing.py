"""Tries each kind of head on the same held-out images, and takes the best or an average."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from shardline.base import machine
from shardline.heads import linear
from shardline.heads.head import Head
from shardline.heads.linear import HeldOut, Problem, Solved
from shardline.heads.loss import Loss
from shardline.heads.patches import PatchTrainer
from shardline.records.models import FeatureLayout, HeadName, TriedHead
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows
from shardline.tasks.task import Targets

_MOST_BYTES = 1 << 30
"""Of the features that the other heads learn from: about 8,700 images at 224 px."""
_FEWEST_IMAGES = 40
_LEAST_GAIN = 0.005
"""In loss. Less is only more confidence in answers that are right already."""
_ROWS_AT_ONCE = 256


class _Candidate(NamedTuple):
    head: Head
    held_out: Vectors
    """Its logits, as `Problem.judged` orders the images."""


def best(
    problem: Problem,
    layout: FeatureLayout | None,
    details: Callable[[Rows], Vectors],
    loss: Loss,
    seed: int = 0,
) -> Solved:
    """`problem` has the summaries. `details` gives the whole features of some of its rows.

    The linear head on the summaries stays, unless others beat it by more than luck would.
    """
    plain, labels = linear.solve(problem, loss), problem.labels[problem.judged]
    if not (layout and problem.held_out) or len(problem.rows) < _FEWEST_IMAGES:
        return replace(plain, head=replace(plain.head, layout=layout))
    candidates: dict[HeadName, _Candidate]
    candidates = {"linear": _Candidate(plain.head, plain.held_out.logits)}
    candidates |= _in_detail(problem, layout, details, loss, seed)

    def averaged(names: tuple[HeadName, ...], is_again: bool = True) -> _Candidate:
        logits = np.mean([candidates[name].held_out for name in names], 0)
        fit = loss.calibrate(logits, labels, is_again)
        head = _mean([candidates[name].head for name in names])
        return _Candidate(head.scaled(1 / fit.temperature, fit.offsets), fit.applied(logits))

    candidates = {name: averaged((name,), name in ("linear", "blocks")) for name in candidates}
    teams = [t for n in range(len(candidates)) for t in itertools.combinations(candidates, n + 1)]
    losses = {team: loss.judged(averaged(team).held_out, labels) for team in teams}
    team = min(teams, key=lambda names: float(losses[names].mean()))
    gains = losses["linear",] - losses[team]
    if gains.mean() <= max(_LEAST_GAIN, gains.std() / len(gains) ** 0.5):
        team = ("linear",)
    tried = [
        TriedHead(
            name=name,
            loss=float(losses[name,].mean()),
            accuracy=loss.accuracy(candidate.held_out, labels),
            is_used=name in team,
        )
        for name, candidate in candidates.items()
    ]
    head, logits = (plain.head, plain.held_out.logits) if team == ("linear",) else averaged(team)
    summary = plain.summary.replace(held_out_accuracy=loss.accuracy(logits, labels), tried=tried)
    return Solved(replace(head, layout=layout), summary, HeldOut(plain.held_out.rows, logits))


def _in_detail(
    whole: Problem, layout: FeatureLayout, details: Callable[[Rows], Vectors], loss: Loss, seed: int
) -> dict[HeadName, _Candidate]:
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

    def without_fold(job: tuple[bool, int]) -> _Candidate:
        is_peak, fold = job
        drawn = odds * (whole.folds[sample] != fold)
        head = trainer.fit(whole.labels[sample], drawn, whole.classes, loss, is_peak, seed + fold)
        rows = np.flatnonzero(problem.folds == fold)
        parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        return _Candidate(head, np.concatenate([head.logits(vectors[part]) for part in parts]))

    def of_all_folds(members: list[_Candidate]) -> _Candidate:
        logits = np.concatenate([member.held_out for member in members])
        return _Candidate(_mean([member.head for member in members]), logits)

    with threadpool_limits(1):  # Each has a core to itself.
        jobs = itertools.product((False, True), whole.held_out)
        members = list(machine.in_threads(without_fold, jobs, machine.cores()))
    blocks = linear.solve(problem, loss)
    return {
        "blocks": _Candidate(blocks.head, blocks.held_out.logits),
        "attention": of_all_folds(members[: len(whole.held_out)]),
        "peak": of_all_folds(members[len(whole.held_out) :]),
    }


def _mean(heads: list[Head]) -> Head:
    return sum(heads[1:], heads[0]).scaled(1 / len(heads))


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
