"""Plants recognisable images, and searches every file of a root for what is left of them."""

import base64
import contextlib
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from shardline import storage
from shardline.registry import features
from shardline.table.examples import content_id
from tests import helpers

NAME = "Zofia"
"""A part of the name of every planted file."""
MAGENTA = (250, 0, 250)
"""The colour of every planted image, and of no other."""

_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG")
_BASE64_IMAGE = re.compile(rb"(?:/9j/|iVBORw0KGgo)[A-Za-z0-9+/]+=*")


def planted(seed, size=(48, 40), **options):
    return helpers.picture(("planted", seed), MAGENTA, size, **options)


def _unpacked(name, data):
    """The bytes of a file, and those of everything that is compressed or encoded in it."""
    yield data
    yield from map(base64.b64decode, _BASE64_IMAGE.findall(data))
    if name.endswith(".parquet"):
        for column in pq.read_table(pa.BufferReader(data)).columns:
            yield from (bytes(b) for chunk in column.chunks for b in chunk.buffers() if b)


def _shows_magenta(data):
    for start in _IMAGE_START.finditer(data):
        with contextlib.suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            image = Image.open(io.BytesIO(data[start.start() : start.start() + 200_000]))
            red, green, blue = np.asarray(image.convert("RGB")).mean((0, 1))
            if min(red, blue) > 200 and green < 60:
                return True
    return False


class Traces:
    """Remembers the ids and the stored features of some files, to search for them later."""

    def __init__(self, root, files):
        self.root, ids = str(root), [content_id(data) for data in files]
        self.ids = [form for id in ids for form in (id.encode(), bytes.fromhex(id))]
        self.features = []
        for file in (f for f in storage.walk(f"{root}/features") if f.name.endswith(".parquet")):
            found, rows = features.read_vectors(self.root, f"features/{file.name}")
            self.features += [row.tobytes() for row in rows[np.isin(found, self.ids[1::2])]]

    def find(self):
        """Pairs of a kind of trace and the file that has it."""
        found = set()
        for file in storage.walk(self.root):
            if file.name.startswith(("backbones/", "weights/")):
                continue
            parts = list(_unpacked(file.name, storage.read(f"{self.root}/{file.name}")))
            whole = b"".join([file.name.encode(), *parts])
            kinds = {
                "name": NAME.encode() in whole,
                "id": any(id in whole for id in self.ids),
                "features": any(row in whole for row in self.features),
                "pixels": not file.name.endswith((".npz", ".tflite", ".keras"))
                and any(map(_shows_magenta, parts)),
            }
            found |= {(kind, file.name) for kind, is_there in kinds.items() if is_there}
        return found

    def areas(self, kind):
        return {name.partition("/")[0] for found, name in self.find() if found == kind}
