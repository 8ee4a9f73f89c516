"""The components of the pipeline's steps, and of its exit handler."""

from typing import Any, NamedTuple

from kfp.dsl import (
    HTML,
    Artifact,
    ClassificationMetrics,
    Dataset,
    Input,
    Metrics,
    Model,
    Output,
    PipelineTaskFinalStatus,
)

from shardline.components.image import component


@component
def scan(
    source: str,
    root: str,
    settings: dict[str, Any] = {},
    run_id: str = "",
    job: str = "",
    force: bool = False,
    model_name: str = "",
    image_size: int = 0,
    epochs: int = 0,
    batch_size: int = 0,
    learning_rate: float = 0.0,
    job_name: str = "",
) -> str:
    """Opens a run, and lists and identifies the images of a source.

    Args:
        source: The labelled images: a path, or a gs:// or s3:// URI.
        root: Where Shardline keeps datasets, models and history.
        settings: Shardline's settings, nested or with dotted keys.
        run_id: A name for the run; by default it is derived from `job`, or else generated.
        job: The pipeline job's unique id.
        force: Train even if nothing has changed.
        model_name: Overrides model.name, unless empty.
        image_size: Overrides data.image_size, unless 0.
        epochs: Overrides train.epochs, unless 0.
        batch_size: Overrides train.batch_size, unless 0.
        learning_rate: Overrides train.learning_rate, unless 0.
        job_name: The pipeline job's name, which makes the run's id easier to recognise.

    Returns:
        The run's id if there is something new to train on, and otherwise the empty string.
    """
    from shardline import component_api

    return component_api.scan(
        source,
        root,
        settings,
        run_id,
        job,
        force,
        job_name,
        model_name=model_name,
        image_size=image_size,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
    )


@component
def shard(
    root: str,
    dataset: Output[Dataset],
    report: Output[HTML],
    source: str = "",
    settings: dict[str, Any] = {},
    run_id: str = "",
) -> NamedTuple("Outputs", [("gcp_resources", str)]):  # type: ignore[valid-type]
    """Writes labelled images as resized, well-mixed TFRecords, with a Beam job.

    Args:
        root: Where Shardline keeps datasets, models and history.
        dataset: The folder of the dataset's manifest.
        report: What was found, and what was left out and why.
        source: The labelled images, when there is no scan step before this one.
        settings: Shardline's settings, when there is no scan step before this one.
        run_id: What the scan step returned.

    Returns:
        gcp_resources: The Dataflow jobs that ran, which the Vertex AI console links to.
    """
    from shardline import component_api

    return component_api.shard(root, dataset, report, source, settings, run_id)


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
        fail_later: If a retry would fail in the same way, let the evaluate step raise the failure,
            so that retries do not start this step's costly machine again.
        saved_model: Whether to write the SavedModel. If false, `model` is the model's own folder,
            which is all that the other steps need, and no copy of the backbone is written.
    """
    from shardline import component_api

    component_api.train(root, dataset, model, settings, run_id, fail_later, saved_model)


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
        metrics: Accuracy and the per-class metrics.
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


@component
def record_ending(
    root: str, status: PipelineTaskFinalStatus, run_id: str = "", job: str = "", job_name: str = ""
) -> None:
    """Records a run's failure in the history, if the step that failed could not do so.

    Args:
        root: Where Shardline keeps datasets, models and history.
        status: How the pipeline ended; KFP supplies it.
        run_id: As given to the scan step.
        job: As given to the scan step.
        job_name: As given to the scan step.
    """
    from shardline import component_api

    component_api.record_ending(root, status, run_id, job, job_name)
