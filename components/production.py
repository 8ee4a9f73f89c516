"""The components that use a model."""

from typing import Any

from kfp.dsl import HTML, Metrics, Output

from shardline.components.image import component


@component
def predict(
    root: str,
    source: str,
    table: str,
    model: str = "",
    top_k: int = 1,
    settings: dict[str, Any] = {},
) -> int:
    """Labels a folder of images with the champion. A retry resumes from the finished parts.

    Args:
        root: Where Shardline keeps datasets, models and history.
        source: A folder of images.
        table: The file to write: Parquet if its name ends in .parquet, and otherwise CSV.
        model: The id of a model other than the champion.
        top_k: How many labels per image.
        settings: Shardline's settings that say where the Beam job runs.

    Returns:
        How many images were labelled.
    """
    from shardline import component_api

    return component_api.predict(root, source, table, model, top_k, settings)


@component
def drift(
    root: str,
    source: str,
    metrics: Output[Metrics],
    report: Output[HTML],
    model: str = "",
    false_alarms: float = 0.01,
    fail: bool = False,
) -> bool:
    """Tests whether some images have drifted from those that the champion was trained on.

    Args:
        root: Where Shardline keeps datasets, models and history.
        source: A folder of images, which need no labels.
        metrics: Each test's p-value.
        report: The verdict, and a gallery of what is new.
        model: The id of a model other than the champion.
        false_alarms: The highest acceptable false alarm rate.
        fail: Fail if the images have drifted, so that pipeline monitoring raises an alert.

    Returns:
        Whether the images have drifted.
    """
    from shardline import component_api

    return component_api.drift(root, source, metrics, report, model, false_alarms, fail)
