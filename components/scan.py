"""The scan component."""

from typing import Any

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
        run_id: A name for the run; by default it follows from `job`, or else is new.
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
