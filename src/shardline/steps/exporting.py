"""export: convert a model for use elsewhere, and check the result in its own runtime."""

import contextlib
import gc
import itertools
import posixpath
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError, ShardlineError, first_line, require_extra
from shardline.datasets import dataset as datasets
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.imaging import resizing
from shardline.imaging.colour import Pixels
from shardline.inference import runtimes
from shardline.inference.runtimes import Runtime
from shardline.records import logs, outputs
from shardline.records.datasets import Split
from shardline.records.models import ExportResult, Format
from shardline.records.thresholds import UNLIKE_GOOD
from shardline.registry import champion
from shardline.registry.models import Model
from shardline.serving import loading

if TYPE_CHECKING:
    from shardline.exports.converting import Parts

LEAST_AGREEMENT, _LEAST_INTEGER_AGREEMENT = 0.99, 0.95
_MOST_IMAGES, _SAMPLES = 5000, 200


class _Answer(NamedTuple):
    labels: bytes
    is_unlike_good_parts: bool
    needs_review: bool


def export(
    root: str,
    path: str,
    format: Format,
    model_id: str | None = None,
    bits: int | None = None,
    is_integer: bool = False,
) -> ExportResult:
    """Exports a model, by default the champion, to `path`.

    Nothing is written unless the export labels the test images as the stored model does. Without
    `bits`, it uses the fewest bits per weight that pass this check.
    """
    widths = _bit_widths(format, bits, is_integer)
    _require_free(path, format)
    if format == "onnx":
        require_extra("onnx")
    model = champion.named_or_champion(root, model_id)
    if is_integer and not all(backbone.suits_integers for backbone in model.card.backbones):
        raise InputError(f"--integer is for a model of model.size=small, which {model.id} is not.")
    dataset = _dataset_with_test_images(model)
    with (
        _answers_meanwhile(model, dataset) as stored_answers,
        storage.staging(posixpath.dirname(path)) as scratch,
    ):
        staged = scratch / "export"
        for bits in widths:
            progress.begin("convert")
            if format == "saved_model":
                exported = _as_saved_model(model, staged)
            else:
                samples = _samples(model, dataset) if is_integer else []
                exported = _as_single_file(model, staged, format, bits, samples)
            theirs = stored_answers.result()
            ours = dict(_answers(exported, model, dataset, f"{bits} bits"))
            changed = [theirs[id] for id in theirs if ours[id][:2] != theirs[id][:2]]
            if _is_faithful(changed, len(theirs), is_integer):
                break
            alike = f"only {len(theirs) - len(changed):,} of {len(theirs):,} test images"
            if bits == widths[-1]:
                flags = "--bits 32 and no --integer" if is_integer else "--bits 32"
                hint = f" With {flags} it keeps the weights as they are." if bits < 32 else ""
                raise ShardlineError(
                    f"The export labels {alike} as the stored model does, so it was not "
                    f"written.{hint}"
                )
            progress.say(f"With {bits}-bit weights {alike} keep their label, so they get more.")
        size = sum(file.stat().st_size for file in (staged, *staged.rglob("*")) if file.is_file())
        if format == "saved_model":
            _require_free(path, format)
            storage.publish(staged, path)
        else:
            outputs.publish(staged, path, "export")
    logs.record_export(root, path, model.id)
    return ExportResult(
        path=path,
        format=format,
        model=model.id,
        bits=bits or 32,
        is_integer=is_integer,
        bytes=size,
        agreement=1 - len(changed) / len(theirs),
        count=len(theirs),
    )


def _is_faithful(changed: list[_Answer], count: int, is_integer: bool) -> bool:
    """Returns whether few enough of the `count` test images changed their label in the export.

    An integer export has no higher precision to fall back on, so it may also change a few more of
    the answers that the stored model marks for review.
    """

    def is_few(images: int, least_agreement: float) -> bool:
        # From 20 images on, allow one change: of a few dozen, a single near tie is over 1%.
        return images <= max(count >= 20, (1 - least_agreement) * count + 1e-9)

    if not is_integer:
        return is_few(len(changed), LEAST_AGREEMENT)
    sure = sum(not answer.needs_review for answer in changed)
    return is_few(sure, LEAST_AGREEMENT) and is_few(len(changed), _LEAST_INTEGER_AGREEMENT)


def _bit_widths(format: Format, bits: int | None, is_integer: bool) -> list[int]:
    """Returns the weight precisions to try, in bits, smallest first."""
    if is_integer and (format != "litert" or bits not in (None, 8)):
        raise InputError("--integer is for LiteRT, with 8 bits.")
    possible = [8] if is_integer else [8, 16, 32] if format == "litert" else [32]
    if bits not in (None, *possible):
        raise InputError("--bits is 8, 16 or 32 for LiteRT, and 32 for the other formats.")
    return [bits] if bits else possible


