"""Computes and draws heat maps, which show where a model found the evidence for its answer."""

import io
import itertools
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from PIL import Image

from shardline.imaging import resizing
from shardline.imaging.colour import Pixels
from shardline.inference.runtimes import Output, Runtime
from shardline.registry.features import Vectors

_CELLS = 8
"""Cells along a side of the occlusion grid. Blocks of 2 × 2 cells are hidden in turn.

Occlusion is used for a model that cannot report its own evidence.
"""
_OPACITY = 0.65
_FAINT, _RAMP = 0.45, 0.25
"""Heat below `_FAINT` is not drawn, and above that it fades in over `_RAMP`."""


@dataclass(frozen=True)
class Explanation:
    """An image's likeliest label with its heat map, or only an `error` if it is unreadable."""

    source: str
    label: str | None = None
    probability: float | None = None
    peak: tuple[int, int] | None = None
    """The x and y of the strongest evidence, in the pixels of the upright file."""
    heat: Vectors | None = None
    """The heat map, from 0 to 1. It covers the whole upright image, at its size in a shard."""
    picture: Image.Image | None = None
    """The upright image with the heat map drawn on it."""
    error: str | None = None

    def _repr_png_(self) -> bytes | None:
        return self.picture._repr_png_() if self.picture else None


def answer_and_heat(
    runtime: Runtime, stored: bytes, class_number: int | None = None
) -> tuple[Output, Vectors]:
    """Returns the output for a preprocessed image, and the heat map of a class or the likeliest.

    The heat map has the image's height and width, and values from 0 to 1. Evidence that all the
    patches share points nowhere, so only what exceeds the median patch's counts.
    """
    pixels = resizing.decode(stored)
    window = resizing.window(pixels, runtime.description.resize_mode)
    answer, evidence = runtime.with_evidence(stored, class_number) or _occlusion_map(
        runtime, stored, pixels, window, class_number
    )
    evidence = np.asarray(evidence - max(0.0, float(np.median(evidence))), np.float32)
    heat = np.zeros(pixels.shape[:2], np.float32)
    smooth = cv2.resize(evidence, heat[window].shape[::-1], interpolation=cv2.INTER_CUBIC)
    heat[window] = np.maximum(smooth, 0)
    return answer, heat / max(float(heat.max()), 1e-12)


def _occlusion_map(
    runtime: Runtime, stored: bytes, pixels: Pixels, window: tuple[slice, slice], number: int | None
) -> tuple[Output, Vectors]:
    """Returns the output, and how far hiding each grid cell lowers a class's log odds."""
    answer = runtime.answer(stored)
    best, plain = int(answer.probabilities.argmax()), np.median(pixels, (0, 1))

    log_odds = partial(runtime.task.log_odds, class_number=best if number is None else number)

    ys, xs = (np.linspace(span.start, span.stop, _CELLS + 1).astype(int) for span in window)
    drops, counts = np.zeros((2, _CELLS, _CELLS), np.float32)
    for row, column in itertools.product(range(_CELLS - 1), repeat=2):
        hidden = pixels.copy()
        hidden[ys[row] : ys[row + 2], xs[column] : xs[column + 2]] = plain
        Image.fromarray(hidden).save(file := io.BytesIO(), "PNG", compress_level=0)
        without = runtime.answer(file.getvalue()).probabilities
        cells = slice(row, row + 2), slice(column, column + 2)
        drops[cells] += log_odds(answer.probabilities) - log_odds(without)
        counts[cells] += 1
    return answer, drops / counts


def peak(heat: Vectors, width: int, height: int) -> tuple[int, int]:
    """Returns the x and y of the heat map's maximum, in a picture of this size."""
    row, column = divmod(int(heat.argmax()), heat.shape[1])
    return int((column + 0.5) * width / heat.shape[1]), int((row + 0.5) * height / heat.shape[0])


def draw_on_image(pixels: Pixels, heat: Vectors) -> Image.Image:
    """Draws a heat map on an image: red to yellow for strong evidence, and a ring at the peak."""
    height, width = pixels.shape[:2]
    levels = cv2.resize(np.asarray(255 * heat, np.uint8), (width, height))
    colours = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_AUTUMN), cv2.COLOR_BGR2RGB)
    cover = np.clip(levels / np.float32(255) - _FAINT, 0, _RAMP) * np.float32(_OPACITY / _RAMP)
    picture = cv2.blendLinear(colours, pixels, cover, 1 - cover)
    if heat.any():
        radius = max(2, round((width * height) ** 0.5 / 14))
        cv2.circle(
            picture, peak(heat, width, height), radius, (0, 230, 255), 1 + radius // 16, cv2.LINE_AA
        )
    return Image.fromarray(picture)


def as_jpeg(picture: Image.Image) -> bytes:
    """Encodes a picture as JPEG without chroma subsampling, which would blur thin lines."""
    picture.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()
