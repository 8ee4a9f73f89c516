"""The ways to run a model: a backbone and a head under LiteRT, one exported file, or a SavedModel.

Images are passed as the encoded bytes that a shard would store.
"""

import abc
import functools
import io
import itertools
import json
import threading
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from typing_extensions import override

from shardline import tasks
from shardline.base.errors import ShardlineError
from shardline.heads.ensemble import Ensemble
from shardline.imaging import resizing
from shardline.inference import eight_bits, patch_memory, review_rule
from shardline.inference.extractor import Extractor, Interpreters, Network, in_batches, is_litert
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records import migrations
from shardline.records.features import ALL_PATCHES
from shardline.records.models import Description, EightBitError, EightBitRuntime
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.registry.models import DESCRIPTION_FILE
from shardline.tasks import inspection
from shardline.tasks.answers import Probabilities

Key = TypeVar("Key")

_ROWS_AT_A_TIME = 100
"""Few enough rows that their patch tokens stay in the CPU cache from one head to the next."""

_USUAL_PATCHES = 0.75
"""The share of an image's patches, those nearest to the good parts, that a heat map leaves cold."""

LABELS_FILE = "labels.txt"
_ONNX_KEY = "shardline"


class Output(NamedTuple):
    """A model's prediction for one image."""

    probabilities: Probabilities
    review: str
    """The reason why the prediction needs review, or the empty string."""
    anomaly_score: float | None = None


class Runtime(abc.ABC):
    """A loaded model. Thread-safe."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.task = tasks.named(description.task, description.thresholds)

    @abc.abstractmethod
    def answer(self, stored: bytes) -> Output:
        """Returns the prediction for one image."""

    @abc.abstractmethod
    def features(self, stored: bytes) -> Vectors:
        """Returns the features of one image."""

    def with_evidence(
        self, stored: bytes, class_number: int | None = None
    ) -> tuple[Output, Vectors] | None:
        """Returns the prediction, and each patch's contribution to a class or to the likeliest.

        Unless the answer names a known defect, a model with a normal class gives each patch's
        distance from the good parts instead. Returns None if the model cannot attribute its
        prediction to patches.
        """
        return None

    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Output]]:
        """Yields each image's key and prediction."""
        for keys, outputs in in_batches(self.answer, images, self.description.resize_mode):
            yield from zip(keys, outputs, strict=True)

    def embed(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Sequence[Key], Vectors]]:
        """Yields the images' keys and features, a batch at a time."""
        batches = in_batches(self.features, images, self.description.resize_mode)
        return ((keys, np.stack(rows)) for keys, rows in batches)

    def outputs(
        self, probabilities: Probabilities, distances: Vectors, from_good_parts: Vectors | None
    ) -> Iterator[Output]:
        """Returns predictions from a head's probabilities and from out-of-distribution scores.

        Only a model with a normal class needs the distances `from_good_parts`.
        """
        model, scores = self.description, None
        if model.inspection:
            probabilities, scores = inspection.apply(
                model.inspection, model.classes, probabilities, from_good_parts
            )
        return self._reviewed(probabilities, distances, scores)

    def _reviewed(
        self, probabilities: Probabilities, distances: Vectors, scores: Vectors | None
    ) -> Iterator[Output]:
        numbers = review_rule.reason_numbers(
            self.description, self.task, self._finite(probabilities), distances, scores
        )
        reasons = (review_rule.REASONS[number] for number in numbers.tolist())
        each = itertools.repeat(None) if scores is None else scores.tolist()
        return map(Output, probabilities, reasons, each)

    def _finite(self, values: Vectors) -> Vectors:
        if not np.isfinite(values).all():
            model = self.description.model
            raise ShardlineError(f"Model {model} answers with NaN, and cannot be used.")
        return values


class SplitRuntime(Runtime):
    """A runtime with a separate backbone and head, so that it can predict from stored features."""

    @abc.abstractmethod
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        """Yields a prediction for each row of features, by running the head alone."""

    def as_trained(self) -> "SplitRuntime":
        """Returns a runtime that gives 8-bit features, if the head was fitted to such features and
        they are faster here; otherwise itself. They suit searching and comparing images."""
        return self


