"""Pretrained weights, copied into the root once so that later runs need no model hub."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import DamagedError, InputError, ShardlineError, first_line
from shardline.recipes import backbones, hub, shared_files, transformers
from shardline.records import keys, store
from shardline.records.models import WeightsHeader
from shardline.settings import Model, catalog
from shardline.settings.catalog import Backbone


def origin(model: Model) -> str:
    """Returns where the weights come from: a preset, `imagenet` or a path; empty if nowhere."""
    published = catalog.JOINED_BY.join(b.weights for b in backbones.of_name(model.name))
    if model.weights in ("auto", "none"):
        return published if model.weights == "auto" else ""
    if not published:
        raise InputError(f"model.weights does not apply to {model.name}, which has no backbone.")
    return model.weights


def is_path(model: Model) -> bool:
    """Returns whether `model.weights` names the user's own files."""
    return model.weights not in ("auto", "none") and not model.weights.startswith("hf://")


def setting_of(model: Model) -> str:
    """Returns the key of the setting that locates this model's weights."""
    is_student = model.size == "small" and model == model.student()
    return "model.small_weights" if is_student else "model.weights"


def own_paths(model: Model) -> dict[str, str]:
    """Returns the paths of the user's own weights that a run reads, by setting key."""
    networks = [model, model.student()] if model.size == "small" else [model]
    return {setting_of(one): one.weights for one in networks if is_path(one)}


def identity(model: Model) -> str:
    """Returns a hash of the weights: of a user's files by content, and of published ones by name.

    It is empty if the model has no pretrained weights.
    """
    if not is_path(model):
        return origin(model) and keys.digest(model.name, origin(model))
    path = storage.absolute(origin(model))
    if storage.exists(path):
        return keys.digest(storage.crc32c(path))
    names = sorted(file.name for file in storage.walk(path) if not file.name.startswith("."))
    if not names:
        raise InputError(f"{setting_of(model)}: there is nothing at {path}.")
    if backbones.of_name(model.name)[0].has_config_file and "config.json" not in names:
        raise InputError(f"{setting_of(model)}: {path} has no config.json beside its weights.")
    sums = machine.in_threads(lambda name: storage.crc32c(storage.join(path, name)), names, 4)
    return keys.digest(names, list(sums))


def _folder(model: Model) -> str:
    return f"weights/{keys.digest(model.name, origin(model))}"


def cached_path(root: str, model: Model) -> str | None:
    """Returns the weights' path, or None if they must be downloaded, as when the copy is
    damaged."""
    if is_path(model):
        return storage.absolute(origin(model))
    folder = _folder(model)
    with contextlib.suppress(DamagedError):
        checksums = store.read(root, f"{folder}.json", WeightsHeader).crc32c
        store.require_checksums(root, {f"{folder}/{n}": crc for n, crc in checksums.items()})
        return storage.join(root, folder)
    return None


def ensure_cached(root: str, model: Model, download: Callable[[Path], str | None]) -> str:
    """Returns the root's folder for published weights, after calling `download` if necessary.

    That function fills a folder, and returns the weights' commit if they have one.
    """
    folder = storage.join(root, _folder(model))
    if cached_path(root, model) is None:
        progress.say(f"Fetching the weights of {model.name}, once.")
        with storage.staging(storage.join(root, "weights")) as scratch:
            try:
                revision = download(scratch)
            except Exception as error:  # Hubs and loaders share no exception type.
                raise failure(model, error, is_download=True) from error
            checksums = storage.checksums(str(scratch))
            shared_files.share(scratch)
            storage.publish(scratch, folder)
        header = WeightsHeader(
            model=model.name, origin=origin(model), revision=revision, crc32c=checksums
        )
        store.write(root, f"{_folder(model)}.json", header)
    return folder


def failure(model: Model, error: Exception, is_download: bool = False) -> ShardlineError:
    """Returns the error to show when weights cannot be fetched or loaded."""
    is_permanent = hub.http_status(error) in (401, 403, 404) or isinstance(error, ValueError)
    hint = ""
    if hub.http_status(error) in (401, 403):
        hint = " If the model is gated or private, get access on its page, and set HF_TOKEN."
    return (ShardlineError if is_download and not is_permanent else InputError)(
        f"Cannot get the weights of {model.name} from {origin(model) or 'its preset'}: "
        f"{first_line(error)}{hint}\n"
        f"{_how_to_supply(model)}, or train from scratch with model.name=convnet."
    )


def _how_to_supply(model: Model) -> str:
    if is_path(model) or not origin(model).startswith("hf://"):
        return f"Point {setting_of(model)} at a local copy"
    return (
        f"Run `hf download {_repository(model)} --local-dir DIR` where the hub can be reached, "
        f"and set {setting_of(model)}=DIR"
    )


def fetch_without_keras(root: str, model: Model) -> str | None:
    """Fetches the weights and returns their path, or returns None if that needs TensorFlow.

    This lets a scan fail early if the weights are unavailable.
    """
    if is_path(model):
        return cached_path(root, model)
    if not origin(model).startswith("hf://"):
        return None
    return ensure_cached(root, model, lambda folder: hub.copy_to(folder, _repository(model), None))


def _repository(model: Model) -> str:
    return origin(model).removeprefix("hf://")


def outside_root(model: Model, tower: hub.Tower = "vision", revision: str | None = None) -> str:
    """Returns the folder of one backbone's weights: the user's own, or one in the hub's cache."""
    if is_path(model):
        return storage.absolute(origin(model))
    try:
        return str(hub.download(_repository(model), tower, revision)[1][0].parent)
    except Exception as error:  # Hubs share no exception type.
        raise failure(model, error, is_download=True) from error


def at_revision(root: str, model: Model, revision: str | None) -> str:
    """Returns the folder of published weights at this commit, without writing to the root."""
    is_in_root = described(root, model)[0].revision == revision
    return (is_in_root and cached_path(root, model)) or outside_root(model, revision=revision)


def config_in(folder: str) -> dict[str, Any]:
    """Returns the `config.json` of a folder of weights. If it is unreadable, loading says so."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return dict(json.loads(storage.read(storage.join(folder, "config.json"))))
    return {}


def described(root: str, model: Model) -> list[Backbone]:
    """Describes a model's backbones, with what their weights' files add. It downloads nothing.

    Without a `root`, only the user's own files are read.
    """
    return [_described(root, part) for part in model.parts()]


def _described(root: str, model: Model) -> Backbone:
    (backbone,) = backbones.of_name(model.name)
    if origin(model) != backbone.weights or is_path(model):
        backbone = backbone.model_copy(update={"revision": None})
    if not (backbone.has_config_file and origin(model)):
        return backbone
    if is_path(model):
        return transformers.described_by(config_in(outside_root(model)), backbone)
    with contextlib.suppress(DamagedError):
        if root:
            header = store.read(root, f"{_folder(model)}.json", WeightsHeader)
            backbone = backbone.model_copy(
                update={"revision": header.revision or backbone.revision}
            )
            return transformers.described_by(
                config_in(storage.join(root, _folder(model))), backbone
            )
    return backbone


def are_published(root: str, model: Model) -> bool:
    """Returns whether all of a model's weights are a known commit on the hub.

    Its Keras network can then be built again at any time, and need not be stored.
    """
    return all(backbone.revision for backbone in described(root, model))
