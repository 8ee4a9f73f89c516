"""Mixes the logits of the class names into a fitted model's, as far as held-out images favour."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardline.heads.class_names import NamesHead
from shardline.heads.ensemble import Ensemble
from shardline.heads.head import TrainingSet
from shardline.heads.linear import HeldOut, Problem, Solved
from shardline.heads.loss import Loss
from shardline.records.features import TEXT_ALIGNED
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows

_SHARES = np.linspace(0, 1, 11)[:-1].tolist()
"""The shares of the names that are tried. The labels always keep some say."""
_LEAST_GAIN = 0.005


def with_names(
    solved: Solved,
    problem: Problem,
    texts: Vectors,
    text_aligned: Callable[[Rows], Vectors],
    loss: Loss,
) -> Solved:
    """Returns the model with the names mixed in, or unchanged if they do not help.

    `texts` has a unit vector for each class, and `text_aligned` returns that feature for some rows.
    The names get the least share whose held-out loss is within a standard error of the best. With
    few labels, cross-validation flatters them, as each fold's head lacks a fifth of the labels.
    """
    rows, ours = solved.held_out
    if not len(rows):
        return solved
    labels, embeddings = problem.labels[problem.judged], text_aligned(rows)
    kinds = np.unique(labels.reshape(len(rows), -1), axis=0, return_inverse=True)[1].ravel()
    every = np.arange(len(rows))
    data = TrainingSet({TEXT_ALIGNED: embeddings}, every, labels, problem.classes, loss, texts)
    head, bias = NamesHead.fit(data, (1 / np.bincount(kinds)[kinds]).astype(np.float32), 0)
    theirs = head.logits(embeddings) + bias

    mixed = [(1 - share) * ours + share * theirs for share in _SHARES]
    fits = [loss.calibrate(logits, labels, is_recalibration=True) for logits in mixed]
    losses = [loss.judged(fit.applied(m), labels) for fit, m in zip(fits, mixed, strict=True)]
    best = min(losses, key=lambda one: float(one.mean()))
    at = next(
        at
        for at, excess in enumerate(one - best for one in losses)
        if excess.mean() <= max(_LEAST_GAIN, excess.std() / len(rows) ** 0.5)
    )
    share, fit = round(_SHARES[at], 1), fits[at]
    summary = solved.summary.replace(names_share=share)
    if not share:
        return replace(solved, summary=summary)
    names = Ensemble(0 * solved.head.kernel, bias, (head,), solved.head.layout)
    both = solved.head.scaled(1 - share) + names.scaled(share)
    return replace(
        solved,
        head=both.scaled(1 / fit.temperature, fit.offsets),
        summary=summary.replace(held_out_accuracy=fit.accuracy),
        held_out=HeldOut(rows, fit.applied(mixed[at])),
    )
