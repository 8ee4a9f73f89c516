"""The shard component."""

from typing import Any, NamedTuple

from kfp.dsl import HTML, Dataset, Output

from shardline.components.image import component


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
