"""The images that are marked for erasure, and how they are recognised in tables and in text."""

import html
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline.records.erasures import Marks
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import Examples

REPLACEMENT = "[erased]"

_ENDING = 3
_FEW_SPELLINGS = 100
"""Up to this many, looking for each one in turn rules a text out faster than a pattern does."""
_BEFORE_A_NAME, _AFTER_A_NAME = re.compile(r"[\w.-]"), re.compile(r"[\w/-]|\.\w")
"""Match the characters that would make a match only a part of another, longer name."""


class Marked:
    """Finds the images of some `Marks` in a root's files."""

    def __init__(self, marks: Marks) -> None:
        self.marks, self.ids, self.paths = marks, set(marks.ids), set(marks.source_paths)

    @cached_property
    def digests(self) -> Digests:
        """The images' ids, sorted."""
        return columnar.parse_ids(sorted(self.ids))

    def has_ids(self, ids: Digests) -> Mask:
        """Marks the ids that are among the marked."""
        return np.asarray(columnar.positions(self.digests, ids) >= 0)

    def among(self, examples: Examples) -> Mask:
        """Marks the rows of a listing or an index: by id, or by path for a file with no id."""
        ids, paths = examples.digests("id"), examples.columns["path"]
        is_named = np.asarray(pc.is_in(paths, pa.array(self.paths, paths.type)))
        return np.asarray(self.has_ids(ids) | (is_named & (ids == b"")))

    def is_in(self, text: str) -> bool:
        """Returns whether a text, which may be HTML, has an id or one of the words."""
        return any(self._spans(text))

    def redacted(self, text: str) -> str:
        """Returns a text in which each id and word is replaced by `REPLACEMENT`."""
        parts, done = [], 0
        for start, end in self._spans(text):
            parts += [text[done:start], REPLACEMENT] if start >= done else []
            done = end
        return "".join([*parts, text[done:]])

    @cached_property
    def _spellings(self) -> set[str]:
        return {*self.ids, *_with_escaped(self.marks.words)}

    @cached_property
    def _lengths(self) -> list[int]:
        return sorted(set(map(len, self._spellings)), reverse=True)

    @cached_property
    def _endings(self) -> re.Pattern[str]:
        """Matches the end of anything that may be a marked name or id.

        File names have few different endings, so this is far faster than a pattern of all names.
        """
        endings = {word[-_ENDING:] for word in _with_escaped(self.marks.words)}
        choices = [*map(re.escape, sorted(endings)), r"\b[0-9a-f]{32}"]
        return re.compile(f"(?:{'|'.join(choices)})(?!{_AFTER_A_NAME.pattern})")

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        spellings = self._spellings
        if len(spellings) <= _FEW_SPELLINGS and not any(map(text.__contains__, spellings)):
            return
        for match in self._endings.finditer(text):
            end = match.end()
            for start in (end - length for length in self._lengths if length <= end):
                is_whole = not (start and _BEFORE_A_NAME.match(text, start - 1))
                if is_whole and text[start:end] in spellings:
                    yield start, end
                    break


def _with_escaped(words: Iterable[str]) -> set[str]:
    """Returns the words, and their spellings in a page and in an error message."""

    def in_page(word: str) -> str:
        return html.escape(word, quote=False).replace("'", "&#39;").replace('"', "&#34;")

    return {form for word in words for form in (word, in_page(word), repr(word)[1:-1])}
