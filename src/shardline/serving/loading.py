"""Chooses the runtime for a stored model or an export, and loads it.

TensorFlow is imported only for a GPU, or for a model that LiteRT cannot run.
"""

import importlib.util
import os
import weakref

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, ShardlineError, first_line
from shardline.inference import stored_backbone
from shardline.inference.extractor import Extractor, Network
from shardline.inference.runtimes import LiteModel, Runtime, SplitRuntime, load_single_file
from shardline.recipes import hardware
from shardline.records import store
from shardline.records.models import Description
from shardline.registry import models
from shardline.registry.models import Model

_in_use: weakref.WeakValueDictionary[object, Extractor] = weakref.WeakValueDictionary()
"""The loaded backbones. Models with the same backbone file share it while any is loaded."""


def for_model(model: Model) -> SplitRuntime:
    """Loads a stored model. The runtime gives and takes features only if its card names some."""
    if not (files := model.lite_files()):
        return _saved_model(model.description, model.path(models.SAVED_MODEL))
    key = files[models.BACKBONE_FILE], model.card.features
    extractor = _in_use.get(key) or stored_backbone.extractor_of(model, _on_gpu(model))
    _in_use[key] = extractor
    return _lite_model(model.description, extractor, files)


def _lite_model(description: Description, extractor: Extractor, files: dict[str, str]) -> LiteModel:
    others = {name: path for name, path in files.items() if name != models.BACKBONE_FILE}
    return LiteModel(description, extractor, {n: storage.read(path) for n, path in others.items()})


def _on_gpu(model: Model) -> Network | None:
    """Returns the model's backbone on a GPU, or None if LiteRT is to run it.

    A model with custom layers would need the user's own code, so it stays with LiteRT.
    """
    if model.card.recipe.code or not (hardware.gpus() and hardware.tensorflow_has_cuda()):
        return None
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or it takes all the memory.
    machine.prepare_tensorflow()
    from shardline.exports import keras_model

    return keras_model.on_gpu(model)


def with_features(model: Model) -> SplitRuntime:
    """Loads a model so that it can give features. If its SavedModel gives none, it is converted."""
    if model.card.features:
        return for_model(model)
    machine.prepare_tensorflow()
    from shardline.exports import keras_model

    return keras_model.parts(model).under_litert()


def _saved_model(description: Description, folder: str) -> SplitRuntime:
    if not importlib.util.find_spec("tensorflow"):
        raise InputError(
            f"{folder} has no files for LiteRT, so it needs TensorFlow. Where that is installed, "
            "`shardline export -o model.tflite` makes a file that `shardline serve` takes."
        )
    machine.prepare_tensorflow()
    from shardline.exports.saved_model import SavedModel

    return SavedModel(folder, description)


def for_export(path: str) -> Runtime | None:
    """Loads a file or folder that `export` wrote, or a model's `saved_model` folder.

    Returns None for any other folder, such as a root.
    """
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
                content = storage.read(files[models.BACKBONE_FILE])
                extractor = Extractor(content, description.resize_mode, description.layout)
                return _lite_model(description, extractor, files)
            return _saved_model(description, folder)
    return None
