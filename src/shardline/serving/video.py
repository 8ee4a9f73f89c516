"""Reads the frames of a video file, at a chosen rate."""

import io
import math
from collections.abc import Iterator
from typing import NamedTuple

from shardline import storage
from shardline.base.errors import InputError, first_line, require_extra

USUAL_FPS = 1.0
_EXTENSIONS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")
_ROUNDING = 1e-3
"""The seconds by which a frame may come early, since many formats round to milliseconds."""


class Frame(NamedTuple):
    """One frame as an image file, or the problem that ended the video."""

    name: str
    """The video's path and the frame's time in seconds, as in `line.mp4#t=1.500`."""
    data: bytes = b""
    problem: str = ""


def is_video(path: str) -> bool:
    """Returns whether a path is named as a video file."""
    return path.lower().endswith(_EXTENSIONS) and not storage.is_folder(storage.absolute(path))


def require_rate(fps: float) -> None:
    """Raises InputError unless this is a usable number of frames per second."""
    if not 0 < fps < math.inf:
        raise InputError(f"The frames per second must be more than 0; got {fps}.")


def frames(path: str, fps: float = USUAL_FPS) -> Iterator[Frame]:
    """Yields the first frame of each 1/`fps` seconds, upright.

    If the video cannot be read to its end, the last item says why.
    """
    require_rate(fps)
    require_extra("video")
    import av

    try:
        with (
            storage.local_copy(storage.absolute(path)) as file,
            # A playlist under a video's name could otherwise fetch web addresses.
            av.open(f"file:{file}", options={"protocol_whitelist": "file"}) as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no pictures")
            stream, start, last_taken, count = container.streams.video[0], None, -1, 0
            for count, frame in enumerate(container.decode(stream), 1):
                time = (
                    frame.time
                    if frame.pts is not None
                    else (count - 1) / float(stream.guessed_rate or 25)
                )
                start = time if start is None else start
                if (interval := math.floor((time - start + _ROUNDING) * fps)) > last_taken:
                    last_taken, encoded = interval, io.BytesIO()
                    picture = frame.to_image()  # type: ignore[no-untyped-call]
                    picture.rotate(frame.rotation, expand=True).save(encoded, "BMP")
                    yield Frame(f"{path}#t={time - start:.3f}", encoded.getvalue())
            if not count:
                raise ValueError("it has no frames")
    except ConnectionError:  # An outage says nothing about the file.
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        yield Frame(path, problem=f"cannot be read as a video: {cause}")
