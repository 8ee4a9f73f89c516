"""The evaluate component."""

from typing import Any

from kfp.dsl import HTML, Artifact, ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from shardline.components.image import component


@component
def evaluate(
    root: str,
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Output[Metrics],
    confusion: Output[ClassificationMetrics],
    report: Output[HTML],
    evaluation: Output[Artifact],
    settings: dict[str, Any] = {},
    run_id: str = "",
) -> None:
    """Scores the exported model and the champion on the same test images.

    Args:
        root: Where Shardline keeps datasets, models and history.
        dataset: From the shard step.
        model: From the train step.
        metrics: Accuracy and the figures per class.
        confusion: The confusion matrix.
        report: The verdict and its evidence.
        evaluation: The whole result as JSON, for the promote step.
        settings: Shardline's settings, when there is no scan step before this one.
        run_id: What the scan step returned.
    """
    from shardline import component_api

    component_api.evaluate(
        root, dataset, model, metrics, confusion, report, evaluation, settings, run_id
    )
