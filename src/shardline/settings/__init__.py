"""The settings: their schema, what each affects, and reading them from what users type."""

from shardline.settings.schema import (
    Affects,
    Augment,
    Cache,
    Data,
    Gate,
    Model,
    Retention,
    Review,
    Settings,
    Train,
    Vertex,
    View,
)

__all__ = [
    "Affects",
    "Augment",
    "Cache",
    "Data",
    "Gate",
    "Model",
    "Retention",
    "Review",
    "Settings",
    "Train",
    "Vertex",
    "View",
]
