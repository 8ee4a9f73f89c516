"""Drawn parts, good or with a small defect of one of three kinds."""

import zlib

import numpy as np
from PIL import Image

from tests.helpers import encode, put

SIDE = 112
SPOTS = {"rust": (220, 60, 20), "mould": (20, 200, 60), "ink": (20, 30, 220)}


def spot_of(number):
    """The x and y of the top left corner of a defect, which is 20 px wide."""
    return np.random.default_rng(number).integers(4, SIDE - 24, 2)


def part(number, kind="good", tint=(0, 0, 0)):
    rng = np.random.default_rng(zlib.crc32(f"{kind} {number}".encode()))
    grey = Image.fromarray(np.uint8(rng.integers(110, 170, (8, 8))))
    pixels = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC))[..., None]
    pixels = np.uint8(np.clip(pixels + np.array(tint), 0, 255))
    if kind != "good":
        x, y = spot_of(number)
        pixels[y : y + 20, x : x + 20] = SPOTS[kind]
    return encode(pixels)


def add(folder, kind, numbers, **options):
    return [put(folder / f"{kind}-{n}.png", part(n, kind, **options)) for n in numbers]


def held_up(answers, normal="good"):
    return [answer.label != normal or answer.needs_review for answer in answers]
