"""Names data that Shardline does not read, and says what to do with it."""

import itertools
import re
from typing import NamedTuple

from shardline import storage
from shardline.errors import InputError, first_few
from shardline.sources import filenames
from shardline.sources.found import Found


class _Kind(NamedTuple):
    name: str
    ending: str
    advice: str
    start: bytes = b"(?!)"


_KINDS = (
    _Kind(
        "DICOM",
        r"\.(dcm|dicom|ima)$",
        "Convert them to 16-bit PNG, for instance with DCMTK: `dcmj2pnm +on2 IN.dcm OUT.png`",
        rb"(?s).{128}DICM",
    ),
    _Kind("NIfTI or NRRD", r"\.(nii(\.gz)?|nrrd|mh[ad])$", "Save the slices that matter as PNG"),
    _Kind("NumPy or HDF5", r"\.(np[yz]|h5|hdf5)$", "Save each array as a PNG file"),
    _Kind("camera RAW", r"\.(cr[23]|nef|arw|dng|raf|orf|rw2)$", "Export them as JPEG"),
    _Kind("whole-slide", r"\.(svs|ndpi|mrxs)$", "Cut them into tiles, and save those as JPEG"),
    _Kind("video", r"\.(mp4|mov|avi|mkv|webm)$", "Save frames: `ffmpeg -i IN.mp4 -r 1 OUT_%d.jpg`"),
    _Kind("archive", r"\.(zip|tar|tgz|tar\.gz|rar|7z)$", "Extract them, and give the folder"),
)
_ANNOTATIONS = {
    "YOLO's boxes": r"(^|/)labels/.+\.txt$|(^|/)data\.ya?ml$|_darknet\.labels$",
    "COCO's boxes or outlines": r"coco[^/]*\.json$|(^|/)instances_[^/]*\.json$",
    "Pascal VOC's boxes": r"\.xml$",
}
_SNIFFED = 5
START_BYTES = 132


def by_content(start: bytes) -> str | None:
    """What to say of one file that starts so, if it is of a kind that we know."""
    named = (f"a {kind.name} file. {kind.advice}" for kind in _KINDS if re.match(kind.start, start))
    return next(named, None)


def require_readable(found: Found, root: str) -> None:
    """Refuses a source that has no images, and whose files are of a kind that we know."""
    examples = found.examples
    if examples.matching(filenames.IMAGE_ENDING).any():
        return
    unknown = itertools.islice(examples.take(examples.where("outcome", "")), _SNIFFED)
    starts = [
        storage.read(f.file(found.base, root), max(0, f.offset), START_BYTES) for f in unknown
    ]
    if any(map(filenames.starts_as_image, starts)):
        return
    for kind in _KINDS:
        if examples.matching(kind.ending).any() or any(re.match(kind.start, s) for s in starts):
            raise InputError(
                f"{found.base} holds {kind.name} files, which Shardline does not read.\n"
                f"{kind.advice}."
            )


def notes(found: Found) -> list[str]:
    """On such files beside the images, where they are too many to be stray."""
    examples = found.examples
    if not examples.matching("|".join(kind.ending for kind in _KINDS)).any():
        return []
    counts = {kind: int(examples.matching(kind.ending).sum()) for kind in _KINDS}
    return [
        f"{count:,} {kind.name} files are not read. {kind.advice}."
        for kind, count in counts.items()
        if count > len(examples) / 20
    ]


def refuse_annotations(found: Found) -> None:
    """For a source whose folders are no classes: refuses it if it has boxes or outlines."""
    for what, pattern in _ANNOTATIONS.items():
        if (rows := found.examples.matching(pattern)).any():
            shown = first_few(found.examples.only().take(rows).values("path"), 1)
            raise InputError(for_another_job(found.base, f"{what} ({shown})"))


def for_another_job(name: str, what: str) -> str:
    """The message for annotations that say where things are."""
    return (
        f"{name} is for detection or segmentation: it holds {what}. Shardline labels whole "
        "images.\nCrop each object into a folder for its class; or list what each image shows in a "
        "CSV file, with the header `path,labels` and rows such as `1.jpg,cat;dog`."
    )
