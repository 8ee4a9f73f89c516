"""Benchmark sources, derived from real images so that every file has different pixels."""

import io
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageOps, JpegImagePlugin

from shardline.base import machine


def fill(
    folder: Path, count: int, make: Callable[[int], tuple[str, bytes]], start: int = 0
) -> Path:
    """Keeps what an earlier run made."""

    def write(number: int) -> None:
        name, data = make(number)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    done = folder.with_name(f"{folder.name}.done")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        list(machine.in_chunks(write, list(range(start, start + count)), machine.cores(), 16))
        done.touch()
    return folder


def flowers(data: Path, folder: Path, count: int, start: int = 0, unlike: bool = False) -> Path:
    """Each photo again and again, a pixel smaller each time, at its own JPEG quality.

    If they are to be `unlike`, each time is also turned, mirrored or a negative, and so no copy.
    """
    originals = sorted(data.glob("flowers/*/*.jpg"), key=lambda path: path.name)

    def make(number: int) -> tuple[str, bytes]:
        turn, at = divmod(number, len(originals))
        with Image.open(originals[at]) as image:
            assert isinstance(image, JpegImagePlugin.JpegImageFile)
            options = {
                "qtables": image.quantization,
                "subsampling": JpegImagePlugin.get_sampling(image),
            }
            cropped = image.crop((turn % 4, turn // 4, image.width, image.height))
        if unlike:
            cropped = cropped.transpose(turn % 8 - 1) if turn % 8 else cropped
            cropped = ImageOps.invert(cropped) if turn // 8 else cropped
        cropped.putpixel((0, 0), (at % 256,) * len(cropped.getbands()))
        cropped.save(encoded := io.BytesIO(), "JPEG", **options)
        return f"{originals[at].parent.name}/{number}.jpg", encoded.getvalue()

    return fill(folder, count, make, start)


def tiles(data: Path, folder: Path, count: int) -> Path:
    """Random squares of the flower photos, at 36 px."""
    files = sorted(data.glob("flowers/*/*.jpg"))
    originals = [
        cv2.resize(cv2.imread(str(file)), (144, 144), interpolation=cv2.INTER_AREA)
        for file in files
    ]

    def make(number: int) -> tuple[str, bytes]:
        at, (top, left) = number % len(files), np.random.default_rng(number).integers(108, size=2)
        tile = originals[at][top : top + 36, left : left + 36]
        return f"{files[at].parent.name}/{number}.png", cv2.imencode(".png", tile)[1].tobytes()

    return fill(folder, count, make)


def phone(data: Path, folder: Path, count: int) -> Path:
    originals = [np.asarray(Image.open(path)) for path in sorted(data.glob("formats/phone/*.jpg"))]

    def make(number: int) -> tuple[str, bytes]:
        turn, at = divmod(number, len(originals))
        pixels = np.ascontiguousarray(originals[at][turn:, turn:])
        return f"{at}/{number}.jpg", simplejpeg.encode_jpeg(pixels, 92, "RGB", "420")

    return fill(folder, count, make)


def mnist(data: Path, folder: Path, copies: int) -> Path:
    """MNIST, and further copies that differ from it in a corner pixel."""
    digits: list[tuple[str, bytes]] = []
    if not folder.with_name(f"{folder.name}.done").exists():
        with tarfile.open(data / "mnist.tar.xz") as archive:
            members = (member for member in archive if member.name.endswith(".png"))
            digits = [(m.name.partition("/")[2], archive.extractfile(m).read()) for m in members]

    def make(number: int) -> tuple[str, bytes]:
        copy, at = divmod(number, len(digits))
        name, encoded = digits[at]
        if copy:
            pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
            pixels[0, 0] = copy
            encoded = cv2.imencode(".png", pixels)[1].tobytes()
        return name.replace(".png", f"-{copy}.png"), encoded

    return fill(folder, 70_000 * copies, make)
