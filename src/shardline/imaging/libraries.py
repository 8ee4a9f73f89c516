"""The image libraries' settings that hold for a whole process, and so are not ours to change in a
program that only imports Shardline.
"""

import sys
import warnings

from shardline.base import limits

_is_our_process = False


def claim_process() -> None:
    """For a command, a step or a job's worker. It imports nothing that is not yet needed."""
    global _is_our_process
    _is_our_process = True
    if "cv2" in sys.modules:
        set_up_if_ours()


def set_up_if_ours() -> None:
    """For whatever imports the libraries, which may happen before `claim_process` or after."""
    if not _is_our_process:
        return
    import cv2
    from PIL import Image

    cv2.setNumThreads(0)  # We run one image per thread.
    Image.MAX_IMAGE_PIXELS = limits.PIXELS
    # Pillow warns of junk EXIF and of large images; we tolerate the first and refuse the second.
    warnings.filterwarnings("ignore", module=r"PIL\.")
