"""Fits heads to the features of a frozen backbone, whatever hardware has computed those."""

from typing import NamedTuple

import numpy as np

from shardline.heads.ensemble import Ensemble
from shardline.heads.linear import MOST_HELD_OUT, HeldOut
from shardline.records.models import Hardware, Training
from shardline.registry.features import Features
from shardline.tasks.inspection import ANOMALY
from shardline.training import held_out
from shardline.training.plan import TrainingPlan

_CERTAIN = 12.0


class FrozenFit(NamedTuple):
    """The chosen heads, the thresholds fitted on held-out answers, and the training record."""

    heads: Ensemble
    fitted: held_out.HeldOutFit
    training: Training


def fit(
    plan: TrainingPlan, features: Features, hardware: Hardware, runtime: str, hosts: int = 1
) -> FrozenFit:
    """Chooses and calibrates the heads. `runtime` names what computed the features.

    Several hosts must all get the same result, so they do not warm-start from the last run's heads.
    """
    summary = None
    if plan.recipe.normal_class and plan.recipe.normal_class.is_alone:
        heads, answers = _always_anomaly(plan, features)
    else:
        if hosts == 1:
            solved = plan.solve_from_last_run(features)
        else:
            solved = plan.solve(features, np.ones(len(features.images), bool))
        heads, answers, summary = solved.head, solved.held_out, solved.summary
    precision = plan.settings.review.precision
    fitted = held_out.fit(plan.dataset, plan.recipe, features, answers, precision, is_frozen=True)
    training = Training(
        batch_size=plan.recipe.batch_size,
        mode="frozen",
        accelerator=hardware.kind,
        replicas=hardware.replicas,
        validation_accuracy=summary and summary.held_out_accuracy,
        tensorboard=f"tensorboard/{plan.key}",
        embedded=features.embedded,
        backbone_runtime=runtime,
        solved_head=summary,
        validation=fitted.validation,
        out_of_fold=fitted.overall,
    )
    return FrozenFit(heads, fitted, training)


def _always_anomaly(plan: TrainingPlan, features: Features) -> tuple[Ensemble, HeldOut]:
    """Returns the head for good parts alone, and its logits for them.

    It has nothing to learn. It says `anomaly`, and the anomaly score overrules it for a good part.
    """
    bias = np.array([_CERTAIN * (name == ANOMALY) for name in plan.classes], np.float32)
    kernel = np.zeros((features.vectors.shape[1], len(bias)), np.float32)
    rows = np.arange(min(len(features.images), MOST_HELD_OUT))
    answers = HeldOut(rows, np.tile(bias, (len(rows), 1)))
    return Ensemble(kernel, bias, (), features.store.layout), answers
