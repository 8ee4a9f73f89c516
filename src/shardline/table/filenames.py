"""Classifies files by name and first bytes, and normalises the names of splits and classes."""

import functools
import io
import re
import unicodedata
from typing import Literal, NamedTuple

from shardline.records.datasets import Split

_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif?|pjpe?g|mpo|a?png|webp|avifs?|hei[cf]s?|hif|tiff?|bmp|dib|gif|jp2|j2k"
    r"|p[bgnp]m|ico|dcm|dicom|ima)"
)
_NOT_IMAGE = re.compile(
    r"\.(txt|md|csv|tsv|lst|jsonl?|manifest|xml|ya?ml|html?|pdf|py|ipynb|xmp|aae)"
)
_RAW = r"\.(cr[23w]|nef|nrw|arw|sr[2fw]|dng|raf|orf|rw2|pef|3fr|iiq|rwl|x3f)$"
_VIDEO = r"\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|mts)$"
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
    rb"|....ftyp(avi[fs]|hei[cxms]|hev[cx]|m[is]f1)|\0\0\0\x0cjP  |.{128}DICM",
    re.DOTALL,
)
_HIDDEN = re.compile(
    r"/(\.|(__macosx|thumbs\.db|desktop\.ini|__pycache__|lost\+found|system volume information"
    r"|[$#@](eadir|recycle(\.bin|d)?|(recently-)?snapshots?|sharebin|__thumb|tmp)|recycler"
    r"|~snapshot|network trash folder)/)"
)
_SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "trainval"),
    "validation": ("validation", "val", "valid", "validate", "dev", "eval", "publictest"),
    "test": ("test", "testing", "privatetest"),
}
_SPLIT_NAMES = {name: split for split, names in _SPELLINGS.items() for name in names}
_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x19]+\Z")

# Zero-width spaces, soft hyphens and marks of direction. Joiners matter inside a word.
_INVISIBLE = r"\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ufeff"
_BLANK = rf"[\s\x00-\x1f\x7f-\x9f\u034f\u180e\u200c\u200d\u2800\u3164\uffa0{_INVISIBLE}]"
_AT_THE_ENDS = re.compile(rf"^{_BLANK}+|{_BLANK}+\Z|(?<=\w)[\ufe00-\ufe0f]+\Z")

SIGNATURE_BYTES = 132
DICOM_EXTENSION = r"\.(dcm|dicom|ima)$"
IMAGE_EXTENSION = f"{_IMAGE.pattern}$"
TABLE_EXTENSION = r"\.(csv|tsv|tab|txt|lst|jsonl?|ndjson|manifest|xml|xls[xmb]?|ods)$"


def is_hidden(path: str) -> bool:
    """Returns whether a path below the source is hidden, or is a system file such as Thumbs.db."""
    return _HIDDEN.search(f"/{path.lower()}/") is not None


def named_as_image(path: str) -> bool | None:
    """Returns whether the extension is an image's, or None if only the first bytes can tell."""
    stem, _, suffix = path.rpartition(".")
    if "/" in suffix or not stem.rpartition("/")[2].strip("."):
        return None
    return _suffix_is_of_image(suffix)


@functools.lru_cache(maxsize=256)
def _suffix_is_of_image(suffix: str) -> bool | None:
    extension = f".{suffix.lower()}"
    if _IMAGE.fullmatch(extension):
        return True
    # A RAW file starts as a TIFF does, and would give its thumbnail.
    return (
        False
        if _NOT_IMAGE.fullmatch(extension) or re.match(f"{_RAW}|{_VIDEO}", extension)
        else None
    )


def what_else(path: str) -> str:
    """Returns the reason for ignoring a file whose name says that it is not an image."""
    if re.search(_RAW, path.lower()):
        return "a camera RAW file"
    return "a video" if re.search(_VIDEO, path.lower()) else "not an image"


