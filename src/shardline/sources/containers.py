"""Reads containers that hold images with their labels: Parquet, WebDataset and TFRecords."""

import contextlib
import functools
import gzip
import io
import itertools
import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.message import DecodeError

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_few, first_line
from shardline.settings import Data
from shardline.sources import archives, columns, formats, roles
from shardline.sources.archives import Contents, Member
from shardline.sources.formats import PARQUET_EXTENSIONS
from shardline.sources.found import EXCLUDED, Found, Source, globs_matching
from shardline.sources.roles import LabelRow, NotClassificationData
from shardline.storage import tfrecord
from shardline.table import filenames
from shardline.table.examples import NO_LABEL, Example, Examples, decode_labels, encode_labels

_PATH = "path in the container"

_BATCH_ROWS = 64

_EXTENSIONS = (".tar", ".tar.gz", ".tgz")
_SNIFFED_BYTES, _SNIFFED_FILES = 4 << 20, 4

_IMAGE_KEYS = ("image/encoded", "image", "image_raw")
_LABEL_KEYS = ("image/class/text", "image/class/label", "class", "label")
_NUMBER = "#"
"""The prefix of a label that is a class number, to be looked up in labels.txt."""
_TEXT = "="
_SNIFFED = 20


@dataclass
class ClassNames:
    """Maps class numbers to names, for the containers below `base`.

    It looks for one of `file_names` next to each container, and then in `base`.
    """

    base: str
    file_names: tuple[str, ...]
    settings: Data
    notes: list[str] = field(default_factory=list)
    _by_folder: dict[str, tuple[str, dict[str, str]]] = field(default_factory=dict)

    def name(self, number: str, example: str) -> str:
        """Returns the class name for a number, or the number itself if there is no file of names.

        `example` starts with the container's path, relative to `base`.
        """
        folder = posixpath.dirname(storage.join(self.base, example))
        file, names = (
            self._names_in(folder) if self._names_in(folder)[1] else self._names_in(self.base)
        )
        if names and number not in names:
            raise InputError(
                f"{example} has label {number}, and {file} names {len(names)} classes. "
                "If labels start at 1, write its lines as `1:name`."
            )
        return names.get(number, number)

    def _names_in(self, folder: str) -> tuple[str, dict[str, str]]:
        if folder not in self._by_folder:
            paths = (storage.join(folder, name) for name in self.file_names)
            path = next(filter(storage.exists, paths), "")
            self._by_folder[folder] = posixpath.basename(path), self._read(path) if path else {}
        return self._by_folder[folder]

    def _read(self, path: str) -> dict[str, str]:
        content, encoding = formats.as_text(storage.read(path), path, self.settings)
        self.notes += formats.on_encoding(path, encoding, content.splitlines())
        return _parse_class_names(content, path)


def _parse_class_names(content: str, path: str) -> dict[str, str]:
    """Parses class names by number, from lines of `name` (counted from 0) or `number:name`."""
    lines = [filenames.class_name(line.strip()) for line in content.strip().splitlines()]
    numbered = [re.fullmatch(r"(\d+)\s*:\s*(.+)", line) for line in lines if line]
    if all(numbered):
        return {str(int(match[1])): match[2] for match in numbered if match}
    if "" in lines:
        raise InputError(f"{path} has an empty line between names, so their numbers are unclear.")
    return {str(number): line for number, line in enumerate(lines)}


def outnumbering_images(source: Source, suffixes: tuple[str, ...]) -> list[storage.FileInfo]:
    """Returns the files at the start of the listing that have one of these extensions.

    Returns an empty list if image files outnumber them.
    """
    first = [file for file in source.files.first if not filenames.is_hidden(file.name)]
    named = [file for file in first if file.name.lower().endswith(suffixes) and not file.problem]
    images = sum(filenames.named_as_image(file.name) is True for file in first)
    return named if len(named) >= images else []


