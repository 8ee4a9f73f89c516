"""Containers that describe each image with named values, which are read as a label file's row."""

import functools
import itertools
import json
from collections.abc import Callable

from shardline import storage
from shardline.sources import filenames, screening
from shardline.sources.containers import packs
from shardline.sources.containers.packs import Contents
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.sources.found import Found, Source
from shardline.sources.label_files import columns
from shardline.sources.label_files.rows import LabelRow

_PATH = "path in the container"


def outnumbering_images(source: Source, endings: tuple[str, ...]) -> list[storage.FileInfo]:
    """The first files with these endings, unless the source is mostly image files."""
    first = [file for file in source.files.first if not filenames.is_hidden(file.name)]
    named = [file for file in first if file.name.lower().endswith(endings) and not file.problem]
    images = sum(filenames.named_as_image(file.name) is True for file in first)
    return named if len(named) >= images else []


def read(
    source: Source,
    endings: tuple[str, ...],
    contents: Callable[[str, storage.FileInfo], Contents],
    layout: str,
    class_name: Callable[[str, str], str] = lambda label, _: label,
) -> Found:
    """`class_name` is given a label, and the path of its container below the source."""
    images, records, others = [], [], []
    for file in source.files:
        path = storage.join(source.base, file.name)
        if screening.globs_matching(file.name, source.settings):
            others.append(
                Example.from_file(file, source.base).settled("ignored", screening.EXCLUDED)
            )
        elif filenames.is_hidden(file.name) or not file.name.lower().endswith(endings):
            others.append(
                Example.from_file(file, source.base).settled("ignored", f"no part of the {layout}")
            )
        else:
            name, split = filenames.printable(file.name), filenames.split_of_path(file.name)
            members = packs.unpack(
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
                        example.settled("rejected", member.problem) if member.problem else example,
                    )
                )
                records.append((number, {_PATH: example.path, **json.loads(member.cells)}))
    settings = source.settings.model_copy(update={"path_column": _PATH})
    table = columns.from_records(records, source.path, settings)

    def labelled(container: str, image: Example, row: LabelRow) -> Example:
        names = row.labels and [class_name(label, container) for label in row.labels]
        return row._replace(labels=names).applied_to(image)

    blank = ("",) * len(table.user_titles)
    rows = itertools.chain(
        (labelled(*image, row) for image, row in zip(images, table.rows, strict=True)),
        (file._replace(user_values=blank) for file in others),
    )
    return Found(source.base, Examples.collect(rows, table.user_titles), layout, list(table.notes))
