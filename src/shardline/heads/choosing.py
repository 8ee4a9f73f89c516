"""Cross-validates each kind of head on the same folds, and takes the best one or an average."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from shardline.base import machine
from shardline.heads import ensemble, linear
from shardline.heads.ensemble import Ensemble, mean_of
from shardline.heads.head import Head, TrainingSet
from shardline.heads.linear import HeldOut, Problem, Solved
from shardline.heads.loss import Loss
from shardline.heads.warm_start import Candidate, WarmStart
from shardline.records.features import EARLIER_BLOCKS, POOLED, FeatureLayout
from shardline.records.models import LINEAR_HEADS, TriedHead
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows
from shardline.tasks.answers import Targets

AllFeatures = Callable[[Rows], Vectors]
"""Returns the features that heads may read of some rows, whose numbers are in ascending order."""

_LINEAR, _BLOCKS = LINEAR_HEADS
_MOST_BYTES = 1 << 30
"""The cap on the features that non-linear heads train on: about 8,700 DINOv2 images at 224 px."""
_FEWEST_IMAGES = 40
_LEAST_GAIN = 0.005
"""The smallest gain in loss that counts. Less is only more confidence in correct answers."""
_MOST_NEW_SHARE = 0.05
"""Heads are reused while new images add at most this share, in both number and summed loss."""
_ROWS_AT_ONCE = 256


def choose_heads(
    problem: Problem,
    layout: FeatureLayout,
    all_features: AllFeatures,
    loss: Loss,
    seed: int = 0,
    earlier: WarmStart | None = None,
    own_heads: Sequence[str] = (),
) -> Solved:
    """Fits every head whose features the model has, and returns the best calibrated ensemble.

    `problem` has the pooled embeddings. The linear head on those is kept, unless an average of some
    heads beats its held-out loss by more than a standard error. `own_heads` are the user's.
    """
    kinds = ensemble.kinds_for(layout, own_heads)
    names = [_BLOCKS] * (EARLIER_BLOCKS in layout.names) + [kind.name for kind in kinds]
    if not (names and problem.held_out) or len(problem.rows) < _FEWEST_IMAGES:
        plain = linear.solve(problem, loss, earlier)
        return replace(plain, head=replace(plain.head, layout=layout))
    fingerprints, labels = problem.fingerprints(), problem.labels[problem.judged]
    if earlier and (
        others := _reusable_heads(earlier, names, problem, fingerprints, all_features, loss)
    ):
        plain, learnt = linear.solve(problem, loss, earlier, keeps_penalty=True), earlier.learnt
    else:
        plain, learnt = linear.solve(problem, loss, earlier), fingerprints
        others = _cross_validate(problem, layout, kinds, all_features, loss, seed)
    candidates = plain.warm_start.candidates | others
    warm_start = WarmStart(
        plain.warm_start.inverse_penalty, candidates, learnt, fingerprints[problem.judged]
    )

    heads, logits = {_LINEAR: plain.head}, {_LINEAR: plain.held_out.logits}
    for name, candidate in others.items():
        fit = loss.calibrate(candidate.held_out, labels)
        heads[name] = candidate.head.scaled(1 / fit.temperature, fit.offsets)
        logits[name] = fit.applied(candidate.held_out)

    def averaged(members: tuple[str, ...]) -> tuple[Ensemble, Vectors]:
        if len(members) == 1:
            return heads[members[0]], logits[members[0]]
        mean = np.mean([logits[name] for name in members], 0)
        fit = loss.calibrate(mean, labels, is_recalibration=True)
        head = mean_of([heads[name] for name in members])
        return head.scaled(1 / fit.temperature, fit.offsets), fit.applied(mean)

    subsets = [s for n in range(len(candidates)) for s in itertools.combinations(candidates, n + 1)]
    losses = {members: loss.judged(averaged(members)[1], labels) for members in subsets}
    best = min(subsets, key=lambda members: float(losses[members].mean()))
    gains = losses[_LINEAR,] - losses[best]
    if gains.mean() <= max(_LEAST_GAIN, gains.std() / len(gains) ** 0.5):
        best = (_LINEAR,)
    tried = [
        TriedHead(
            name=name,
            loss=float(losses[name,].mean()),
            accuracy=loss.accuracy(logits[name], labels),
            is_used=name in best,
        )
        for name in candidates
    ]
    head, held_out = averaged(best)
    summary = plain.summary.replace(held_out_accuracy=loss.accuracy(held_out, labels), tried=tried)
    answers = HeldOut(plain.held_out.rows, held_out)
    return Solved(replace(head, layout=layout), summary, answers, warm_start)


def _reusable_heads(
    earlier: WarmStart,
    names: list[str],
    problem: Problem,
    fingerprints: Rows,
    all_features: AllFeatures,
    loss: Loss,
) -> dict[str, Candidate] | None:
    """Returns the last run's heads, or None if they must be fitted again.

    They are reused if all their training images are unchanged, and the new images are few and add
    little loss.
    """
    learnt, judged = earlier.learnt, fingerprints[problem.judged]
    if len(fingerprints) > (1 + _MOST_NEW_SHARE) * len(learnt):
        return None
    if earlier.candidates.keys() != {_LINEAR, *names} or not np.isin(learnt, fingerprints).all():
        return None
    if [fold for fold in earlier.candidates[names[-1]].members if fold >= 0] != problem.held_out:
        return None
    row_of = {fingerprint: row for row, fingerprint in enumerate(earlier.judged.tolist())}
    rows = np.array([row_of.get(fingerprint, -1) for fingerprint in judged.tolist()])
    new = np.flatnonzero(rows < 0)
    new = new[np.argsort(problem.judged[new])]
    places = problem.judged[new]
    vectors = all_features(problem.rows[places])
    reused = {}
    for name in names:
        members, before = earlier.candidates[name]
        logits = before[rows]
        for at, fold, features in zip(new, problem.folds[places], vectors, strict=True):
            logits[at] = members[fold].logits(features[None])[0]
        reused[name] = Candidate(members, logits)
    mean_logits = np.mean([candidate.held_out for candidate in reused.values()], 0)
    labels, is_learnt = problem.labels[problem.judged], np.isin(judged, learnt)
    losses = loss.judged(loss.calibrate(mean_logits, labels).applied(mean_logits), labels)
    adds_little = losses[~is_learnt].sum() <= _MOST_NEW_SHARE * losses[is_learnt].sum()
    return reused if adds_little else None


def _cross_validate(
    problem: Problem,
    layout: FeatureLayout,
    kinds: list[type[Head]],
    all_features: AllFeatures,
    loss: Loss,
    seed: int,
) -> dict[str, Candidate]:
    """Fits each kind of head once for each held-out fold.

    Large datasets are subsampled for fitting, but every held-out image is scored.
    """
    label_numbers = _label_numbers(problem.labels)
    width = layout.end_of(layout.for_heads) or problem.vectors.shape[1]
    sample = balanced_sample(label_numbers, _MOST_BYTES // (4 * width))
    places = np.union1d(sample, problem.judged)
    vectors, folds = all_features(problem.rows[places]), problem.folds[places]
    features, labels = layout.split(vectors), problem.labels[sample]
    image_weights, remaining_loss = loss.as_image_weights(labels)
    weights = _sampling_weights(label_numbers, sample) * image_weights
    data = TrainingSet(
        features, np.searchsorted(places, sample), labels, problem.classes, remaining_loss
    )
    no_kernel = np.zeros((features[POOLED].shape[1], problem.classes), np.float32)

    def without_fold(job: tuple[type[Head], int]) -> tuple[Ensemble, Vectors]:
        kind, fold = job
        head, bias = kind.fit(data, weights * (problem.folds[sample] != fold), seed + fold)
        fitted, rows = Ensemble(no_kernel, bias, (head,), layout), np.flatnonzero(folds == fold)
        parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        return fitted, np.concatenate([fitted.logits(vectors[part]) for part in parts])

    with threadpool_limits(1):  # Each fit has a core to itself.
        jobs = list(itertools.product(kinds, problem.held_out))
        fits = dict(zip(jobs, machine.in_threads(without_fold, jobs, machine.cores()), strict=True))
    candidates = {}
    if EARLIER_BLOCKS in features:
        wider = problem._replace(
            vectors=np.hstack([features[POOLED], features[EARLIER_BLOCKS]]),
            rows=np.arange(len(places)),
            labels=problem.labels[places],
            folds=folds,
        )
        solved, logits = linear.solve(wider, loss).warm_start.candidates[_LINEAR]
        members = {fold: replace(head, layout=layout) for fold, head in solved.items()}
        candidates[_BLOCKS] = Candidate(members, logits)
    for kind in kinds:
        members = {fold: fits[kind, fold][0] for fold in problem.held_out}
        logits = np.concatenate([fits[kind, fold][1] for fold in problem.held_out])
        candidates[kind.name] = Candidate(members, logits)
    return candidates


def _label_numbers(labels: Targets) -> Rows:
    """Returns for each image a number that identifies its label, or its set of labels."""
    return np.unique(labels.reshape(len(labels), -1), axis=0, return_inverse=True)[1].ravel()


def balanced_sample(label_numbers: Rows, most: int) -> Rows:
    """Picks at most `most` images, from each label in turn, so that rare labels keep all theirs."""
    order = np.argsort(label_numbers, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(label_numbers[order], label_numbers[order])
    return np.sort(order[np.lexsort((order, ranks))[:most]])


def _sampling_weights(label_numbers: Rows, sample: Rows) -> Vectors:
    """Returns how many images of the dataset each sampled image represents."""
    sampled = label_numbers[sample]
    return np.asarray(np.bincount(label_numbers)[sampled] / np.bincount(sampled)[sampled])
