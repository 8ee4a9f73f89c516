"""Other people's TFRecords of encoded images."""

import functools
import gzip
import posixpath
import re
import zlib
from typing import Any

from google.protobuf.message import DecodeError

from shardline import machine, storage
from shardline.data import filenames, records
from shardline.data.sources import packs, text
from shardline.data.sources.found import Found
from shardline.data.sources.packs import Contents, Member
from shardline.errors import InputError, some

_IMAGE_KEYS = ("image/encoded", "image", "image_raw")
_LABEL_KEYS = ("image/class/text", "image/class/label", "class", "label")
_NUMBER = "#"
"""Marks a label that is a number, to be looked up in labels.txt."""
_TEXT = "="
_SNIFFED = 20


def among(base: str, files: list[storage.FileInfo]) -> list[storage.FileInfo]:
    """The files that hold records, going by content, unless this is a collection of image files."""
    kinds = {file: filenames.named_as_image(file.name) for file in files[:10_000]}
    unknown = [file for file, kind in kinds.items() if kind is None and _is_candidate(file)]
    if sum(kind is True for kind in kinds.values()) > len(unknown):
        return []

    def holds_records(file: storage.FileInfo) -> bool:
        start = storage.read(storage.join(base, file.name), 0, 4096)
        try:
            unzipped = zlib.decompressobj(31).decompress(start, records.HEADER_BYTES)
        except zlib.error:
            unzipped = b""
        return records.is_header(start) or records.is_header(unzipped)

    if not any(map(holds_records, unknown[:_SNIFFED])):
        return []
    unknown = [f for f in files if filenames.named_as_image(f.name) is None and _is_candidate(f)]
    verdicts = machine.in_threads(holds_records, unknown, 8)
    # One that is named as records and does not start as such is damaged, which reading reports.
    return [f for f, holds in zip(unknown, verdicts, strict=True) if holds or _is_named(f.name)]


def _is_candidate(file: storage.FileInfo) -> bool:
    return file.size > 0 and not file.problem and not filenames.is_hidden(file.name)


def _is_named(name: str) -> bool:
    return re.search(r"\.tfrec(ords?)?(\.gz)?$|-\d+-of-\d+$", name) is not None


def read(
    base: str, files: list[storage.FileInfo], record_files: list[storage.FileInfo], root: str
) -> Found:
    found, chosen = Found(base), set(record_files)
    class_names = functools.cache(_class_names)
    for file in files:
        if file not in chosen:
            found.add(file).settle("ignored", "not a TFRecord file")
            continue
        path = storage.join(base, file.name)
        split = next(filter(None, map(filenames.split_within, reversed(file.name.split("/")))), "")
        for member, entry in packs.unpack(path, file, root, functools.partial(_contents, path)):
            entry.path, entry.split = f"{filenames.printable(file.name)}#{member.name}", split
            entry.label, problem = member.label[1:], member.problem
            if member.label.startswith(_NUMBER):
                names = class_names(posixpath.dirname(path)) or class_names(base)
                if names and entry.label not in names:
                    raise InputError(
                        f"{entry.path} has label {entry.label}, and labels.txt names {len(names)} "
                        "classes. If labels start at 1, write its lines as `1:name`."
                    )
                entry.label = names.get(entry.label, entry.label)
            if problem:
                entry.settle("rejected", problem)
            found.append(entry)
    return found


def _class_names(folder: str) -> dict[str, str]:
    """From lines of `name`, counted from 0, or of `number:name`."""
    for name in ("labels.txt", "label.labels.txt"):
        if storage.exists(path := storage.join(folder, name)):
            content, _ = text.decode(storage.read(path), path)
            lines = [filenames.class_name(line.strip()) for line in content.strip().splitlines()]
            numbered = [re.fullmatch(r"(\d+)\s*:\s*(.+)", line) for line in lines if line]
            if all(numbered):
                return {str(int(match[1])): match[2] for match in numbered if match}
            if "" in lines:
                raise InputError(
                    f"{path} has an empty line between names, so their numbers are unclear."
                )
            return {str(number): line for number, line in enumerate(lines)}
    return {}


def _contents(path: str) -> Contents:
    with storage.local_copy(path) as local, open(local, "rb") as raw:
        is_plain = not raw.peek(records.HEADER_BYTES).startswith(b"\x1f\x8b\x08")
        stream: Any = raw if is_plain or records.is_header(raw.peek(12)) else gzip.open(raw)  # noqa: SIM115
        encoded = number = 0
        try:
            for number, payload in enumerate(records.payloads(stream), 1):
                member, data = _example(records.Example.FromString(payload).features.feature, path)
                member.name = str(number)
                encoded += filenames.starts_as_image(data)
                if number == _SNIFFED and not encoded:
                    break
                yield member, data
        except (
            records.DamagedRecord,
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
            f"{path} has no image under {some(_IMAGE_KEYS)}; it has {some(sorted(features), 10)}."
        )
    labels = next(
        (values for key in _LABEL_KEYS if (values := _values(features, key)) not in ([], [b""])), []
    )
    if len(labels) > 1:
        return Member("", problem=f"multi-label: {some(map(str, labels))}"), image[0]
    if labels and isinstance(labels[0], bytes):
        return Member(
            "", _TEXT + filenames.class_name(labels[0].decode(errors="surrogateescape"))
        ), image[0]
    if not labels or not float(labels[0]).is_integer() or labels[0] < 0:
        return Member("", problem="no label"), image[0]
    return Member("", f"{_NUMBER}{int(labels[0])}"), image[0]
