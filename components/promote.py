"""The promote component."""

from typing import Any

from kfp.dsl import Artifact, Input

from shardline.components.image import component


@component
def promote(
    root: str,
    evaluation: Input[Artifact],
    settings: dict[str, Any] = {},
    run_id: str = "",
) -> str:
    """Ends the run, and makes its model the champion if the verdict allows.

    Args:
        root: Where Shardline keeps datasets, models and history.
        evaluation: From the evaluate step.
        settings: Shardline's settings, when there is no scan step before this one.
        run_id: What the scan step returned.

    Returns:
        `promoted` or `kept`.
    """
    from shardline import component_api

    return component_api.promote(root, evaluation, settings, run_id)
