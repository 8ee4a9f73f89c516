"""The train component."""

from typing import Any

from kfp.dsl import Dataset, Input, Model, Output

from shardline.components.image import component


@component
def train(
    root: str,
    dataset: Input[Dataset],
    model: Output[Model],
    settings: dict[str, Any] = {},
    run_id: str = "",
    fail_later: bool = False,
    saved_model: bool = True,
) -> None:
    """Trains a classifier, resuming if an earlier attempt was cut short.

    Args:
        root: Where Shardline keeps datasets, models and history.
        dataset: From the shard step.
        model: The folder that holds the numbered SavedModel, as TensorFlow Serving expects it.
        settings: Shardline's settings, when there is no scan step before this one.
        run_id: What the scan step returned.
        fail_later: Leave a failure that would only recur for the evaluate step to raise, so that a
            retry does not start this step's costly machine again.
        saved_model: Without it, `model` is the model's own folder, which is all that the other
            steps need, and no copy of the backbone is written.
    """
    from shardline import component_api

    component_api.train(root, dataset, model, settings, run_id, fail_later, saved_model)