def is_dicom(start: bytes) -> bool:
    """Returns whether the first `SIGNATURE_BYTES` are those of a DICOM file."""
    return start[128:132] == b"DICM"


def named_as_table(path: str) -> bool:
    """Returns whether a path has the extension of a label file format."""
    return re.search(TABLE_EXTENSION, path.lower()) is not None


def starts_as_image(data: bytes) -> bool:
    """Returns whether the first `SIGNATURE_BYTES` are those of a supported image format."""
    return _SIGNATURE.match(data) is not None


def starts_as_text(start: bytes) -> bool:
    """Returns whether the first few hundred bytes are UTF-16, or have no control character."""
    return _TEXT.match(start) is not None and not starts_as_image(start)


def split_named(name: str) -> Split | Literal[""]:
    """Returns the split that a whole folder name or cell stands for, or ""."""
    return _SPLIT_NAMES.get(name.strip().lower(), "")


def split_within(name: str) -> Split | Literal[""]:
    """Returns the split named by a word in a name, as in `seg_train`, or "" if none or several."""
    splits = {split_named(word) for word in words(name)} - {""}
    return splits.pop() if len(splits) == 1 else ""


def split_of_path(path: str) -> Split | Literal[""]:
    """Returns the split named by the innermost part of a path that names one, or ""."""
    return next(filter(None, map(split_within, reversed(path.split("/")))), "")


def words(name: str) -> list[str]:
    """Returns a name's words, in lower case and without digits.

    For example, `trainLabels_2` gives `train` and `labels`.
    """
    return re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())


def normalised_name(name: str) -> str:
    """Returns a key that is equal for names that differ only by case or Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def printable(name: str) -> str:
    """Returns a name as valid Unicode, with any undecodable bytes written as escapes."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def trim(text: str) -> str:
    """Returns the text without the spaces and invisible characters around it."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return _AT_THE_ENDS.sub("", text)


def class_name(name: str) -> str:
    """Normalises a class name, so that names that look the same are equal.

    It removes invisible characters and applies NFC, as macOS and Linux encode accents differently.
    """
    seen = trim(re.sub(f"[{_INVISIBLE}]", "", printable(name)))
    return unicodedata.normalize("NFC", seen or printable(name))


class _ForeignKind(NamedTuple):
    """An unsupported file format: a pattern for its extension, and advice."""

    name: str
    suffix: str
    advice: str


FOREIGN_KINDS = (
    _ForeignKind(
        "NIfTI or NRRD", r"\.(nii(\.gz)?|nrrd|mh[ad])$", "Save the slices that matter as PNG"
    ),
    _ForeignKind("NumPy or HDF5", r"\.(np[yz]|h5|hdf5)$", "Save each array as a PNG file"),
    _ForeignKind("camera RAW", _RAW, "Export them as JPEG"),
    _ForeignKind(
        "whole-slide", r"\.(svs|ndpi|mrxs)$", "Cut them into tiles, and save those as JPEG"
    ),
    _ForeignKind("video", _VIDEO, "Save frames: `ffmpeg -i IN.mp4 -r 1 OUT_%d.jpg`"),
    _ForeignKind(
        "archive", r"\.(zip|tar|tgz|tar\.gz|rar|7z)$", "Extract them, and give the folder"
    ),
)

FOREIGN_EXTENSION = "|".join(kind.suffix for kind in FOREIGN_KINDS)


def may_name_images(path: str) -> bool:
    """Returns whether a file could be a label file: it is not hidden or known as something else."""
    return not (
        named_as_image(path) or is_hidden(path) or re.search(FOREIGN_EXTENSION, path.lower())
    )


def extension_for(data: bytes) -> str:
    """Returns the file extension, with its dot, for an image with these bytes."""
    from PIL import Image

    try:
        return f".{Image.open(io.BytesIO(data)).format}".lower()
    except (OSError, Image.DecompressionBombError):  # Our decoders read more than Pillow does.
        return ".image"
