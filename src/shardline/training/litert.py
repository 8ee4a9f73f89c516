"""A frozen backbone under LiteRT, where a short race shows that to be faster than TensorFlow."""

import contextlib
import platform
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardline import machine, progress
from shardline.errors import first_line
from shardline.models import converting
from shardline.models.interpreters import Interpreters
from shardline.registry.features import Vectors
from shardline.sources.columnar import Digests

EIGHT_BITS = "int8"
"""Such features are kept apart from the float32 ones, which alone are used to score a model."""
NAMES = {False: "LiteRT", True: "LiteRT with 8-bit weights"}

_WORTH_TRYING_SECONDS = {False: 90, True: 40}
"""Of work ahead, in float32 and in 8 bits. Converting a backbone takes about 8."""
_LEAST_COSINE = {False: 0.99999, True: 0.99}
_LEAST_GAIN = 1.05


class Backbone:
    """From batches of uint8 pixels to features."""

    def __init__(self, network: Any, in_eight_bits: bool) -> None:
        self.in_eight_bits = in_eight_bits
        self.interpreters = Interpreters(converting.backbone_to_litert(network, in_eight_bits))

    def __call__(self, pixels: Any) -> Vectors:
        """A row for each image."""
        rows = machine.in_threads(self._one, np.asarray(pixels), self.interpreters.count)
        return np.stack(list(rows))

    def stream(self, batches: Iterable[tuple[Digests, Any]]) -> Iterator[tuple[Digests, Vectors]]:
        """Ids and their rows. Each core takes a whole batch, so that none waits for another."""

        def rows(batch: tuple[Digests, Any]) -> tuple[Digests, Vectors]:
            ids, pixels = batch
            return ids, np.stack(list(map(self._one, np.asarray(pixels)[: len(ids)])))

        return machine.in_threads(rows, batches, self.interpreters.count)

    def _one(self, image: Any) -> Vectors:
        return self.interpreters(image)["features"]


def multiplies_bytes(system: Path = Path("/")) -> bool:
    """Whether the processor has VNNI or Arm's dot product, without which 8 bits gain nothing."""
    with contextlib.suppress(OSError):
        flags = set((system / "proc/cpuinfo").read_text().split())
        return not flags.isdisjoint(("avx512_vnni", "avx_vnni", "asimddp"))
    return platform.machine() == "arm64"


def if_faster(
    network: Any,
    in_eight_bits: bool,
    pixels: Any,
    exact: Vectors,
    seconds: float,
    batches_ahead: float,
) -> Backbone | None:
    """Races it on a batch whose `exact` features took TensorFlow so many seconds."""
    if seconds * batches_ahead < _WORTH_TRYING_SECONDS[in_eight_bits]:
        return None
    try:
        backbone = Backbone(network, in_eight_bits)
        backbone(pixels[: machine.cores()])  # The first call packs the weights.
        started = time.monotonic()
        features = backbone(pixels)
    except Exception as error:  # noqa: BLE001 - The converter fails in many ways, and is optional.
        progress.say(f"LiteRT cannot run this backbone, so TensorFlow does: {first_line(error)}")
        return None
    gain, likeness = seconds / (time.monotonic() - started), least_cosine(features, exact)
    if gain < _LEAST_GAIN or likeness < _LEAST_COSINE[in_eight_bits]:
        return None
    caveat = f", with features {likeness:.1%} alike. Scoring and serving stay in float32"
    progress.say(f"Using {NAMES[in_eight_bits]}: {gain:.1f}× as fast here{caveat * in_eight_bits}.")
    return backbone


def least_cosine(ours: Vectors, theirs: Vectors) -> float:
    """Over pairs of rows."""
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(1) / np.maximum(lengths, 1e-12)).min())
