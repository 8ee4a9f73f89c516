"""Trains a head on a frozen backbone, on one machine's CPU.

TensorFlow is imported only to convert a backbone that the root does not have yet.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from shardline.inference import stored_backbone
from shardline.inference.extractor import Extractor
from shardline.records.features import FeatureLayout
from shardline.records.models import Hardware
from shardline.registry import features, models
from shardline.registry.models import Model
from shardline.serving import frozen_backbone
from shardline.training import frozen
from shardline.training.plan import Trained, TrainingPlan
from shardline.training.precision import Precisions


class _Backbone(NamedTuple):
    load: Callable[[], Extractor]
    layout: FeatureLayout
    stored_with: Model | None = None
    """A model that has this backbone, if the root has one."""
    network: Any = None
    """The backbone in Keras, if it was built for this training."""


def train(plan: TrainingPlan) -> Trained | None:
    """Computes the features with the converted backbone, and fits the heads.

    Returns None if LiteRT cannot run the backbone.
    """
    exact_key = plan.features_key("float32")
    if not (backbone := _load_stored_backbone(plan, exact_key) or _convert_backbone(plan)):
        return None
    precisions = Precisions(plan, backbone.layout, backbone.load)
    earlier = backbone.stored_with
    runtime = precisions.choose(earlier.card.training.eight_bit_runtime if earlier else None)
    store = precisions.stores[runtime]
    computed = features.for_training(store, precisions.images, partial(precisions.compute, runtime))
    heads, fitted, training = frozen.fit(plan, computed, Hardware(), runtime or "LiteRT")

    def write(model: Model, folder: Path) -> dict[str, int]:
        (folder / models.DISTANCE_MODEL_FILE).write_bytes(fitted.distance_model.encode())
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(heads.encode())
        if backbone.stored_with:
            return backbone.stored_with.card.backbone_crc32c
        return stored_backbone.store(model, backbone.network, backbone.load().content)

    if runtime:
        error = precisions.error(runtime, heads, fitted.distance_model)
        training = training.replace(in_eight_bits=True, eight_bit_error=error)
    return Trained(write, training, backbone.layout, exact_key, [store.key], fitted)


def _load_stored_backbone(plan: TrainingPlan, key: str) -> _Backbone | None:
    model = models.with_backbone(plan.dataset.root, key)
    if not (model and model.find(models.BACKBONE_FILE)):
        return None
    return _Backbone(cache(partial(stored_backbone.extractor_of, model)), model.card.layout, model)


def _convert_backbone(plan: TrainingPlan) -> _Backbone | None:
    root, model = plan.dataset.root, plan.network_settings
    new = frozen_backbone.convert(root, model, plan.resize_mode, plan.recipe.has_all_patches)
    if not new:
        return None
    return _Backbone(lambda: new.extractor, new.extractor.layout, network=new.network)
