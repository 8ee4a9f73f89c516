"""Applies the process-wide settings of OpenCV and Pillow, but only in Shardline's own processes.

A program that merely imports Shardline keeps its own settings.
"""

import sys
import warnings

from shardline.base import limits

_is_our_process = False


def claim_process() -> None:
    """Marks this process as Shardline's own: a command, a step or a job's worker.

    The settings are applied now if OpenCV is loaded, and otherwise later, so that nothing is
    imported early.
    """
    global _is_our_process
    _is_our_process = True
    if "cv2" in sys.modules:
        set_up_if_ours()


def set_up_if_ours() -> None:
    """Applies the settings if `claim_process` has been called.

    A module that imports the libraries calls this, since it may load before or after the claim.
    """
    if not _is_our_process:
        return
    import cv2
    from PIL import Image

    cv2.setNumThreads(0)  # We run one image per thread.
    Image.MAX_IMAGE_PIXELS = limits.PIXELS
    # Pillow warns of junk EXIF and of large images; we tolerate the first and refuse the second.
    warnings.filterwarnings("ignore", module=r"PIL\.")