class LiteModel(SplitRuntime):
    """A model whose backbone runs under LiteRT. Its head is an `Ensemble` or a LiteRT graph."""

    def __init__(
        self,
        description: Description,
        extractor: Extractor,
        files: dict[str, bytes],
        quantise_for: EightBitRuntime | None = None,
    ) -> None:
        """Loads the head and the distance model from `files`, which need not hold the backbone.

        With `quantise_for`, the backbone always runs in 8 bits, under that runtime.
        """
        super().__init__(description)
        self._extractor, self._quantise_for = extractor, quantise_for
        self._quantising = threading.Lock()
        self._other_files = {name: files[name] for name in files if name != models.BACKBONE_FILE}
        self._head: Ensemble | Interpreters
        if graph := files.get(models.HEAD_FILE):
            self._head = Interpreters(graph)
        else:
            self._head = Ensemble.decode(files[models.HEAD_WEIGHTS_FILE], description.layout)
        distance_model = files.get(models.DISTANCE_MODEL_FILE)
        self._distance_model = DistanceModel.decode(distance_model) if distance_model else None

    @property
    def extractor(self) -> Extractor:
        """The backbone. Any quantising waits until first use, as cached features need none."""
        with self._quantising:
            if runtime := self._quantise_for:  # Replacing it frees the float32 weights.
                self._extractor = self._extractor.in_eight_bits(runtime) or self._extractor
                self._quantise_for = None
        return self._extractor

    @property
    def files(self) -> dict[str, bytes]:
        """The model's files by name, including the backbone."""
        return self._other_files | {models.BACKBONE_FILE: self.extractor.content}

    @property
    def _fast_runtime(self) -> EightBitRuntime | None:
        """The model's runtime for 8 bits, or None unless that is faster on this machine."""
        runtime = self.description.eight_bit_runtime or "LiteRT"
        is_faster = not self._extractor.is_on_gpu and runtime in eight_bits.fast_runtimes()
        return runtime if is_faster else None

    @functools.cached_property
    def _in_eight_bits(self) -> Extractor | None:
        """The 8-bit extractor, or None unless it suits the model and is faster on this machine."""
        model = self.description
        if not (runtime := self._fast_runtime):
            return None
        if content := self._other_files.get(models.INTEGERS_FILE):
            return Extractor(content, model.resize_mode, model.layout)
        return self.extractor.in_eight_bits(runtime) if model.suits_eight_bits else None

    @property
    def _first_try(self) -> Extractor | None:
        """The 8-bit extractor, unless so many answers are close calls that it would lose time."""
        model = self.description
        most = eight_bits.MOST_CLOSE_CALLS[model.eight_bit_runtime or "LiteRT"]
        return self._in_eight_bits if (model.close_calls or 0) <= most else None

    @override
    def answer(self, stored: bytes) -> Output:
        """Predicts in 8 bits where that is faster, and repeats only a close call in float32."""
        return self._answer(stored, self._first_try, "features")[0]

    def _answer(
        self, stored: bytes, quicker: Extractor | None, *wanted: str
    ) -> tuple[Output, dict[str, Vectors]]:
        """Returns the prediction, and the `wanted` outputs of the extractor that gave it."""
        if quicker and isinstance(self._head, Ensemble):
            outputs = quicker.outputs(stored, *wanted)
            measured = self._measure(self._head, outputs["features"][None])
            if not self._is_close_call(*measured):
                return next(self._from_logits(*measured)), outputs
        outputs = self.extractor.outputs(stored, *wanted)
        return next(self.from_features(self._finite(outputs["features"])[None])), outputs

    @override
    def as_trained(self) -> "LiteModel":
        if not (self.description.suits_eight_bits and (runtime := self._fast_runtime)):
            return self
        description = self.description.replace(suits_eight_bits=None)
        return LiteModel(description, self._extractor, self._other_files, runtime)

    def _is_close_call(self, logits: Vectors, distance: Vectors, from_good_parts: Vectors) -> bool:
        """Returns whether quantisation error could change the labels or the reason for review."""
        directions = 2 * self.task.decided(self.task.probabilities(logits)).astype(np.float32) - 1
        error = self.description.eight_bit_error or EightBitError()
        first, second = np.array([[1, 1, -1, -1], [1, -1, 1, -1]], np.float32)
        outputs = self._from_logits(
            logits + first[:, None] * error.logit * directions,
            distance * (1 - first * error.distance),
            from_good_parts * (1 + second * (error.from_good_parts or error.distance)),
        )
        verdicts = {(self.task.decided(o.probabilities[None]).tobytes(), o.review) for o in outputs}
        return len(verdicts) > 1

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._finite(self.extractor(stored))

    @override
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        if isinstance(self._head, Interpreters):
            for found in map(self._head, vectors):
                distances = (
                    found.get(name, found["distance"]).reshape(1)
                    for name in ("distance", "from_good_parts")
                )
                yield from self.outputs(found["probabilities"][None], *distances)
            return
        for start in range(0, len(vectors), _ROWS_AT_A_TIME):
            rows = vectors[start : start + _ROWS_AT_A_TIME]
            yield from self._from_logits(*self._measure(self._head, rows))

    @override
    def with_evidence(
        self, stored: bytes, class_number: int | None = None
    ) -> tuple[Output, Vectors] | None:
        if not (isinstance(self._head, Ensemble) and self.extractor.has_patches):
            return None
        # A small model's integer backbone does not give its patches.
        quicker = None if models.INTEGERS_FILE in self._other_files else self._first_try
        answer, outputs = self._answer(stored, quicker)
        features, probabilities, model = outputs["features"], answer.probabilities, self.description
        memory, rule = self._distance_model and self._distance_model.memory, model.inspection
        names_defect = (
            rule and rule.knows_defects and model.classes[probabilities.argmax()] != rule.normal
        )
        if memory and not names_defect and ALL_PATCHES in model.layout.names:
            patches = patch_memory.patches_of(features[None], model.layout)
            distances = memory.patch_distances(patches).reshape(outputs["grid"].shape[:2])
            return answer, distances - np.quantile(distances, _USUAL_PATCHES)
        class_number = int(probabilities.argmax()) if class_number is None else class_number
        toward = self.task.logit_direction(class_number, len(probabilities))
        places = outputs.get("places", features[:0])
        return answer, self._head.contributions(features, outputs["grid"], places, toward)

    def _measure(self, head: Ensemble, rows: Vectors) -> tuple[Vectors, Vectors, Vectors]:
        """Returns the logits, the out-of-distribution scores and the distances from good parts."""
        distances = from_good_parts = np.zeros(len(rows), np.float32)
        if model := self._distance_model:
            distances, layout = model.distances(rows), self.description.layout
            if self.description.inspection:  # One at a time, as each needs a large matrix.
                from_good_parts = np.concatenate(
                    [model.from_good_parts(r[None], layout) for r in rows]
                )
        return head.logits(rows), distances, from_good_parts

    def _from_logits(
        self, logits: Vectors, distances: Vectors, from_good_parts: Vectors
    ) -> Iterator[Output]:
        return self.outputs(self.task.probabilities(logits), distances, from_good_parts)