def read_described(
    source: Source,
    suffixes: tuple[str, ...],
    contents: Callable[[str, storage.FileInfo], Contents],
    layout: str,
    class_name: Callable[[str, str], str] = lambda label, _: label,
) -> Found:
    """Reads the containers with these extensions, whose members have their labels in `cells`.

    `contents` yields the members of one container. `class_name` maps a label and its container's
    path, relative to the source, to a class name.
    """
    images, records, others = [], [], []
    for file in source.files:
        path = storage.join(source.base, file.name)
        if globs_matching(file.name, source.settings):
            others.append(Example.from_file(file, source.base).with_outcome("ignored", EXCLUDED))
        elif filenames.is_hidden(file.name) or not file.name.lower().endswith(suffixes):
            others.append(
                Example.from_file(file, source.base).with_outcome(
                    "ignored", f"no part of the {layout}"
                )
            )
        else:
            name, split = filenames.printable(file.name), filenames.split_of_path(file.name)
            members = archives.unpack(
                path,
                file,
                source.root,
                functools.partial(contents, path, file),
                lambda m: not m.cells,
            )
            for number, (member, example) in enumerate(members, 1):
                example = example._replace(path=f"{name}/{member.name}", split=split)
                images.append(
                    (
                        name,
                        example.with_outcome("rejected", member.problem)
                        if member.problem
                        else example,
                    )
                )
                records.append((number, {_PATH: example.path, **json.loads(member.cells)}))
    settings = source.settings.model_copy(update={"path_column": _PATH})
    table = columns.from_records(records, source.path, settings).with_labels()

    def labelled(container: str, image: Example, row: LabelRow) -> Example:
        names = row.labels and [class_name(label, container) for label in row.labels]
        return row._replace(labels=names).applied_to(image)

    blank = ("",) * len(table.user_titles)
    rows = itertools.chain(
        (labelled(*image, row) for image, row in zip(images, table.rows, strict=True)),
        (file._replace(user_values=blank) for file in others),
    )
    examples, titles = Examples.collect(rows, table.user_titles), frozenset([table.group_title])
    return Found(source.base, examples, layout, list(table.notes), group_titles=titles)


def read_parquet(source: Source) -> Found | None:
    """Reads the source's Parquet files, or returns None if it has none or is mostly image files."""
    if not outnumbering_images(source, PARQUET_EXTENSIONS):
        return None
    return read_described(source, PARQUET_EXTENSIONS, _parquet_contents, "Parquet files")


