"""TFRecord files of `tf.train.Example`, read and written without TensorFlow."""

import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from shardline.base import limits

# The wire format of tf.train.Example, in a pool of its own so as not to clash with TensorFlow's.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {
  name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT }
}
message_type {
  name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Ints" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))

HEADER_BYTES = 12
_BESIDE_IMAGE_BYTES = 1 << 20


class DamagedRecord(Exception):
    """Raised for a record that is truncated, is too large or fails its checksum."""


class ImageRecord(NamedTuple):
    """The fields of a shard's `tf.train.Example`."""

    encoded: bytes
    format: str
    height: int
    width: int
    labels: tuple[int, ...]
    texts: tuple[str, ...]
    """The class names of `labels`."""
    filename: str
    id: str


_KEYS = (
    *("image/encoded", "image/format", "image/height", "image/width"),
    *("image/class/label", "image/class/text", "image/filename", "image/id"),
)


def serialize(record: ImageRecord) -> bytes:
    """Serializes a record as a `tf.train.Example`. The same record always gives the same bytes."""
    example = Example()
    features = example.features.feature
    encoded, format, height, width, label, text, filename, id = map(features.__getitem__, _KEYS)
    encoded.bytes_list.value.append(record.encoded)
    format.bytes_list.value.append(record.format.encode())
    height.int64_list.value.append(record.height)
    width.int64_list.value.append(record.width)
    label.int64_list.value.extend(record.labels)  # Even an empty list gets its type.
    text.bytes_list.value.extend([name.encode() for name in record.texts])
    filename.bytes_list.value.append(record.filename.encode())
    id.bytes_list.value.append(record.id.encode())
    return bytes(example.SerializeToString(deterministic=True))


def parse(payload: bytes) -> ImageRecord:
    """Parses a `tf.train.Example` that `serialize` wrote."""
    features = Example.FromString(payload).features.feature
    encoded, format, height, width, label, text, filename, id = (features[key] for key in _KEYS)
    return ImageRecord(
        encoded.bytes_list.value[0],
        format.bytes_list.value[0].decode(),
        height.int64_list.value[0],
        width.int64_list.value[0],
        tuple(label.int64_list.value),
        tuple(name.decode() for name in text.bytes_list.value),
        *(feature.bytes_list.value[0].decode() for feature in (filename, id)),
    )


def parse_framed(framed: bytes) -> ImageRecord:
    """Parses a record that still has its TFRecord length and checksums, without verifying them."""
    return parse(framed[HEADER_BYTES:-4])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload: bytes) -> bytes:
    """Adds the length and checksums that surround a record in its file."""
    length = struct.pack("<Q", len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def is_header(data: bytes) -> bool:
    """Returns whether the bytes start with a valid TFRecord header."""
    return data[8:HEADER_BYTES] == _checksum(data[:8])


def payloads(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the payload of each record in a TFRecord file, after verifying its checksums."""
    number = 0
    while header := file.read(HEADER_BYTES):
        number += 1
        if not is_header(header):
            raise DamagedRecord(f"record {number:,} has a damaged header")
        (length,) = struct.unpack("<Q", header[:8])
        if length > limits.FILE_BYTES + _BESIDE_IMAGE_BYTES:
            raise DamagedRecord(f"record {number:,} is too large: {limits.too_big(length)}")
        payload = file.read(length)
        if file.read(4) != _checksum(payload):
            raise DamagedRecord(f"record {number:,} is cut short or damaged")
        yield payload
