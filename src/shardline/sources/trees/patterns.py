"""Labels from a regular expression on the paths: the user's, or one that the names suggest."""

import collections
import re

import numpy as np

from shardline.errors import InputError, first_few
from shardline.sources import filenames
from shardline.sources.columnar import Coded
from shardline.sources.found import Found
from shardline.sources.trees import folder_names

_USUAL = (
    r"(?:^|/)(?P<label>[^/]*?[^\W\d_])[ ._(-]*\d[\d ._()-]*\.\w+$",  # cat.12.jpg
    r"(?:^|/)\d[\d._-]*[ ._-](?P<label>[^\W\d_][^/.]*)\.\w+$",  # 12_cat.jpg
    r"(?:^|/)(?P<label>[^\W\d_][^/]*?)[ ._-]+[0-9a-f-]{8,}\.\w+$",  # cat_9f86d081.jpg
)
_BY_DEVICES = re.compile(
    r"(img|dsc|dscn|dscf|pxl|dji|gopr|imgp|mvimg|pict?|p|screenshot|screen shot|scan|frame|capture"
    r"|untitled|whatsapp image|cam(era)?[ _-]?\w?)",
    re.IGNORECASE,
)
_FEWEST_PER_CLASS = 4
_NEARLY_ALL = 0.95


def labelled(found: Found, pattern: str, layout: str) -> Found:
    """A file that does not match has no label. With no `split` group, the folders' splits stay."""
    examples, compiled = found.examples, re.compile(pattern)

    def said(path: str) -> tuple[str, str, str]:
        groups = match.groupdict("") if (match := compiled.search(path)) else {}
        split = filenames.split_within(word := groups.get("split", ""))
        if word and not split:
            raise InputError(
                f"data.pattern finds the split {word!r} in {path}. Expected train, validation or "
                "test."
            )
        return filenames.class_name(groups.get("label", "")), split, groups.get("group", "")

    rows = np.flatnonzero(~examples.where("outcome", "ignored"))
    answers = examples.only().take(rows).by_path(said)
    codes = np.full(len(examples), len(answers.values), np.int32)
    codes[rows] = answers.codes
    columns = zip(*answers.values, ("", "", ""), strict=True)
    for name, values in zip(("label", "split", "group"), columns, strict=True):
        if name != "split" or name in compiled.groupindex:
            examples = examples.with_column(name, Coded(codes, list(values)))
    if examples.where("label", "").all():
        paths = first_few(examples.only().take(rows[:3]).values("path"))
        raise InputError(f"data.pattern={pattern} finds no label in paths such as {paths}.")
    return found.having(examples, layout=layout)


def from_file_names(found: Found) -> Found | None:
    """If nearly all names outside the test images are one of a few words and a number."""
    examples = found.examples
    rows = examples.where("outcome", "") & examples.matching(filenames.IMAGE_ENDING)
    paths = examples.only().take(rows & ~examples.where("split", "test")).values("path")
    for pattern in _USUAL:
        compiled = re.compile(pattern)
        counts = collections.Counter(m["label"] for m in map(compiled.search, paths) if m)
        if (
            counts.total() >= _NEARLY_ALL * len(paths)
            and 2 <= len(counts) <= counts.total() / _FEWEST_PER_CLASS
            and not any(_BY_DEVICES.fullmatch(n) or folder_names.only_holds(n) for n in counts)
        ):
            found = labelled(found, pattern, f"labels in the file names, as in {paths[0]}")
            labels = found.examples.coded("label")
            known = Coded(labels.codes, [name if name in counts else "" for name in labels.values])
            return found.having(found.examples.with_column("label", known))
    return None