def _parquet_contents(path: str, _file: storage.FileInfo) -> Contents:
    try:
        with storage.local_copy(path) as local, pq.ParquetFile(local) as table:
            schema, number = table.schema_arrow, 0
            image_columns = [field.name for field in schema if formats.holds_bytes(field.type)]
            if not image_columns:
                raise InputError(
                    f"{path} has no column of encoded images; it has {first_few(schema.names, 10)}."
                    "\nIf it lists image files and their labels, give that one file as the source."
                )
            column, names = (
                "image" if "image" in image_columns else image_columns[0],
                _class_names(schema),
            )
            if (
                len(image_columns) > 1
                and not names
                and not any(map(roles.is_label_title, set(schema.names) - set(image_columns)))
            ):
                raise NotClassificationData(path, f"pairs of images, in {first_few(image_columns)}")
            for batch in table.iter_batches(_BATCH_ROWS):
                for row in batch.to_pylist():
                    number += 1
                    cells = {
                        k: _with_class_names(v, names.get(k))
                        for k, v in row.items()
                        if k not in image_columns
                    }
                    yield _member(row[column], number, json.dumps(cells, default=str))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, ConnectionError):
            raise
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Returns class names by column, from the `ClassLabel` metadata of Hugging Face datasets."""
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            column: kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            for column, kind in features.items()
        }
        return {column: kind["names"] for column, kind in inner.items() if "names" in kind}
    return {}


def _with_class_names(value: Any, names: list[str] | None) -> Any:
    """Replaces class numbers with names, and -1 (Hugging Face's "unlabelled") with None."""
    if isinstance(value, list):
        return [_with_class_names(item, names) for item in value]
    if isinstance(value, int) and names and 0 <= value < len(names):
        return names[value]
    return None if isinstance(value, int) and value == -1 else value


def _member(image: Any, number: int, cells: str) -> tuple[Member, bytes | None]:
    data, path = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
    name = f"{number}/{filenames.printable(posixpath.basename(path))}" if path else str(number)
    return Member(name, problem="" if data else "its image is not in the file", cells=cells), data


def read_webdataset(source: Source) -> Found | None:
    """Reads tar files whose first samples pair an image with a label file, or returns None."""
    files = outnumbering_images(source, _EXTENSIONS)
    sample = files[:: max(1, len(files) // _SNIFFED_FILES)]
    if not any(_has_samples(storage.join(source.base, file.name)) for file in sample):
        return None
    names = ClassNames(
        source.base, ("classnames.txt", "classes.txt", "labels.txt"), source.settings
    )

    def class_name(label: str, container: str) -> str:
        return names.name(label, container) if label.isdigit() else label

    found = read_described(source, _EXTENSIONS, _webdataset_contents, "WebDataset", class_name)
    return found.having(found.examples, *names.notes)


def _sample_key(name: str) -> str:
    """Returns a member's sample key: its path up to the first dot of the file name."""
    return posixpath.join(posixpath.dirname(name), posixpath.basename(name).partition(".")[0])


def _is_label_member(name: str) -> bool:
    return name.lower().endswith((".cls", ".json"))


def _has_samples(path: str) -> bool:
    names, start = [], io.BytesIO(storage.read(path, 0, _SNIFFED_BYTES))
    with (
        contextlib.suppress(*archives.DAMAGE, OSError),
        tarfile.open(fileobj=start, mode="r|*") as tar,
    ):
        for member in itertools.islice(tar, 50):
            names.append(posixpath.normpath(member.name))
    images = {_sample_key(name) for name in names if filenames.named_as_image(name)}
    # Inside a folder, JSON next to an image is camera or tool metadata; the folder is the label.
    beside = (n for n in names if n.endswith(".cls") or (n.endswith(".json") and "/" not in n))
    return any(_sample_key(name) in images for name in beside)


def _webdataset_contents(path: str, file: storage.FileInfo) -> Contents:
    members = (
        m
        for m in archives.contents(path, file, _is_label_member)
        if not filenames.is_hidden(m[0].name)
    )
    for key, sample in itertools.groupby(members, lambda pair: _sample_key(pair[0].name)):
        cells: dict[str, object] = {}
        images, problem = [], ""
        for member, data in sample:
            if not _is_label_member(member.name):
                images += [(member, data)] if data is not None or member.problem else []
                continue
            try:
                text = (data or b"").decode().strip()
                is_class = member.name.lower().endswith(".cls")
                cells |= (
                    {"label": None if text == "-1" else text}
                    if is_class
                    else dict(json.loads(text))
                )
            except (ValueError, TypeError):
                problem = f"{member.name} cannot be read"
        if images or cells:
            member, data = images[0] if images else (Member(key, problem="it has no image"), None)
            yield member._replace(problem=member.problem or problem, cells=json.dumps(cells)), data


def read_tfrecords(source: Source) -> Found | None:
    """Reads TFRecord files, recognised by content. Returns None if the source is mostly images."""
    first, holds_records = source.files.first, functools.partial(_holds_records, source.base)
    unknown = list(filter(_is_candidate, first))
    images = sum(filenames.named_as_image(file.name) is True for file in first)
    if images > len(unknown) or not any(map(holds_records, unknown[:_SNIFFED])):
        return None

    def is_records(file: storage.FileInfo) -> bool:
        # A file with a TFRecord name but no valid header is damaged. Reading it reports that.
        return _is_candidate(file) and (_has_tfrecord_name(file.name) or holds_records(file))

    files = list(source.files)
    class_names = ClassNames(source.base, ("labels.txt", "label.labels.txt"), source.settings)

    def rows() -> Iterator[Example]:
        for file, chosen in zip(files, machine.in_threads(is_records, files, 8), strict=True):
            if chosen:
                yield from _examples(source, file, class_names)
            else:
                yield Example.from_file(file, source.base).with_outcome(
                    "ignored", "not a TFRecord file"
                )

    return Found(source.base, Examples.collect(rows()), "TFRecords", class_names.notes)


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


def _has_tfrecord_name(name: str) -> bool:
    return re.search(r"\.tfrec(ords?)?(\.gz)?$|-\d+-of-\d+$", name) is not None


def _examples(source: Source, file: storage.FileInfo, names: ClassNames) -> Iterator[Example]:
    path, container = storage.join(source.base, file.name), filenames.printable(file.name)
    split = filenames.split_of_path(file.name)
    contents = functools.partial(_tfrecord_contents, path)
    members = list(
        archives.unpack(
            path, file, source.root, contents, lambda m: m.problem.startswith("multi-label")
        )
    )
    is_unlabelled = not any(member.label for member, _ in members)
    for member, example in members:
        name, written = f"{container}#{member.name}", decode_labels(member.label[1:])
        if written and member.label.startswith(_NUMBER):
            written = [names.name(number, name) for number in written]
        example = example._replace(path=name, label=encode_labels(written), split=split)
        yield example.with_outcome("ignored", NO_LABEL) if is_unlabelled else example


def _tfrecord_contents(path: str) -> Contents:
    with storage.local_copy(path) as local, open(local, "rb") as raw:
        is_plain = not raw.peek(tfrecord.HEADER_BYTES).startswith(b"\x1f\x8b\x08")
        stream: Any = raw if is_plain or tfrecord.is_header(raw.peek(12)) else gzip.open(raw)  # noqa: SIM115
        encoded = number = 0
        try:
            for number, payload in enumerate(tfrecord.payloads(stream), 1):
                member, data = _parse_example(
                    tfrecord.Example.FromString(payload).features.feature, path
                )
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
            raise _raw_pixels_error(path, "its image bytes are no JPEG, PNG or other image file")


def _raw_pixels_error(path: str, evidence: str) -> InputError:
    return InputError(
        f"{path} seems to hold raw pixels: {evidence}. Only encoded images can be read."
    )


def _values(features: Any, key: str) -> list[Any]:
    kind = features[key].WhichOneof("kind") if key in features else None
    return list(getattr(features[key], kind).value) if kind else []


def _parse_example(features: Any, path: str) -> tuple[Member, bytes]:
    image = next(filter(None, (_values(features, key) for key in _IMAGE_KEYS)), [])
    if len(image) != 1 or not isinstance(image[0], bytes):
        key = max(features, key=lambda key: len(_values(features, key)), default="")
        if (count := len(_values(features, key))) >= 16:
            raise _raw_pixels_error(path, f"{key!r} is a list of {count:,} values")
        raise InputError(
            f"{path} has no image under {first_few(_IMAGE_KEYS)}; "
            f"it has {first_few(sorted(features), 10)}."
        )
    labels = next(
        (values for key in _LABEL_KEYS if (values := _values(features, key)) not in ([], [b""])), []
    )
    if labels and isinstance(labels[0], bytes):
        texts = [label.decode(errors="surrogateescape") for label in labels]
        return Member("", _TEXT + encode_labels(texts)), image[0]
    if not labels or not all(float(label).is_integer() and label >= 0 for label in labels):
        return Member(""), image[0]
    if len(labels) > 2 and set(labels) <= {0, 1}:  # One-hot.
        labels = [number for number, is_set in enumerate(labels) if is_set]
    return Member("", _NUMBER + encode_labels([str(int(label)) for label in labels])), image[0]
