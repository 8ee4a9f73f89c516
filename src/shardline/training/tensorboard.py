"""A phase's history as a TensorBoard event file."""

import tensorflow as tf

from shardline import storage
from shardline.data import records
from shardline.storage.documents import Document

_TAGS = ("loss", "accuracy", "validation_loss", "validation_accuracy")


def write(folder: str, history: list[Document]) -> None:
    """Writes the whole file anew, so a resumed run shows no epoch twice."""
    events = [tf.compat.v1.Event(wall_time=history[0]["time"], file_version="brain.Event:2")]
    for epoch in history:
        events.append(tf.compat.v1.Event(wall_time=epoch["time"], step=epoch["step"]))
        for tag in filter(epoch.__contains__, _TAGS):
            events[-1].summary.value.add(tag=tag, simple_value=epoch[tag])
    data = b"".join(records.frame(event.SerializeToString()) for event in events)
    storage.write(storage.join(folder, "events.out.tfevents.shardline"), data)
