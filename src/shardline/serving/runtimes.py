"""The ways to run a model: a backbone and a head under LiteRT, one exported file, or a SavedModel.

Images come in their stored form.
"""

import abc
import functools
import importlib.util
import io
import os
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from typing_extensions import override

from shardline import storage, tasks
from shardline.base import machine
from shardline.base.errors import InputError, ShardlineError, first_line, require_extra
from shardline.heads.head import Head
from shardline.imaging import framing
from shardline.imaging.colour import Pixels
from shardline.recipes import hardware
from shardline.records import store
from shardline.records.models import Description
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.registry.models import DESCRIPTION_FILE, Model
from shardline.serving import eight_bits
from shardline.serving.extractor import Extractor, Interpreters, Network, in_batches
from shardline.serving.familiarity import Spread
from shardline.tasks.task import Probabilities

Key = TypeVar("Key")

_ROWS_AT_A_TIME = 100
"""Their patches stay in the processor's cache from one network of a head to the next."""

LABELS_FILE = "labels.txt"
_ONNX_KEY = "shardline"


class Output(NamedTuple):
    """A model's word on one image."""

    probabilities: Probabilities
    review: str
    """Why it needs one, if it does."""


class Runtime(abc.ABC):
    """A loaded model. Any number of threads may call it."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.task = tasks.named(description.task, description.thresholds)

    @abc.abstractmethod
    def answer(self, stored: bytes) -> Output:
        """For one image."""

    @abc.abstractmethod
    def features(self, stored: bytes) -> Vectors:
        """Of one image."""

    def with_evidence(self, stored: bytes) -> tuple[Output, Vectors] | None:
        """`answer`, and what each patch adds to its likeliest class, if the model can tell."""
        return None

    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Output]]:
        """Each image's output, with the key that it came with."""
        for keys, outputs in in_batches(self.answer, images, self.description.framing):
            yield from zip(keys, outputs, strict=True)

    def embed(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Sequence[Key], Vectors]]:
        """Their features, a batch at a time."""
        batches = in_batches(self.features, images, self.description.framing)
        return ((keys, np.stack(rows)) for keys, rows in batches)

    def _output(self, outputs: dict[str, Vectors]) -> Output:
        """From those of a converted graph."""
        return self.output(self._finite(outputs["probabilities"]), outputs["distance"].item())

    def output(self, probabilities: Probabilities, distance: float = 0.0) -> Output:
        """Applies the review rule to an answer, at this distance from the training images."""
        confidence = float(self.task.confidence(probabilities[None])[0])
        may_miss = any(likely and not said for said, likely in self.alarms(probabilities))
        return Output(
            probabilities, self.description.reason_for_review(confidence, distance, may_miss)
        )

    def alarms(self, probabilities: Probabilities) -> Iterator[tuple[bool, bool]]:
        """For each watch: whether an answer has its classes, and whether they are likely."""
        for watch in self.description.watches or ():
            is_watched = np.isin(self.description.classes, watch.classes)
            is_said = self.task.decided(probabilities[None])[0, is_watched].any()
            yield bool(is_said), bool(probabilities[is_watched].sum() >= watch.least_probability)

    def _finite(self, values: Vectors) -> Vectors:
        if not np.isfinite(values).all():
            model = self.description.model
            raise ShardlineError(f"Model {model} answers with NaN, and cannot be used.")
        return values


class InHalves(Runtime):
    """A runtime that can go on from stored features."""

    @abc.abstractmethod
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        """The second half of `classify`."""


