"""What a file's name and first bytes say about it."""

import functools
import io
import re
import unicodedata
from typing import Literal, NamedTuple

from shardline.records.datasets import Split

_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif?|pjpe?g|mpo|a?png|webp|avifs?|hei[cf]s?|hif|tiff?|bmp|dib|gif|jp2|j2k"
    r"|p[bgnp]m|ico)"
)
_NOT_IMAGE = re.compile(
    r"\.(txt|md|csv|tsv|lst|jsonl?|manifest|xml|ya?ml|html?|pdf|py|ipynb|xmp|aae|mp4|mov)"
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
    rb"|....ftyp(avi[fs]|hei[cxms]|hev[cx]|m[is]f1)|\0\0\0\x0cjP  ",
    re.DOTALL,
)
_HIDDEN = re.compile(r"/(\.|(__macosx|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin|__pycache__)/)")
_SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "trainval"),
    "validation": ("validation", "val", "valid", "validate", "dev", "eval", "publictest"),
    "test": ("test", "testing", "privatetest"),
}
_SPLIT_NAMES = {name: split for split, names in _SPELLINGS.items() for name in names}
_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x19]+\Z")

# Zero-width spaces, soft hyphens and marks of direction. Joiners matter inside a word.
_NEVER_SEEN = r"\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ufeff"
_BLANK = rf"[\s\x00-\x1f\x7f-\x9f\u034f\u180e\u200c\u200d\u2800\u3164\uffa0{_NEVER_SEEN}]"
_AT_THE_ENDS = re.compile(rf"^{_BLANK}+|{_BLANK}+\Z|(?<=\w)[\ufe00-\ufe0f]+\Z")

SIGNATURE_BYTES = 16
IMAGE_ENDING = f"{_IMAGE.pattern}$"
TABLE_ENDING = r"\.(csv|tsv|tab|txt|lst|jsonl?|ndjson|manifest|xml|xls[xmb]?|ods)$"


def is_hidden(path: str) -> bool:
    """Whether a path below the source is hidden, or is something an operating system left."""
    return _HIDDEN.search(f"/{path.lower()}/") is not None


def named_as_image(path: str) -> bool | None:
    """None when the extension does not tell, and the first bytes must."""
    stem, _, ending = path.rpartition(".")
    if "/" in ending or not stem.rpartition("/")[2].strip("."):
        return None
    return _ending_is_of_image(ending)


@functools.lru_cache(maxsize=256)
def _ending_is_of_image(ending: str) -> bool | None:
    extension = f".{ending.lower()}"
    if _IMAGE.fullmatch(extension):
        return True
    return False if _NOT_IMAGE.fullmatch(extension) else None


def named_as_table(path: str) -> bool:
    """Whether it has the extension of a kind of label file."""
    return re.search(TABLE_ENDING, path.lower()) is not None


def starts_as_image(data: bytes) -> bool:
    """Whether the first `SIGNATURE_BYTES` are those of a format that we read."""
    return _SIGNATURE.match(data) is not None


def starts_as_text(start: bytes) -> bool:
    """Whether the first few hundred bytes are UTF-16, or have no control character."""
    return _TEXT.match(start) is not None and not starts_as_image(start)


def split_named(name: str) -> Split | Literal[""]:
    """The split that a folder or cell stands for, or the empty string."""
    return _SPLIT_NAMES.get(name.strip().lower(), "")


def split_within(name: str) -> Split | Literal[""]:
    """The split that a word of a name stands for, as in `seg_train` or `cifar10-test.tfrecord`."""
    splits = {split_named(word) for word in words(name)} - {""}
    return splits.pop() if len(splits) == 1 else ""


def split_of_path(path: str) -> Split | Literal[""]:
    """`split_within` the innermost part that names one."""
    return next(filter(None, map(split_within, reversed(path.split("/")))), "")


def words(name: str) -> list[str]:
    """In lower case, without digits: `trainLabels_2` has `train` and `labels`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())


def loose(name: str) -> str:
    """The same for names that differ only by case or Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def printable(name: str) -> str:
    """A name as valid Unicode, with the bytes of a misencoded one written as escapes."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def trimmed(text: str) -> str:
    """Without the spaces and invisible characters around it."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return _AT_THE_ENDS.sub("", text)


def class_name(name: str) -> str:
    """The same for names that look the same. macOS and Linux spell accents differently."""
    seen = trimmed(re.sub(f"[{_NEVER_SEEN}]", "", printable(name)))
    return unicodedata.normalize("NFC", seen or printable(name))


class _ForeignKind(NamedTuple):
    name: str
    ending: str
    advice: str
    start: bytes = b"(?!)"


FOREIGN_KINDS = (
    _ForeignKind(
        "DICOM",
        r"\.(dcm|dicom|ima)$",
        "Convert them to 16-bit PNG, for instance with DCMTK: `dcmj2pnm +on2 IN.dcm OUT.png`",
        rb"(?s).{128}DICM",
    ),
    _ForeignKind(
        "NIfTI or NRRD", r"\.(nii(\.gz)?|nrrd|mh[ad])$", "Save the slices that matter as PNG"
    ),
    _ForeignKind("NumPy or HDF5", r"\.(np[yz]|h5|hdf5)$", "Save each array as a PNG file"),
    _ForeignKind("camera RAW", r"\.(cr[23]|nef|arw|dng|raf|orf|rw2)$", "Export them as JPEG"),
    _ForeignKind(
        "whole-slide", r"\.(svs|ndpi|mrxs)$", "Cut them into tiles, and save those as JPEG"
    ),
    _ForeignKind(
        "video", r"\.(mp4|mov|avi|mkv|webm)$", "Save frames: `ffmpeg -i IN.mp4 -r 1 OUT_%d.jpg`"
    ),
    _ForeignKind(
        "archive", r"\.(zip|tar|tgz|tar\.gz|rar|7z)$", "Extract them, and give the folder"
    ),
)

FOREIGN_ENDING = "|".join(kind.ending for kind in FOREIGN_KINDS)


def may_name_images(path: str) -> bool:
    """Whether a file could be a label file, as any can that is not known as something else."""
    return not (named_as_image(path) or is_hidden(path) or re.search(FOREIGN_ENDING, path.lower()))


def foreign_by_content(start: bytes) -> str | None:
    """What to say of one file that starts so, if it is of a kind that we know."""
    named = (
        f"a {kind.name} file. {kind.advice}"
        for kind in FOREIGN_KINDS
        if re.match(kind.start, start)
    )
    return next(named, None)


def ending_for(data: bytes) -> str:
    """For the name of an image file with these bytes."""
    from PIL import Image

    try:
        return f".{Image.open(io.BytesIO(data)).format}".lower()
    except (OSError, Image.DecompressionBombError):  # Our decoders read more than Pillow does.
        return ".image"
