"""Other people's TFRecords of encoded images."""

import functools
import gzip
import re
import zlib
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from shardline import machine, storage
from shardline.errors import InputError, first_few
from shardline.sources import filenames
from shardline.sources.containers import packs
from shardline.sources.containers.class_names import ClassNames
from shardline.sources.containers.packs import Contents, Member
from shardline.sources.example import NO_LABEL, Example, written_label, written_names
from shardline.sources.examples import Examples
from shardline.sources.found import Found, Source
from shardline.storage import tfrecord

_IMAGE_KEYS = ("image/encoded", "image", "image_raw")
_LABEL_KEYS = ("image/class/text", "image/class/label", "class", "label")
_NUMBER = "#"
"""Marks a label that is a number, to be looked up in labels.txt."""
_TEXT = "="
_SNIFFED = 20


def read(source: Source) -> Found | None:
    """Takes files that hold records, going by content, unless they are mostly image files."""
    first, holds_records = source.files.first, functools.partial(_holds_records, source.base)
    unknown = list(filter(_is_candidate, first))
    images = sum(filenames.named_as_image(file.name) is True for file in first)
    if images > len(unknown) or not any(map(holds_records, unknown[:_SNIFFED])):
        return None

    def is_records(file: storage.FileInfo) -> bool:
        # One that is named as records and does not start as such is damaged, which reading reports.
        return _is_candidate(file) and (_is_named(file.name) or holds_records(file))

    files = list(source.files)
    class_names = ClassNames(source.base, ("labels.txt", "label.labels.txt"))

    def rows() -> Iterator[Example]:
        for file, chosen in zip(files, machine.in_threads(is_records, files, 8), strict=True):
            if chosen:
                yield from _examples(source, file, class_names)
            else:
                yield Example.from_file(file, source.base).settled("ignored", "not a TFRecord file")

    return Found(source.base, Examples.collect(rows()), "TFRecords")


def _holds_records(base: str, file: storage.FileInfo) -> bool:
    start = storage.read(storage.join(base, file.name), 0, 4096)
    try:
        unzipped = zlib.decompressobj(31).decompress(start, tfrecord.HEADER_BYTES)
    except zlib.error:
        unzipped = b""
    return tfrecord.is_header(start) or tfrecord.is_header(unzipped)


def _is_candidate(file: storage.FileInfo) -> bool:
    is_unknown = filenames.named_as_image(file.name) is None
    return is_unknown and file.size > 0 and not file.problem and not filenames.is_hidden(file.name)


def _is_named(name: str) -> bool:
    return re.search(r"\.tfrec(ords?)?(\.gz)?$|-\d+-of-\d+$", name) is not None


def _examples(source: Source, file: storage.FileInfo, names: ClassNames) -> Iterator[Example]:
    path, container = storage.join(source.base, file.name), filenames.printable(file.name)
    split, contents = filenames.split_of_path(file.name), functools.partial(_contents, path)
    members = list(
        packs.unpack(
            path, file, source.root, contents, lambda m: m.problem.startswith("multi-label")
        )
    )
    is_unlabelled = not any(member.label for member, _ in members)
    for member, example in members:
        name, written = f"{container}#{member.name}", written_names(member.label[1:])
        if written and member.label.startswith(_NUMBER):
            written = [names.name(number, name) for number in written]
        example = example._replace(path=name, label=written_label(written), split=split)
        yield example.settled("ignored", NO_LABEL) if is_unlabelled else example


def _contents(path: str) -> Contents:
    with storage.local_copy(path) as local, open(local, "rb") as raw:
        is_plain = not raw.peek(tfrecord.HEADER_BYTES).startswith(b"\x1f\x8b\x08")
        stream: Any = raw if is_plain or tfrecord.is_header(raw.peek(12)) else gzip.open(raw)  # noqa: SIM115
        encoded = number = 0
        try:
            for number, payload in enumerate(tfrecord.payloads(stream), 1):
                member, data = _example(tfrecord.Example.FromString(payload).features.feature, path)
                encoded += filenames.starts_as_image(data)
                if number == _SNIFFED and not encoded:
                    break
                yield member._replace(name=str(number)), data
        except (
            tfrecord.DamagedRecord,
            DecodeError,
            EOFError,
            zlib.error,
            gzip.BadGzipFile,
        ) as error:
            raise InputError(f"{path} is not a whole file of tf.train.Example: {error}.") from error
        if number and not encoded:
            raise _raw_pixels(path, "its image bytes are no JPEG, PNG or other image file")


def _raw_pixels(path: str, evidence: str) -> InputError:
    return InputError(
        f"{path} seems to hold raw pixels: {evidence}. Only encoded images can be read."
    )


def _values(features: Any, key: str) -> list[Any]:
    kind = features[key].WhichOneof("kind") if key in features else None
    return list(getattr(features[key], kind).value) if kind else []


def _example(features: Any, path: str) -> tuple[Member, bytes]:
    image = next(filter(None, (_values(features, key) for key in _IMAGE_KEYS)), [])
    if len(image) != 1 or not isinstance(image[0], bytes):
        key = max(features, key=lambda key: len(_values(features, key)), default="")
        if (count := len(_values(features, key))) >= 16:
            raise _raw_pixels(path, f"{key!r} is a list of {count:,} values")
        raise InputError(
            f"{path} has no image under {first_few(_IMAGE_KEYS)}; "
            f"it has {first_few(sorted(features), 10)}."
        )
    labels = next(
        (values for key in _LABEL_KEYS if (values := _values(features, key)) not in ([], [b""])), []
    )
    if labels and isinstance(labels[0], bytes):
        texts = [label.decode(errors="surrogateescape") for label in labels]
        return Member("", _TEXT + written_label(texts)), image[0]
    if not labels or not all(float(label).is_integer() and label >= 0 for label in labels):
        return Member(""), image[0]
    if len(labels) > 2 and set(labels) <= {0, 1}:  # One-hot.
        labels = [number for number, mark in enumerate(labels) if mark]
    return Member("", _NUMBER + written_label([str(int(label)) for label in labels])), image[0]
