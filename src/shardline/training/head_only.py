"""Trains a head on a frozen backbone, on one machine's CPU.

TensorFlow is imported only to convert a backbone that the root does not have yet.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardline.base import machine
from shardline.datasets import stored_images
from shardline.inference import eight_bits, feature_job, stored_backbone
from shardline.inference.extractor import Extractor, in_batches
from shardline.records.features import FeatureLayout
from shardline.records.models import Hardware
from shardline.registry import features, models
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.registry.models import Model
from shardline.table.examples import Examples
from shardline.training import frozen
from shardline.training.plan import Trained, TrainingPlan

_FEWEST_FOR_EIGHT_BITS = 200
"""Fewer images are done in float32 before the trial has paid."""


class _Backbone(NamedTuple):
    load: Callable[[], Extractor]
    layout: FeatureLayout
    stored_with: Model | None = None
    """A model that has this backbone, if the root has one."""
    network: Any = None
    """Otherwise the backbone in Keras, to be stored."""


def train(plan: TrainingPlan) -> Trained | None:
    """Computes the features under LiteRT, and fits the heads. None if LiteRT cannot run it."""
    exact_key = plan.features_key("float32")
    if not (backbone := _stored(plan, exact_key) or _converted(plan)):
        return None
    exact, rounded = (
        FeatureStore(plan.dataset.root, key, backbone.layout)
        for key in (exact_key, plan.features_key("8 bits"))
    )
    images = plan.dataset.images("train", "validation").by_id()
    store = _with_most(images, rounded, exact) or (
        rounded if _eight_bits_pay(plan, images, backbone.load()) else exact
    )

    def compute(missing: Examples) -> Iterable[Batch]:
        extractor = backbone.load().in_eight_bits() if store is rounded else backbone.load()
        return feature_job.add(extractor, store.key, plan.dataset, missing, plan.settings)

    computed = features.for_training(store, images, compute)
    heads, fitted, training = frozen.fit(plan, computed, Hardware(), "LiteRT")

    def write(model: Model, folder: Path) -> dict[str, int]:
        (folder / models.DISTANCE_MODEL_FILE).write_bytes(fitted.distance_model.encode())
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(heads.encode())
        if backbone.stored_with:
            return backbone.stored_with.card.backbone_crc32c
        from shardline.training import model_files

        graphs = {models.BACKBONE_FILE: backbone.load().content}
        if store is rounded:
            graphs[models.EIGHT_BITS_FILE] = backbone.load().in_eight_bits().content
        return model_files.store_backbone(model, backbone.network, graphs)

    training = training.replace(in_eight_bits=store is rounded or None)
    return Trained(write, training, backbone.layout, exact_key, [store.key], fitted)


def _stored(plan: TrainingPlan, key: str) -> _Backbone | None:
    model = models.with_backbone(plan.dataset.root, key)
    if not (model and model.find(models.BACKBONE_FILE)):
        return None
    return _Backbone(cache(partial(stored_backbone.extractor_of, model)), model.card.layout, model)


def _converted(plan: TrainingPlan) -> _Backbone | None:
    with machine.importing_tensorflow():
        from shardline.exports import converting
        from shardline.nn import networks

    network = networks.pretrained(plan.dataset.root, plan.network_settings, plan.resize_mode.side)
    try:
        content = converting.backbone_to_litert(network.backbone, network.layout)
    except converting.Unconvertible:
        return None
    extractor = Extractor(content, plan.resize_mode, network.layout)
    return _Backbone(lambda: extractor, network.layout, network=network.backbone)


def _with_most(images: Examples, *stores: FeatureStore) -> FeatureStore | None:
    """Returns the store that has most of the images already, whichever machine filled it.

    A head learns from one precision alone, or it could tell the classes by their rounding.
    """
    return next((store for store in stores if store.has(images.digests("id")).mean() > 0.5), None)


def _eight_bits_pay(plan: TrainingPlan, images: Examples, exact: Extractor) -> bool:
    """Whether they are quicker here, and close enough to float32 on a sample of the images."""
    if len(images) < _FEWEST_FOR_EIGHT_BITS or not eight_bits.are_quick():
        return False
    sample = list(stored_images.read(plan.dataset, images.take(np.arange(eight_bits.SAMPLE))))

    def pooled(extractor: Extractor) -> Vectors:
        batches = in_batches(extractor, sample, plan.resize_mode)
        return np.asarray(exact.layout.pooled(np.concatenate([rows for _, rows in batches])))

    rounded = exact.in_eight_bits()
    has_large_weights = rounded.content != exact.content
    return has_large_weights and eight_bits.are_close(pooled(rounded), pooled(exact))
