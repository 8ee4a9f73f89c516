"""export: a model to take elsewhere, once its own runtime has shown it to be faithful."""

import contextlib
import posixpath
from pathlib import Path

import numpy as np

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError, ShardlineError, first_line, require_extra
from shardline.datasets import dataset as datasets
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.records import outputs
from shardline.records.models import ExportResult, Format
from shardline.registry import champion
from shardline.registry.models import Model
from shardline.serving import runtimes
from shardline.serving.runtimes import Runtime

LEAST_AGREEMENT = 0.99
_MOST_IMAGES = 5000


class _Unfaithful(ShardlineError):
    """An export labels too many images otherwise than its model."""


def export(
    root: str, path: str, format: Format, model_id: str | None = None, bits: int | None = None
) -> ExportResult:
    """Nothing appears at `path` unless it labels the test images as the stored model does."""
    if bits is None and format == "litert":
        with contextlib.suppress(_Unfaithful):
            return export(root, path, format, model_id, 8)
        progress.say("With 8-bit weights too many labels change, so they stay in float32.")
    bits = bits or 32
    if bits not in ((8, 32) if format == "litert" else (32,)):
        raise InputError("--bits is 8 or 32 for LiteRT, and 32 for the other formats.")
    _require_free(path, format)
    if format == "onnx":
        require_extra("onnx")
    model = champion.or_named(root, model_id)
    dataset = _with_test_images(model)
    with storage.staging(posixpath.dirname(path)) as scratch:
        staged = scratch / "export"
        progress.begin("convert")
        if format == "saved_model":
            exported = _as_saved_model(model, staged)
        else:
            staged.write_bytes(_converted(model, format, bits))
            exported = runtimes.load_single_file(staged.read_bytes())
        alike, count = _agreement(exported, model, dataset)
        # One image is no evidence: on a few dozen, a single near tie would be over a hundredth.
        if count - alike > max(count >= 20, (1 - LEAST_AGREEMENT) * count + 1e-9):
            cure = " With --bits 32 it keeps the weights as they are." if bits == 8 else ""
            raise _Unfaithful(
                f"The export labels only {alike:,} of {count:,} test images as the stored model "
                f"does, so it was not written.{cure}"
            )
        size = sum(file.stat().st_size for file in (staged, *staged.rglob("*")) if file.is_file())
        if format == "saved_model":
            _require_free(path, format)
            storage.publish(staged, path)
        else:
            outputs.publish(staged, path, "export")
    return ExportResult(
        path=path,
        format=format,
        model=model.id,
        bits=bits,
        bytes=size,
        agreement=alike / count,
        count=count,
    )


def _require_free(path: str, format: Format) -> None:
    if format != "saved_model":
        outputs.require_free(path, "export")
    elif storage.exists(path) or storage.children(path):
        raise InputError(f"{path} is taken. A SavedModel needs a new folder, or an empty one.")


def _with_test_images(model: Model) -> Dataset:
    """No label is needed, so any dataset will do if its own has been pruned."""
    for dataset in (datasets.find(model.root, model.card.dataset), datasets.previous(model.root)):
        if dataset and dataset.count("test"):
            return dataset
    raise InputError(
        f"{model.root} has no test images to check an export on. Raise data.test and shard again."
    )


def unpack(model: Model, with_keras_file: bool = False) -> None:
    """Adds the SavedModel to a model's own folder, and on request `model.keras`."""
    machine.prepare_tensorflow()
    from shardline.training import model_files

    model_files.unpack(model, with_keras_file)


def _as_saved_model(model: Model, folder: Path) -> Runtime:
    machine.prepare_tensorflow()
    from shardline.training import model_files
    from shardline.training.model_files import SavedModel

    model_files.write_saved_model(model, folder)
    return SavedModel(str(folder), model.description)


def _converted(model: Model, format: Format, bits: int) -> bytes:
    machine.prepare_tensorflow()
    from shardline.training import converting, litert_metadata, model_files

    parts, description = model_files.parts(model), model.description
    try:
        if format == "onnx":
            content = runtimes.described_onnx(
                converting.to_onnx(parts.whole(for_litert=False)), description
            )
        else:
            graph = parts.whole(for_litert=True)
            plain = converting.to_litert(graph, bits == 8, for_any_runtime=True)
            labelled = litert_metadata.added(plain, description)
            content = runtimes.described_litert(labelled, description)
        runtimes.load_single_file(content)
    except Exception as error:  # Converters and runtimes fail in many ways.
        raise ShardlineError(
            f"Model {model.id} cannot be converted to {format}: {first_line(error)}\n"
            "--format saved_model takes any model."
        ) from error
    return content


def _agreement(exported: Runtime, model: Model, dataset: Dataset) -> tuple[int, int]:
    """How many of the test images get the same labels, and how many there are."""
    images = dataset.images("test").by_id()
    images = images.take(np.arange(min(len(images), _MOST_IMAGES)))

    def labels(runtime: Runtime, title: str) -> dict[str, bytes]:
        files = stored_images.for_model(dataset, images, model.preprocessing)
        with progress.Bar(title, len(images)) as bar:
            outputs = bar.track(runtime.classify(files))
            return {id: model.task.decided(o.probabilities[None]).tobytes() for id, o in outputs}

    theirs = labels(runtimes.for_model(model), "Model")
    ours = labels(exported, "Export")
    return sum(ours[id] == theirs[id] for id in theirs), len(theirs)