class LiteModel(InHalves):
    """A backbone under LiteRT. Its head is a `Head`, or else a graph for LiteRT too."""

    def __init__(
        self, description: Description, extractor: Extractor, files: dict[str, bytes]
    ) -> None:
        """`files` are those besides the backbone's."""
        super().__init__(description)
        self.extractor, self.files = extractor, files | {models.BACKBONE_FILE: extractor.content}
        self._head: Head | Interpreters
        if graph := files.get(models.HEAD_FILE):
            self._head = Interpreters(graph)
        else:
            self._head = Head.decode(files[models.HEAD_WEIGHTS_FILE], description.layout)
        spread = files.get(models.SPREAD_FILE)
        self._spread = Spread.decode(spread) if spread else None

    def write(self, folder: str) -> None:
        """Its files, as a SavedModel's folder holds them for a server without TensorFlow."""
        for name, content in self.files.items():
            storage.write(storage.join(folder, name), content)

    @functools.cached_property
    def _in_eight_bits(self) -> Extractor | None:
        """If the model suits them, and they are quicker here."""
        if self.extractor.is_on_gpu or not eight_bits.are_quick():
            return None
        if content := self.files.get(models.INTEGERS_FILE):
            return Extractor(content, self.description.framing, self.description.layout)
        return self.extractor.in_eight_bits() if self.description.suits_eight_bits else None

    @override
    def answer(self, stored: bytes) -> Output:
        """Where 8 bits are quicker they answer, and only a close call is made again in float32."""
        if self._in_eight_bits and isinstance(self._head, Head):
            logits, distance = self._judged(self._head, self._in_eight_bits(stored)[None])
            if not self._is_close_call(logits, distance):
                return next(self._from_logits(logits, distance))
        return next(self.from_features(self.features(stored)[None]))

    def _is_close_call(self, logits: Vectors, distance: Vectors) -> bool:
        """Whether a little more or less certainty would change its labels, or its review."""
        surer = 2 * self.task.decided(self.task.probabilities(logits)).astype(np.float32) - 1
        verdicts = set()
        for sign in (1, -1):
            moved = logits + sign * eight_bits.CLOSE_LOGITS * surer
            (output,) = self._from_logits(moved, distance * (1 - sign * eight_bits.CLOSE_DISTANCE))
            verdicts.add((self.task.decided(output.probabilities[None]).tobytes(), output.review))
        return len(verdicts) > 1

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._finite(self.extractor(stored))

    @override
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        if isinstance(self._head, Interpreters):
            yield from map(self._output, map(self._head, vectors))
            return
        for start in range(0, len(vectors), _ROWS_AT_A_TIME):
            rows = vectors[start : start + _ROWS_AT_A_TIME]
            yield from self._from_logits(*self._judged(self._head, rows))

    @override
    def with_evidence(self, stored: bytes) -> tuple[Output, Vectors] | None:
        if not (isinstance(self._head, Head) and self.extractor.has_patches):
            return None
        outputs = self.extractor.outputs(stored)
        features = self._finite(outputs["features"])
        (answer,) = self.from_features(features[None])
        toward = np.zeros_like(answer.probabilities)
        toward[answer.probabilities.argmax()] = 1
        if not self.task.has_thresholds:  # What raises all logits alike decides nothing.
            toward -= toward.mean()
        places = outputs.get("places", features[:0])
        return answer, self._head.evidence(features, outputs["grid"], places, toward)

    def _judged(self, head: Head, rows: Vectors) -> tuple[Vectors, Vectors]:
        distances = (
            self._spread.distances(rows) if self._spread else np.zeros(len(rows), np.float32)
        )
        return head.logits(rows), distances

    def _from_logits(self, logits: Vectors, distances: Vectors) -> Iterator[Output]:
        for probabilities, distance in zip(self.task.probabilities(logits), distances, strict=True):
            yield self._output({"probabilities": probabilities, "distance": distance})


class SingleFile(Runtime):
    """`network` gives the outputs for one image's pixels."""

    def __init__(self, description: Description, network: Network) -> None:
        super().__init__(description)
        self._network = network

    @override
    def answer(self, stored: bytes) -> Output:
        return self._output(self._outputs(stored))

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._outputs(stored)["features"]

    def _outputs(self, stored: bytes) -> dict[str, Vectors]:
        return self._network(framing.model_input(stored, self.description.framing))


def described_litert(content: bytes, description: Description) -> bytes:
    """LiteRT's own way to attach files is a zip archive at the end."""
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(DESCRIPTION_FILE), description.model_dump_json(indent=1))
        lines = (" ".join(name.splitlines()) + "\n" for name in description.classes)
        archive.writestr(zipfile.ZipInfo(LABELS_FILE), "".join(lines))
    return file.getvalue()


