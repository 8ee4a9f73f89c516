"""The drift component."""

from kfp.dsl import HTML, Metrics, Output

from shardline.components.image import component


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