class SingleFile(Runtime):
    """An exported LiteRT or ONNX file. `network` returns its outputs for one image's pixels."""

    def __init__(self, description: Description, network: Network) -> None:
        super().__init__(description)
        self._network = network

    @override
    def answer(self, stored: bytes) -> Output:
        found = self._outputs(stored)
        score = found["anomaly_score"].reshape(1) if self.description.inspection else None
        return next(
            self._reviewed(found["probabilities"][None], found["distance"].reshape(1), score)
        )

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._outputs(stored)["features"]

    def _outputs(self, stored: bytes) -> dict[str, Vectors]:
        return self._network(resizing.model_input(stored, self.description.resize_mode))


def described_litert(content: bytes, description: Description) -> bytes:
    """Returns a LiteRT file with the description and the class names attached.

    They are appended as a zip archive, which is LiteRT's own way to attach files.
    """
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(DESCRIPTION_FILE), description.model_dump_json(indent=1))
        lines = (" ".join(name.splitlines()) + "\n" for name in description.classes)
        archive.writestr(zipfile.ZipInfo(LABELS_FILE), "".join(lines))
    return file.getvalue()


def described_onnx(model: Any, description: Description) -> bytes:
    """Adds the description to an `onnx.ModelProto`, and returns the bytes of its file."""
    model.metadata_props.add(key=_ONNX_KEY, value=description.model_dump_json())
    return bytes(model.SerializeToString())


def _description(text: str | bytes) -> Description:
    """Reads the description that an export of any release carries."""
    return Description.model_validate(
        migrations.upgrade_values("Description", json.loads(text), "", "")
    )


def load_single_file(content: bytes) -> SingleFile:
    """Loads an exported LiteRT or ONNX file. The format is detected from the content."""
    if is_litert(content):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            description = _description(archive.read(DESCRIPTION_FILE))
        return SingleFile(description, Interpreters(content))
    if _ONNX_KEY.encode() not in content:
        raise ValueError("it is neither a LiteRT nor an ONNX file that `shardline export` wrote")
    from shardline.inference.onnx_sessions import Session

    session = Session(content)
    return SingleFile(_description(session.metadata[_ONNX_KEY]), session)
