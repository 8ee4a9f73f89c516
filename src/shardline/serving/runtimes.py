"""Chooses how to run a model: under LiteRT where it can, and otherwise as a SavedModel."""

from shardline import machine, storage
from shardline.errors import InputError, ShardlineError, first_line
from shardline.records import store
from shardline.records.exports import Description
from shardline.registry import models
from shardline.registry.models import Model
from shardline.serving import single_files
from shardline.serving.lite import LiteModel
from shardline.serving.runtime import InHalves, Runtime
from shardline.serving.saved_model import SavedModel


def of(model: Model) -> InHalves:
    """It can give and take features only if the model's card has `features`."""
    folder = model.path(models.SAVED_MODEL)
    if model.lite_file(models.HEAD_FILE):
        return LiteModel.read(folder)
    return SavedModel(folder, model.description)


def with_features(model: Model) -> InHalves:
    """A model whose SavedModel gives none is converted on the spot."""
    if model.card.features:
        return of(model)
    machine.prepare_tensorflow()
    from shardline.serving import graphs

    return graphs.Parts.of(model).in_halves()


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
            is_lite = storage.exists(storage.join(extras, models.HEAD_FILE))
            return LiteModel.read(folder) if is_lite else SavedModel(folder, description)
    return None
