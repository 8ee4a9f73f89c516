"""A phase's history as a TensorBoard event file."""

from collections.abc import Sequence

import tensorflow as tf

from shardline import storage
from shardline.records.models import Epoch
from shardline.storage import tfrecord

_TAGS = {"loss", "accuracy", "validation_loss", "validation_accuracy"}


def write(folder: str, history: Sequence[Epoch]) -> None:
    """Writes the whole file anew, so a resumed run shows no epoch twice."""
    events = [tf.compat.v1.Event(wall_time=history[0].time, file_version="brain.Event:2")]
    for epoch in history:
        events.append(tf.compat.v1.Event(wall_time=epoch.time, step=epoch.step))
        for tag, value in epoch.model_dump(include=_TAGS).items():
            events[-1].summary.value.add(tag=tag, simple_value=value)
    data = b"".join(tfrecord.frame(event.SerializeToString()) for event in events)
    storage.write(storage.join(folder, "events.out.tfevents.shardline"), data)