def described_onnx(model: Any, description: Description) -> bytes:
    """`model` is an `onnx.ModelProto`."""
    model.metadata_props.add(key=_ONNX_KEY, value=description.model_dump_json())
    return bytes(model.SerializeToString())


def load_single_file(content: bytes) -> SingleFile:
    """Either format, told by the content."""
    if content[4:8] == b"TFL3":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            description = Description.model_validate_json(archive.read(DESCRIPTION_FILE))
        return SingleFile(description, Interpreters(content))
    if _ONNX_KEY.encode() not in content:
        raise ValueError("it is neither a LiteRT nor an ONNX file that `shardline export` wrote")
    require_extra("onnx", "onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def network(pixels: Pixels) -> dict[str, Vectors]:
        results = session.run(names, {"pixels": pixels[None].astype(np.float32)})
        return {name: result[0] for name, result in zip(names, results, strict=True)}

    described = session.get_modelmeta().custom_metadata_map[_ONNX_KEY]
    return SingleFile(Description.model_validate_json(described), network)


_in_use: weakref.WeakValueDictionary[object, Extractor] = weakref.WeakValueDictionary()
"""Models that share a backbone's file also share it in memory, for as long as one is loaded."""


def for_model(model: Model) -> InHalves:
    """It can give and take features only if the model's card has `features`."""
    if not (files := model.lite_files()):
        return _saved_model(model.description, model.path(models.SAVED_MODEL))
    key = files[models.BACKBONE_FILE], model.card.features
    if not (extractor := _in_use.get(key)):
        extractor = _in_use[key] = _extractor(model.description, files, _on_gpu(model))
    return _lite_model(model.description, extractor, files)


def _extractor(
    description: Description, files: dict[str, str], on_gpu: Network | None = None
) -> Extractor:
    content = storage.read(files[models.BACKBONE_FILE])
    return Extractor(content, description.framing, description.layout, on_gpu)


def _lite_model(description: Description, extractor: Extractor, files: dict[str, str]) -> LiteModel:
    others = {name: path for name, path in files.items() if name != models.BACKBONE_FILE}
    return LiteModel(description, extractor, {n: storage.read(path) for n, path in others.items()})


def _on_gpu(model: Model) -> Network | None:
    """A user's own layers would need the user's own code, so those stay with LiteRT."""
    if model.card.recipe.code or not (hardware.gpus() and importlib.util.find_spec("tensorflow")):
        return None
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or it takes all the memory.
    machine.prepare_tensorflow()
    from shardline.training import model_files

    return model_files.on_gpu(model)


def with_features(model: Model) -> InHalves:
    """A model whose SavedModel gives none is converted on the spot."""
    if model.card.features:
        return for_model(model)
    machine.prepare_tensorflow()
    from shardline.training import model_files

    return model_files.parts(model).under_litert()


def _saved_model(description: Description, folder: str) -> InHalves:
    if not importlib.util.find_spec("tensorflow"):
        raise InputError(
            f"{folder} has no files for LiteRT, so it needs TensorFlow. Where that is installed, "
            "`shardline export -o model.tflite` makes a file that `shardline serve` takes."
        )
    machine.prepare_tensorflow()
    from shardline.training.model_files import SavedModel

    return SavedModel(folder, description)


def for_export(path: str) -> Runtime | None:
    """For a file or a folder that `export` wrote, or a model's `saved_model`; else None."""
    if storage.exists(path):
        try:
            return load_single_file(storage.read(path))
        except (ShardlineError, OSError):
            raise
        except Exception as error:  # Each runtime has its own errors for a damaged file.
            raise InputError(f"{path} cannot be used as a model: {first_line(error)}") from error
    if not storage.is_folder(path):
        raise InputError(f"There is neither a root nor an export at {path}.")
    for folder in (path, storage.join(path, "1")):
        extras = storage.join(folder, models.LITE_FOLDER)
        if description := store.read_if_present(extras, models.DESCRIPTION_FILE, Description):
            present = {name: storage.join(extras, name) for name in storage.children(extras)}
            if files := models.lite_files(present.get):
                return _lite_model(description, _extractor(description, files), files)
            return _saved_model(description, folder)
    return None
