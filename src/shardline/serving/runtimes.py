"""Chooses how to run a model: under LiteRT where it can, and otherwise as a SavedModel."""

import importlib.util

from shardline import machine, storage
from shardline.errors import InputError, ShardlineError, first_line
from shardline.records import store
from shardline.records.exports import Description
from shardline.registry import models
from shardline.registry.models import Model
from shardline.serving import single_files
from shardline.serving.lite import LiteModel
from shardline.serving.runtime import InHalves, Runtime


def of(model: Model) -> InHalves:
    """It can give and take features only if the model's card has `features`."""
    if halves := model.lite_files():
        return LiteModel(model.description, *map(storage.read, halves))
    return _under_tensorflow(model.path(models.SAVED_MODEL), model.description)


def with_features(model: Model) -> InHalves:
    """A model whose SavedModel gives none is converted on the spot."""
    if model.card.features:
        return of(model)
    machine.prepare_tensorflow()
    from shardline.serving import model_files

    return model_files.parts(model).under_litert()


def _under_tensorflow(folder: str, description: Description) -> InHalves:
    if not importlib.util.find_spec("tensorflow"):
        raise InputError(
            f"{folder} has no files for LiteRT, so it needs TensorFlow. Where that is installed, "
            "`shardline export -o model.tflite` makes a file that `shardline serve` takes."
        )
    machine.prepare_tensorflow()
    from shardline.serving.saved_model import SavedModel

    return SavedModel(folder, description)


def of_export(path: str) -> Runtime | None:
    """For a file or a folder that `export` wrote, or a model's `saved_model`; else None."""
    if storage.exists(path):
        try:
            return single_files.load(storage.read(path))
        except (ShardlineError, OSError):
            raise
        except Exception as error:  # Each runtime has its own errors for a damaged file.
            raise InputError(f"{path} cannot be used as a model: {first_line(error)}") from error
    if not storage.is_folder(path):
        raise InputError(f"There is neither a root nor an export at {path}.")
    for folder in (path, storage.join(path, "1")):
        extras = storage.join(folder, models.LITE_FOLDER)
        if description := store.read_if_present(extras, models.DESCRIPTION_FILE, Description):
            halves = [storage.join(extras, n) for n in (models.BACKBONE_FILE, models.HEAD_FILE)]
            if all(map(storage.exists, halves)):
                return LiteModel(description, *map(storage.read, halves))
            return _under_tensorflow(folder, description)
    return None
