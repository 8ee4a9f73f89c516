"""Finds and reads the label files among a source's images. Any file that names images counts."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import limits
from shardline.base.errors import InputError, first_few
from shardline.settings import Data
from shardline.sources import columns, formats, own_tables, records, roles
from shardline.sources.found import COPIED, EXCLUDED, Found, Source
from shardline.sources.locating import Located, Locator
from shardline.sources.roles import LabelTable, NoLabels
from shardline.storage import tfrecord
from shardline.table import filenames
from shardline.table.examples import Example, encode_labels

_NEVER_LABELS = re.compile(
    r"submission|^~\$|(^|[ _-])(readme|licen[cs]es?|credits?|attributions?|copyright)(\.|$)"
)
_IMAGE_EXTENSION = re.compile(filenames.IMAGE_EXTENSION[:-1], re.IGNORECASE)
_DOCUMENT = re.compile(r"\.(html?|md|pdf|py|ipynb|sh|log)$", re.IGNORECASE)
_CLASS_LIST = re.compile(r"(class(es|_?names)|labels?(_names)?|categories)\.(txt|names)")
_DICTIONARY = re.compile(r"class|categor|map|names")
_KEY = re.compile("(id|index)$")
_MOST_OF_A_KIND = 100
"""If more files than this share an extension, a few are sampled before all are read."""
_FEWEST_NAMED = 10
_START_BYTES = 1 << 16


@dataclass(frozen=True)
class Table:
    """A label file, and the images that its rows name."""

    path: str
    content: LabelTable
    located: Located

    @cached_property
    def rows(self) -> dict[int, roles.LabelRow]:
        """The label rows that match exactly one file, keyed by that file's row in the listing."""
        return {found[0]: row for row, found in self.located if len(found) == 1}

    @cached_property
    def labels(self) -> dict[int, str]:
        """The encoded label of each of `rows` that has one, keyed by row in the listing."""
        rows = self.rows.items()
        return {at: encode_labels(row.labels) for at, row in rows if row.labels is not None}

    def relabelled(self, names: dict[str, str]) -> "Table":
        """Returns a copy whose labels are mapped through `names`."""
        located = [
            (row._replace(labels=row.labels and [names.get(n, n) for n in row.labels]), found)
            for row, found in self.located
        ]
        return replace(self, located=located)


@dataclass
class Listed:
    """The label files that were found among a source's non-image files."""

    found: Found
    tables: list[Table] = field(default_factory=list)
    """The parsed label files. Some may only list images, or give their splits."""
    problems: dict[str, InputError] = field(default_factory=dict)
    """The error for each file that names images but cannot be parsed, by path."""


def read(found: Found, source: Source) -> Listed:
    """Finds and parses the label files of a source.

    Apart from files that name images, it reads only the start of a few dozen files at most.
    """
    return _Reader(found, source).read()


