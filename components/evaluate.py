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
    from shardline.registry import runs
    from shardline.steps import artifacts
    from shardline.steps import evaluate as step

    run = runs.join_or_start(root, run_id, "evaluate", settings)
    result = step.evaluate(
        run, artifacts.id_of(model, "models"), artifacts.id_of(dataset, "datasets")
    )
    artifacts.fill_metrics(metrics, confusion, result)
    artifacts.point(report, run, result["report"])
    artifacts.point(evaluation, run, run.file("evaluate.json"))
