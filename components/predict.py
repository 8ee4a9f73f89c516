"""The predict component."""

from typing import Any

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