class _Reader:
    def __init__(self, found: Found, source: Source) -> None:
        self._found, self._source = found, source
        self._is_image = found.examples.matching(filenames.IMAGE_EXTENSION)
        self._notes: list[str] = []
        self._sidecars: list[Table] = []
        self._unplaced: list[Example] = []
        """The tables in which no column names files."""
        self._class_names: dict[str, dict[str, str]] = {}
        self._class_name_notes: dict[str, Sequence[str]] = {}

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._found.examples)

    @cached_property
    def _stems(self) -> pa.Array:
        return self._found.examples.only().take(self._is_image).stems()

    @cached_property
    def _last_words(self) -> pa.Array:
        """The distinct last words of the image names, since `_names_images` splits at spaces."""
        return pc.replace_substring_regex(self._stems, r"^.* ", "").unique()

    def read(self) -> Listed:
        """Parses each candidate file, and returns the tables that name at least one file."""
        listed, examples, ours = Listed(self._found), self._found.examples, []
        for row, file in self._candidates():
            try:
                table = self._table(file)
            except InputError as error:
                listed.problems[file.path] = error
                continue
            if table and table.content.own:
                examples = examples.with_outcome(np.array([row]), "ignored", own_tables.REASON)
                ours.append(file.path)
            elif table:
                examples = examples.with_outcome(np.array([row]), "ignored", "not an image")
                listed.tables.append(table)
        tables = [t for t in (*self._joined(listed.tables), *self._sidecars) if t.rows]
        listed.tables = self._with_class_names(list(map(_without_false_labels, tables)))
        notes = [own_tables.passed_over(ours)] if ours else []
        listed.found = self._found.having(examples, *self._notes, *notes)
        return listed

    def _candidates(self) -> Iterator[tuple[int, Example]]:
        examples = self._found.examples
        rows = np.flatnonzero(~self._is_image & ~examples.where("reason", EXCLUDED, COPIED))
        suffixes = examples.take(rows).by_path(_kind_of_file)
        for suffix in sorted(suffixes.counts().keys() - {None}):
            members = rows[suffixes.where(suffix)]
            if len(members) >= _FEWEST_NAMED and suffix:
                stems = examples.only().take(members).stems()
                is_beside = np.asarray(pc.is_in(stems, self._stems))
                if suffix == ".json":  # Such as 1.jpg.json.
                    inner = pc.replace_substring_regex(
                        stems, f"(?i){filenames.IMAGE_EXTENSION}", ""
                    )
                    is_beside = np.asarray(pc.is_in(inner, self._stems))
                self._read_sidecars(list(examples.take(members[is_beside])), suffix)
                members = members[~is_beside]
            if len(members) > _MOST_OF_A_KIND:
                files = examples.only().take(members)
                is_likely = files.matching(r"(^|/)[^/\d]*(train|val|test|label|meta|class)[^/\d]*$")
                few = examples.take(members[:: len(members) // 3])
                if not any(self._names_images(self._start(file)) for file in few):
                    members = members[is_likely]
            pairs = zip(members.tolist(), examples.take(members), strict=True)
            yield from ((row, file) for row, file in pairs if file.size)

    def _read_sidecars(self, files: list[Example], suffix: str) -> None:
        """Takes JSON files that are each named after an image as the rows of one table."""
        rows = (
            records.from_sidecars(self._found, files, self._source.root)
            if suffix == ".json"
            else []
        )
        if rows:
            name = f"{files[0].path} and the files like it"
            content = columns.from_records(enumerate(rows, 1), name, self._settings_for_columns)
            named = [row._replace(path=_beside_image(row.path)) for row in content.rows]
            self._sidecars.append(Table(name, content, self._locator.find("", named)))
        elif files:
            self._notes.append(
                f"{len(files):,} files that are each named after an image, such as "
                f"{files[0].path!r}, are not read."
            )

    @property
    def _settings_for_columns(self) -> Data:
        column = self._source.settings.label_column
        return Data(label_column="" if column == formats.ANY_COLUMN else column)

    def _joined(self, tables: list[Table]) -> list[Table]:
        """Resolves the tables that refer to images by an id, which another table maps to files."""
        for index in (table for table in tables if table.content.lacks and table.rows):
            for at, title in enumerate(index.content.user_titles):
                files = {row.user_values[at]: found for row, found in index.located}
                if len(files) == len(index.located) and _KEY.search(roles.plain(title)):
                    others = (*tables, *self._with_key(title))
                    return [t if t is index else _by_number(t, files) for t in others]
        return tables

    def _with_key(self, title: str) -> Iterator[Table]:
        """Yields the tables that name no file, but have labels and a column with this title."""
        settings = self._source.settings.model_copy(update={"path_column": title})
        for file in self._unplaced:
            with contextlib.suppress(NoLabels):
                data = file.read(self._found.base, self._source.root)
                yield Table(file.path, formats.parse(data, file.path, settings).with_labels(), [])

    def _start(self, file: Example) -> bytes:
        path, size = file.file(self._found.base, self._source.root), min(file.size, _START_BYTES)
        try:
            return storage.read(path, max(0, file.offset), size)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            return b""

    def _table(self, file: Example) -> Table | None:
        """Parses a file as a label file, or returns None if it is something else.

        Raises InputError only for a file that is meant as a label file.
        """
        base, root, settings = self._found.base, self._source.root, self._source.settings
        name, start = posixpath.basename(file.path).lower(), self._start(file)
        is_table = filenames.named_as_table(name) or (
            name.endswith(formats.PARQUET_EXTENSIONS)
            and (file.offset >= 0 or formats.lists_files(file.file(base, root), file.size))
        )
        if (filenames.starts_as_image(start) or tfrecord.is_header(start)) and not is_table:
            return None
        problem: InputError = NoLabels(
            f"{file.path} is in no format that Shardline reads. Save it as CSV, with the header "
            "`path,label`."
        )
        if file.size <= limits.FILE_BYTES and (is_table or filenames.starts_as_text(start[:512])):
            try:
                data = start if len(start) == file.size else file.read(base, root)
                self._record_class_list(file.path, data)
                content = formats.parse(data, file.path, settings)
                if self._record_class_mapping(file.path, content):
                    return None
                table = Table(file.path, content, self._locator.find(file.path, content.rows))
                if is_table or 2 * len(table.rows) >= len(content.rows):
                    if table.rows or not self._names_images(start):
                        return table
                    problem = NoLabels(f"The rows of {file.path} name no single file each.")
            except (FileNotFoundError, PermissionError) as error:
                raise InputError(f"{file.path}: {error.strerror}.") from None
            except InputError as error:
                # Text, JSON and XML are often something else altogether.
                is_sheet = is_table and not name.endswith((".txt", ".json", ".xml"))
                if isinstance(error, roles.NotClassificationData) or (
                    is_sheet and not isinstance(error, NoLabels)
                ):
                    raise
                problem = error
                self._unplaced += [file] if is_table else []
        if not self._names_images(start):
            return None
        if not _DOCUMENT.search(name):
            raise problem
        self._notes.append(f"{file.path} mentions the images, and is taken for a document.")
        return None

    def _names_images(self, start: bytes) -> bool:
        """Returns whether the start of a file, in any format, names several of the images."""
        text = start.replace(b"\0", b"").decode(errors="replace")
        words = set(re.findall(r"[\w().-]+", text))
        stems = {word[: end.start()] for word in words if (end := _IMAGE_EXTENSION.search(word))}
        # Without an extension, a short number could be anything.
        stems |= {word for word in words if len(word) > 4 and re.search(r"\d", word)}
        if not stems:
            return False
        named = np.asarray(pc.is_in(self._last_words, pa.array(stems, pa.string())))
        return bool(named.sum() >= max(1, min(_FEWEST_NAMED, len(named) / 2)))

    def _record_class_list(self, path: str, data: bytes) -> None:
        """Records the class names in a file such as `classes.txt`, which has one name per line."""
        if _CLASS_LIST.fullmatch(posixpath.basename(path).lower()):
            content, encoding = formats.as_text(data, path, self._source.settings)
            lines = content.strip().splitlines()
            if all(line.strip() and not re.search(r"^\d+\W|\.\w{3,4}\b", line) for line in lines):
                self._class_names[path] = {str(at): line for at, line in enumerate(lines)}
                self._class_name_notes[path] = formats.on_encoding(path, encoding, lines)

    def _record_class_mapping(self, path: str, content: LabelTable) -> bool:
        """Records a table that maps class numbers to names, and returns whether this is one.

        No label occurs twice in such a table.
        """
        pairs = {row.path: row.labels[0] for row in content.rows if row.labels}
        if content.label_title and not _DICTIONARY.search(posixpath.basename(path).lower()):
            return False
        if len(set(pairs.values())) < len(content.rows) or any(
            map(filenames.named_as_image, pairs)
        ):
            return False
        is_reversed = not all(map(str.isdigit, pairs))
        self._class_names[path] = {n: name for name, n in pairs.items()} if is_reversed else pairs
        self._class_name_notes[path] = content.notes
        return True

    def _with_class_names(self, tables: list[Table]) -> list[Table]:
        """Replaces numeric labels with names, if exactly one list of class names fits them."""
        numbers = {n for table in tables for row in table.rows.values() for n in row.labels or ()}
        if not numbers or not all(map(str.isdigit, numbers)):
            return tables
        fitting = {}
        for path, names in self._class_names.items():
            from_one = {str(int(n) + 1): name for n, name in names.items() if n.isdigit()}
            if "0" in names and from_one.keys() == numbers:
                fitting[path] = from_one
            elif numbers <= names.keys() and min(numbers, key=int) == min(names, key=_order):
                fitting[path] = names
        if len({tuple(names.items()) for names in fitting.values()}) != 1:
            return tables
        names = next(iter(fitting.values()))
        self._notes.append(
            f"The names of the classes come from {first_few(fitting)}: "
            f"{first_few((f'{n} is {names[n]}' for n in sorted(numbers, key=int)), 3)}."
        )
        self._notes += [note for path in fitting for note in self._class_name_notes[path]]
        return [table.relabelled(names) for table in tables]


def _beside_image(path: str) -> str:
    """Returns a sidecar's path without a folder such as `ann/`, which its image is not in."""
    return re.sub(r"(?i)^(.*/)?(anns?|annotations?|json|labels?|meta|metadata)/", "", path)


def _order(number: str) -> tuple[int, str]:
    return len(number), number


def _kind_of_file(path: str) -> str | None:
    """Returns a file's extension, or None if it cannot be a label file."""
    name = posixpath.basename(path).lower()
    if not filenames.may_name_images(path) or _NEVER_LABELS.search(name):
        return None
    return posixpath.splitext(name)[1]


def _by_number(table: Table, files: dict[str, list[int]]) -> Table:
    rows = table.content.rows
    if 10 * sum(row.path in files for row in rows) < 9 * len(rows):
        return table
    return replace(table, located=[(row, files.get(row.path, [])) for row in rows])


def _without_false_labels(table: Table) -> Table:
    """Drops labels that are really captions, checksums, or placeholders in a Kaggle test list."""
    count, distinct = len(table.labels), len(set(table.labels.values()))
    are_captions = not table.content.label_title and distinct > max(10, count / 2)
    are_placeholders = distinct == 1 and count > 9 and filenames.split_of_path(table.path) == "test"
    if not (are_captions or are_placeholders):
        return table
    lacks = NoLabels(f"What {table.path} says of each image does not look like a class.")
    located = [(row._replace(labels=None), found) for row, found in table.located]
    return Table(table.path, table.content._replace(lacks=lacks), located)
