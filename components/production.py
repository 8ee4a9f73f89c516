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
    """Labels a folder of images with the champion. A retry goes on from the finished parts.

    Args:
        root: Where Shardline keeps datasets, models and history.
        source: A folder of images.
        table: The file to write: Parquet if its name ends in .parquet, and otherwise CSV.
        model: The id of a model other than the champion.
        top_k: How many labels per image.
        settings: Those that say where a Beam job runs.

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
    """Says whether some images are like those that the champion learnt from.

    Args:
        root: Where Shardline keeps datasets, models and history.
        source: A folder of images, which need no labels.
        metrics: Each test's p-value.
        report: The verdict, and a gallery of what is new.
        model: The id of a model other than the champion.
        false_alarms: How often like images may raise an alarm.
        fail: Fail if they have drifted, so that whatever watches the runs tells someone.

    Returns:
        Whether they have drifted.
    """
    from shardline import component_api

    return component_api.drift(root, source, metrics, report, model, false_alarms, fail)
