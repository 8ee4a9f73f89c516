"""Finds the patients of DICOM files, so that all scans of one stay in one split."""

import numpy as np

from shardline import storage
from shardline.base.errors import require_extra
from shardline.settings import Data
from shardline.table import filenames
from shardline.table.examples import Example, Examples

_HEADER_BYTES = 1 << 16
_SAMPLE = 8


def with_patients(
    examples: Examples, base: str, root: str, settings: Data
) -> tuple[Examples, list[str]]:
    """Gives each DICOM file that has no group the group of its patient. Also returns a note."""

    def start(file: Example) -> bytes:
        return storage.read(file.file(base, root), 0, _HEADER_BYTES)

    may_be = examples.matching(filenames.DICOM_EXTENSION) | ~examples.matching(
        filenames.IMAGE_EXTENSION
    )
    rows = np.flatnonzero(may_be & examples.where("outcome", "") & (examples.numbers("offset") < 0))
    sample = examples.take(rows[:: max(1, len(rows) // _SAMPLE)])
    if not any(filenames.is_dicom(start(file)) for file in sample):
        return examples, []
    require_extra("dicom")
    from shardline.imaging import dicom

    def group(file: Example) -> str:
        return dicom.patient_group(data) if filenames.is_dicom(data := start(file)) else ""

    rows = rows[examples.where("group", "")[rows]] if settings.group_column != "none" else rows[:0]
    groups = list(storage.overlapped(base, group, examples.take(rows)))
    if (count := len(set(groups) - {""})) < 3:  # Anonymising may give all files the same id.
        return examples, []
    note = (
        f"The DICOM files of each patient stay in one split: {count:,} groups. "
        "data.group_column=none turns this off."
    )
    return examples.with_text("group", rows, groups), [note]
