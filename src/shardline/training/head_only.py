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
"""With fewer images, trying out 8 bits would cost more time than it saves."""


class _Backbone(NamedTuple):
    load: Callable[[], Extractor]
    layout: FeatureLayout
    stored_with: Model | None = None
    """A model that has this backbone, if the root has one."""
    network: Any = None
    """The backbone in Keras, if the root does not have it yet and it must be stored."""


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
    store = _store_with_most(images, quantised, exact) or (
        quantised if _should_use_eight_bits(plan, images, backbone.load()) else exact
    )

    def compute(missing: Examples) -> Iterable[Batch]:
        extractor = backbone.load().in_eight_bits() if store is quantised else backbone.load()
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
        if store is quantised:
            graphs[models.EIGHT_BITS_FILE] = backbone.load().in_eight_bits().content
        return model_files.store_backbone(model, backbone.network, graphs)

    training = training.replace(in_eight_bits=store is quantised or None)
    return Trained(write, training, backbone.layout, exact_key, [store.key], fitted)


def _load_stored_backbone(plan: TrainingPlan, key: str) -> _Backbone | None:
    model = models.with_backbone(plan.dataset.root, key)
    if not (model and model.find(models.BACKBONE_FILE)):
        return None
    return _Backbone(cache(partial(stored_backbone.extractor_of, model)), model.card.layout, model)


def _convert_backbone(plan: TrainingPlan) -> _Backbone | None:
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


def _store_with_most(images: Examples, *stores: FeatureStore) -> FeatureStore | None:
    """Returns the first store that has over half of the images, whichever machine filled it.

    A head must learn from a single precision, or it could tell the classes by their rounding.
    """
    return next((store for store in stores if store.has(images.digests("id")).mean() > 0.5), None)


def _should_use_eight_bits(plan: TrainingPlan, images: Examples, exact: Extractor) -> bool:
    """Returns whether 8 bits are faster here, and close to float32 on a sample of the images."""
    if len(images) < _FEWEST_FOR_EIGHT_BITS or not eight_bits.cpu_has_fast_int8():
        return False
    sample = list(stored_images.read(plan.dataset, images.take(np.arange(eight_bits.SAMPLE))))

    def pooled(extractor: Extractor) -> Vectors:
        batches = in_batches(extractor, sample, plan.resize_mode)
        return np.asarray(exact.layout.pooled(np.concatenate([rows for _, rows in batches])))

    quantised = exact.in_eight_bits()
    has_large_weights = quantised.content != exact.content
    return has_large_weights and eight_bits.are_close(pooled(quantised), pooled(exact))
