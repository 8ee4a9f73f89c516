"""Pretrained weights, copied into the root once so that later runs need no model hub."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import DamagedError, InputError, ShardlineError, first_line
from shardline.recipes import backbones
from shardline.records import keys, store
from shardline.records.models import WeightsHeader
from shardline.settings import Model, catalog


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
    if backbones.of_name(model.name)[0].needs_keras_hub and "config.json" not in names:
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


def ensure_cached(root: str, model: Model, download: Callable[[Path], None]) -> str:
    """Returns the root's folder for published weights, after calling `download` if necessary."""
    folder = storage.join(root, _folder(model))
    if cached_path(root, model) is None:
        progress.say(f"Fetching the weights of {model.name}, once.")
        with storage.staging(storage.join(root, "weights")) as scratch:
            try:
                download(scratch)
            except Exception as error:  # Hubs and loaders share no exception type.
                raise failure(model, error, is_download=True) from error
            checksums = storage.checksums(str(scratch))
            storage.publish(scratch, folder)
        header = WeightsHeader(model=model.name, origin=origin(model), crc32c=checksums)
        store.write(root, f"{_folder(model)}.json", header)
    return folder


def failure(model: Model, error: Exception, is_download: bool = False) -> ShardlineError:
    """Returns the error to show when weights cannot be fetched or loaded."""
    is_permanent = _http_status(error) in (401, 403, 404) or isinstance(error, ValueError)
    return (ShardlineError if is_download and not is_permanent else InputError)(
        f"Cannot get the weights of {model.name} from {origin(model) or 'its preset'}: "
        f"{first_line(error)}\n"
        f"{_how_to_supply(model)}, or train from scratch with model.name=convnet."
    )


def _how_to_supply(model: Model) -> str:
    if is_path(model) or not origin(model).startswith("hf://"):
        return f"Point {setting_of(model)} at a local copy"
    repository = origin(model).removeprefix("hf://")
    return (
        f"Run `hf download {repository} --local-dir DIR` where the hub can be reached, "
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
    return ensure_cached(
        root, model, lambda folder: _download(origin(model).removeprefix("hf://"), folder)
    )


def _download(repository: str, folder: Path) -> None:
    """Fetches a model's files, all of one commit: the one that we pin, or else the newest.

    It asks only for files that this kind of model has, since offline the hub's cache cannot tell
    an absent file from one that was never fetched.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def get(name: str, revision: str | None) -> str:
        cached = Path(hf_hub_download(repository, name, revision=revision))
        shutil.copyfile(cached, folder / name)
        return cached.parent.name

    built_in = catalog.published_at(f"hf://{repository}")
    commit = get("config.json", built_in.revision if built_in else None)
    config = (folder / "config.json").read_text()
    if '"registered_name"' in config:
        required, optional = "model.weights.h5", ["image_converter.json", "metadata.json"]
    elif '"pretrained_cfg"' in config:  # A timm config includes the preprocessing.
        required, optional = "model.safetensors", []
    else:
        required, optional = "model.safetensors", ["preprocessor_config.json"]
    get(required, commit)
    for name in optional:
        try:
            get(name, commit)
        except errors.EntryNotFoundError as error:  # It is also raised offline, and in an outage.
            is_known_absent = try_to_load_from_cache(repository, name, revision=commit) is not None
            # A built-in model's preprocessing is built in too, so offline it can do without.
            can_do_without = _http_status(error) is None and built_in is not None
            if not (_http_status(error) == 404 or is_known_absent or can_do_without):
                raise


def _http_status(error: BaseException) -> int | None:
    """Returns the HTTP status of the response that caused an error, if there was one."""
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)
