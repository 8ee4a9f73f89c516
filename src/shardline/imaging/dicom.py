"""Reads DICOM files: the picture as a viewer would show it, and which patient it is of."""

import hashlib
import io
import warnings
from typing import Any

import numpy as np
from PIL import Image

from shardline.base import limits
from shardline.base.errors import require_extra

warnings.filterwarnings("ignore", module="pydicom")  # Its warnings may quote a patient's tags.


def _open(data: bytes, **options: Any) -> Any:
    require_extra("dicom")
    import pydicom

    return pydicom.dcmread(io.BytesIO(data), **options)


def as_png(data: bytes) -> bytes:
    """Returns the first frame in 8 bits, as a PNG file with none of the tags.

    Grey values go through the file's first window, or else span their own range. Raises
    ValueError, or any error of pydicom's, if there is no picture to read.
    """
    file = _open(data)
    from pydicom import pixels

    if not {"PixelData", "FloatPixelData"}.intersection(file.dir()):
        raise ValueError("it holds no picture")
    if file.Rows * file.Columns > limits.PIXELS:
        raise ValueError(f"it claims more than the limit of {limits.PIXELS:,} pixels")
    values = pixels.pixel_array(file, index=0)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)
    if values.ndim == 3:
        low, high = 0.0, 255.0 if values.max() < 256 else 65_535.0
    else:
        values = pixels.apply_modality_lut(values, file)
        if "VOILUTSequence" in file and not file.get("WindowWidth"):
            values = pixels.apply_voi(values.astype(int), file)
        low, high = _window(file) or (values.min(), values.max())
    shown = np.clip((values.astype(np.float32) - low) / max(float(high) - float(low), 1e-9), 0, 1)
    shown = 1 - shown if file.PhotometricInterpretation == "MONOCHROME1" else shown
    Image.fromarray(np.uint8(255 * shown + 0.5)).save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def frames(data: bytes) -> int:
    """Returns the number of frames in a file."""
    return int(_open(data, stop_before_pixels=True).get("NumberOfFrames") or 1)


def _window(file: Any) -> tuple[float, float] | None:
    """Returns the values that the first stored window shows as black and as white."""
    if file.get("WindowCenter") in (None, "") or not file.get("WindowWidth"):
        return None
    centre, width = (float(np.ravel(file.get(tag))[0]) for tag in ("WindowCenter", "WindowWidth"))
    return centre - width / 2, centre + width / 2 - 1


def patient_group(start: bytes) -> str:
    """Returns the group of a file's patient or study, from the file's start; empty if it has none.

    The group is one of 65,536 numbers, so it is too short to give the patient's id away. Two
    patients who share one merely stay in the same split.
    """
    tags = ("PatientID", "StudyInstanceUID")
    try:
        file = _open(start, stop_before_pixels=True, specific_tags=list(tags))
        known = next(filter(None, (str(file.get(tag) or "").strip() for tag in tags)), "")
    except (OSError, EOFError, ValueError, KeyError, NotImplementedError):
        return ""  # The shard step reports a damaged file.
    return known and f"patient {hashlib.sha256(known.encode()).hexdigest()[:4]}"
