"""Writes the `TFLITE_METADATA` buffer, which describes a LiteRT file to MediaPipe and ML Kit.

Fields are numbered as in TensorFlow Lite's `metadata_schema.fbs`, whose generated classes come only
in packages that pin another protobuf.
"""

from collections.abc import Callable, Sequence

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from shardline.inference.runtimes import LABELS_FILE
from shardline.records.models import Description

_FEATURE_PROPERTIES, _IMAGE_PROPERTIES, _RGB, _NORMALIZATION, _AXIS_LABELS = 1, 2, 1, 1, 2


def add_metadata(content: bytes, description: Description) -> bytes:
    """Returns the LiteRT file with metadata added. Each model output must have two axes."""
    model = flatbuffer_utils.convert_bytearray_to_object(bytearray(content))
    graph = model.subgraphs[0]
    outputs = [graph.tensors[at].name.decode() for at in graph.outputs]
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = np.frombuffer(_metadata(description, outputs), np.uint8)
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _metadata(description: Description, outputs: list[str]) -> bytes:
    builder = flatbuffers.Builder()
    text: Callable[[str], int] = builder.CreateString

    def table(offsets: dict[int, int], codes: dict[int, int] | None = None) -> int:
        builder.StartObject(1 + max([*offsets, *(codes or ())], default=0))
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, code in (codes or {}).items():
            builder.PrependUint8Slot(field, code, 0)
        return int(builder.EndObject())

    def vector(items: Sequence[int]) -> int:
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())

    def output(name: str) -> int:
        fields = {0: text(name), 3: table({1: table({})}, {0: _FEATURE_PROPERTIES})}
        if name == "probabilities":
            fields[6] = vector([table({0: text(LABELS_FILE)}, {2: _AXIS_LABELS})])
        return table(fields)

    # The model takes 0 to 255, and scales that itself.
    mean, deviation = (builder.CreateNumpyVector(np.array([n], np.float32)) for n in (0, 1))
    unchanged = table({1: table({0: mean, 1: deviation})}, {0: _NORMALIZATION})
    image = table({1: table({}, {0: _RGB})}, {0: _IMAGE_PROPERTIES})
    pixels = table({0: text("pixels"), 3: image, 4: vector([unchanged])})
    graph = table({2: vector([pixels]), 3: vector(list(map(output, outputs)))})
    whole = {0: text("Shardline"), 2: text(description.model), 3: vector([graph]), 7: text("1.0.0")}
    builder.Finish(table(whole), file_identifier=b"M001")
    return bytes(builder.Output())
