"""The settings that decide an image's pixels. Datasets and models both record them."""

from dataclasses import asdict, dataclass
from typing import Self

from shardline.config import Data
from shardline.storage import documents

VERSION = 1
"""Raise this when the same file would give other pixels, so that old records are not reused."""

_BACKGROUNDS = {"white": 255, "grey": 128, "black": 0}


@dataclass(frozen=True)
class Preprocessing:
    image_size: int
    short_side: int
    background: int
    """The grey level shown through transparent pixels."""
    version: int = VERSION

    @classmethod
    def of(cls, settings: Data) -> Self:
        size = settings.image_size
        return cls(size, round(size * 8 / 7), _BACKGROUNDS[settings.background])

    @property
    def key(self) -> str:
        return f"{self.image_size}px-{documents.digest(asdict(self))[:8]}"

    def stored_size(self, width: int, height: int) -> tuple[int, int]:
        scale = min(1.0, self.short_side / min(width, height))
        return round(width * scale), round(height * scale)