def _require_free(path: str, format: Format) -> None:
    if format != "saved_model":
        outputs.require_free(path, "export")
    elif storage.exists(path) or storage.children(path):
        raise InputError(f"{path} is taken. A SavedModel needs a new folder, or an empty one.")


def _dataset_with_test_images(model: Model) -> Dataset:
    """Returns a dataset with test images: the model's own, or else the newest.

    The check needs no labels, so any dataset will do if the model's own has been pruned.
    """
    for dataset in (datasets.find(model.root, model.card.dataset), datasets.previous(model.root)):
        if dataset and dataset.count("test"):
            return dataset
    raise InputError(
        f"{model.root} has no test images to check an export on. Raise data.test and shard again."
    )


def unpack(model: Model, with_keras_file: bool = False) -> None:
    """Adds the SavedModel to a model's own folder, and on request `model.keras`."""
    with machine.importing_keras():
        from shardline.exports import saved_model

    saved_model.unpack(model, with_keras_file)


def _as_saved_model(model: Model, folder: Path) -> Runtime:
    with machine.importing_keras():
        from shardline.exports import saved_model

    saved_model.write_saved_model(model, folder)
    return saved_model.SavedModel(str(folder), model.description)


def _as_single_file(
    model: Model, file: Path, format: Format, bits: int, samples: list[Pixels]
) -> Runtime:
    """Writes the model as an ONNX or LiteRT file, and returns a runtime for that file.

    If there are `samples` of its input, they calibrate full integer quantisation.
    """
    with machine.importing_keras():
        from shardline.exports import keras_model

    parts = keras_model.parts(model)
    try:
        content = _to_onnx(parts) if format == "onnx" else _to_litert(parts, bits, samples)
        del parts
        gc.collect()  # The network and its graph would otherwise stay in memory beside the runtime.
        exported = runtimes.load_single_file(content)
    except Exception as error:  # Converters and runtimes fail in many ways.
        raise ShardlineError(
            f"Model {model.id} cannot be converted to {format}: {first_line(error)}\n"
            "--format saved_model takes any model."
        ) from error
    file.write_bytes(content)
    return exported


def _to_onnx(parts: "Parts") -> bytes:
    from shardline.exports import onnx_file

    converted = onnx_file.convert(parts.whole(for_litert=False))
    return runtimes.described_onnx(converted, parts.description)


def _to_litert(parts: "Parts", bits: int, samples: list[Pixels]) -> bytes:
    from shardline.exports import converting, litert_metadata

    graph = parts.whole(for_litert=True)
    if samples:
        plain = converting.to_integers(graph, samples)
    else:
        plain = converting.to_litert(graph, bits, for_any_runtime=True)
    labelled = litert_metadata.add_metadata(plain, parts.description)
    return runtimes.described_litert(labelled, parts.description)


def _files(model: Model, dataset: Dataset, split: Split, most: int) -> Iterator[tuple[str, bytes]]:
    images = dataset.images(split).by_id()
    images = images.take(np.arange(min(len(images), most)))
    return stored_images.for_model(dataset, images, model.preprocessing)


def _samples(model: Model, dataset: Dataset) -> list[Pixels]:
    files = _files(model, dataset, "train", _SAMPLES)
    return [resizing.model_input(stored, model.card.resize_mode) for _, stored in files]


@contextlib.contextmanager
def _answers_meanwhile(model: Model, dataset: Dataset) -> Iterator[Future[dict[str, _Answer]]]:
    """Computes the stored model's answers during the block, since converting uses only one core."""
    answers, has_ended = _answers(loading.for_model(model), model, dataset, "Model"), False
    with ThreadPoolExecutor(1) as background:
        try:
            yield background.submit(dict, itertools.takewhile(lambda _: not has_ended, answers))
        finally:
            has_ended = True


def _answers(
    runtime: Runtime, model: Model, dataset: Dataset, title: str
) -> Iterator[tuple[str, _Answer]]:
    """Yields each test image's id, and the runtime's answer for it."""
    with progress.Bar(title, min(dataset.count("test"), _MOST_IMAGES)) as bar:
        results = bar.track(runtime.classify(_files(model, dataset, "test", _MOST_IMAGES)))
        for id, output in results:
            labels = model.task.decided(output.probabilities[None]).tobytes()
            yield id, _Answer(labels, output.review == UNLIKE_GOOD, bool(output.review))
