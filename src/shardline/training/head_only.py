"""Trains a head on a frozen backbone, on one machine's CPU.

TensorFlow is imported only to convert a backbone that the root does not have yet.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from shardline.inference import feature_job, stored_backbone
from shardline.inference.extractor import Extractor
from shardline.records.features import FeatureLayout
from shardline.records.models import Hardware
from shardline.registry import features, models
from shardline.registry.features import Batch, FeatureStore
from shardline.registry.models import Model
from shardline.serving import frozen_backbone
from shardline.table.examples import Examples
from shardline.training import frozen, precision
from shardline.training.plan import Trained, TrainingPlan


class _Backbone(NamedTuple):
    load: Callable[[], Extractor]
    layout: FeatureLayout
    stored_with: Model | None = None
    """A model that has this backbone, if the root has one."""
    network: Any = None
    """The backbone in Keras, if it was built for this training."""


def train(plan: TrainingPlan) -> Trained | None:
    """Computes the features under LiteRT, and fits the heads.

    Returns None if LiteRT cannot run the backbone.
    """
    exact_key = plan.features_key("float32")
    if not (backbone := _load_stored_backbone(plan, exact_key) or _convert_backbone(plan)):
        return None
    exact, quantised = (
        FeatureStore(plan.dataset.root, key, backbone.layout)
        for key in (exact_key, plan.features_key("8 bits"))
    )
    images = plan.dataset.images("train", "validation").by_id()

    def compute(store: FeatureStore, missing: Examples) -> Iterable[Batch]:
        extractor = backbone.load().in_eight_bits() if store is quantised else backbone.load()
        return feature_job.add(extractor, store.key, plan.dataset, missing, plan.settings)

    normal = plan.recipe.normal_class
    # The trial of backbones stores 8-bit features too, before they are known to be good enough.
    earlier = backbone.stored_with
    usable = [quantised, exact] if earlier and earlier.card.training.in_eight_bits else [exact]
    store = _store_with_most(images, *usable) or (
        quantised
        if precision.allows_eight_bits(plan.dataset, normal, exact, quantised, compute)
        else exact
    )
    computed = features.for_training(store, images, partial(compute, store))
    heads, fitted, training = frozen.fit(plan, computed, Hardware(), "LiteRT")

    def write(model: Model, folder: Path) -> dict[str, int]:
        (folder / models.DISTANCE_MODEL_FILE).write_bytes(fitted.distance_model.encode())
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(heads.encode())
        if backbone.stored_with:
            return backbone.stored_with.card.backbone_crc32c
        return stored_backbone.store(model, backbone.network, backbone.load().content)

    if store is quantised:
        error = precision.eight_bit_error(images, exact, quantised, heads, fitted.distance_model)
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


def _store_with_most(images: Examples, *stores: FeatureStore) -> FeatureStore | None:
    """Returns the first store that has over half of the images, whichever machine filled it.

    A head must learn from a single precision, or it could tell the classes by their rounding.
    """
    return next((store for store in stores if store.has(images.digests("id")).mean() > 0.5), None)
