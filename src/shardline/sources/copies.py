"""Keeps augmented copies of one picture in one split, going by their names."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline.sources.found import Found

_EDIT = (
    r"(?:aug|augmented|[hv]?flip|flipped|flip_?(?:lr|ud|h|v)|mirror|mirrored|rot|rotated?|rotation"
    r"|bright|brightness|blur|blurred|nois[ey]|zoom|zoomed|shear|sheared|copy|final_masked)"
)
_MARKS = (
    r"\.rf\.[0-9a-f]{6,}$",  # Roboflow
    r"\.(jpe?g|png)_[0-9a-f-]{36}$",  # Augmentor
    rf"([ _.-]+{_EDIT}[ _-]*\(?\d*\)?)+$",
)
_BEFORE_NAME = rf"(^|/){_EDIT}(?:\d*|_\d+)[_-]+([^/]+)$"
_MOST_COPIES = 50


def originals(paths: pa.Array) -> pa.Array:
    """Each path without its extension and any mark of a copy."""
    stems = pc.replace_substring_regex(paths, r"\.[^./]+$", "")
    stems = pc.replace_substring_regex(stems, f"(?i){'|'.join(_MARKS)}", "")
    return pc.replace_substring_regex(stems, f"(?i){_BEFORE_NAME}", r"\1\2")


def grouped(found: Found) -> Found:
    """Gives each picture and its copies a group, unless they have one."""
    examples = found.examples
    is_copy = examples.matching("|".join([*(m[:-1] + r"\.[^./]+$" for m in _MARKS), _BEFORE_NAME]))
    if not is_copy.any():
        return found
    rows = np.flatnonzero(examples.where("outcome", "") & examples.where("group", ""))
    names = pc.dictionary_encode(originals(examples.columns["path"].take(rows)))
    codes = names.indices.to_numpy()
    sizes, copies = np.bincount(codes), np.bincount(codes, is_copy[rows])
    # More than an augmentation makes are unrelated pictures that were all called `image.jpg`.
    most = min(_MOST_COPIES, max(10, len(rows) // 10))
    is_group = (sizes > 1) & (sizes <= most) & (copies > 0)
    if not is_group.any():
        return found
    members = is_group[codes]
    groups = names.dictionary.take(codes[members]).to_pylist()
    note = (
        f"{members.sum():,} images are named as copies of {is_group.sum():,} pictures. The copies "
        "of each stay in one split."
    )
    return found.having(examples.with_text("group", rows[members], groups), note)
