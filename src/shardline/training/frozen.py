"""Fits heads to the features of a frozen backbone, whatever hardware has computed those."""

from typing import NamedTuple

import numpy as np

from shardline.heads.ensemble import Ensemble
from shardline.records.models import Hardware, Training
from shardline.registry.features import Features
from shardline.training import held_out
from shardline.training.plan import TrainingPlan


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
    if hosts == 1:
        solved = plan.solve_from_last_run(features)
    else:
        solved = plan.solve(features, np.ones(len(features.images), bool))
    precision = plan.settings.review.precision
    fitted = held_out.fit(plan.dataset, features, solved.held_out, precision, is_frozen=True)
    training = Training(
        batch_size=plan.recipe.batch_size,
        mode="frozen",
        accelerator=hardware.kind,
        replicas=hardware.replicas,
        validation_accuracy=solved.summary.held_out_accuracy,
        tensorboard=f"tensorboard/{plan.key}",
        embedded=features.embedded,
        backbone_runtime=runtime,
        solved_head=solved.summary,
        validation=fitted.validation,
        out_of_fold=fitted.overall,
    )
    return FrozenFit(solved.head, fitted, training)
