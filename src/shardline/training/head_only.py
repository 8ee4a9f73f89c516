"""Trains a head on a frozen backbone, on one machine's CPU.

TensorFlow is imported only to convert a backbone that the root does not have yet.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.datasets import stored_images
from shardline.records.models import FeatureLayout, Training
from shardline.registry import features, models
from shardline.registry.features import FeatureStore, Vectors
from shardline.registry.models import Model
from shardline.serving import eight_bits, feature_job
from shardline.serving.extractor import Extractor, in_batches
from shardline.table.examples import Examples
from shardline.training import held_out
from shardline.training.plan import Plan, Trained

_FEWEST_FOR_EIGHT_BITS = 200
"""Fewer images are done in float32 before the trial has paid."""


class _Backbone(NamedTuple):
    for_litert: Callable[[], bytes]
    layout: FeatureLayout | None
    twin: Model | None = None
    """A model that has it, if the root has one."""
    network: Any = None
    """Otherwise, it in Keras."""


def train(plan: Plan) -> Trained | None:
    """None for a backbone that LiteRT cannot run."""
    exact_key = plan.features_key("float32")
    if not (backbone := _stored(plan, exact_key) or _converted(plan)):
        return None

    @cache
    def loaded() -> Extractor:
        return Extractor(backbone.for_litert(), plan.framing, backbone.layout)

    def in_eight_bits() -> Extractor:
        if backbone.twin and (file := backbone.twin.find(models.EIGHT_BITS_FILE)):
            return Extractor(storage.read(file), plan.framing, backbone.layout)
        return loaded().in_eight_bits()

    def add(new: Examples) -> None:
        extractor = in_eight_bits() if store is rounded else loaded()
        feature_job.add(extractor, store, plan.dataset, new, plan.settings)

    exact, rounded = (
        FeatureStore(plan.dataset.root, key, backbone.layout)
        for key in (exact_key, plan.features_key("8 bits"))
    )
    images = features.to_learn_from(plan.dataset.images("train", "validation"))
    store = _kept(images, rounded, exact) or (
        rounded if _eight_bits_pay(plan, images, loaded()) else exact
    )
    computed = store.gathered(images, add)
    solved, precision = plan.solve_from_last_night(computed), plan.settings.review.precision
    fitted = held_out.fit(plan.dataset, computed, solved.held_out, precision, is_frozen=True)

    def write(model: Model, folder: Path) -> dict[str, int]:
        (folder / models.SPREAD_FILE).write_bytes(fitted.spread.encode())
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(solved.head.encode())
        if backbone.twin:
            return backbone.twin.card.backbone_crc32c
        from shardline.training import model_files

        graphs = {models.BACKBONE_FILE: backbone.for_litert()}
        if store is rounded:
            graphs[models.EIGHT_BITS_FILE] = in_eight_bits().content
        return model_files.store_backbone(model, backbone.network, graphs)

    summary = Training(
        batch_size=plan.recipe.batch_size,
        mode="frozen",
        accelerator="cpu",
        replicas=1,
        validation_accuracy=solved.summary.held_out_accuracy,
        tensorboard=f"tensorboard/{plan.key}",
        embedded=computed.embedded,
        backbone_runtime="LiteRT",
        in_eight_bits=store is rounded or None,
        solved_head=solved.summary,
        validation=fitted.validation,
        out_of_fold=fitted.overall,
    )
    return Trained(write, summary, backbone.layout, exact_key, [store.key], fitted)


def _stored(plan: Plan, key: str) -> _Backbone | None:
    twin = models.with_backbone(plan.dataset.root, key)
    if not (twin and (file := twin.find(models.BACKBONE_FILE))):
        return None
    return _Backbone(partial(storage.read, file), twin.card.layout, twin)


def _converted(plan: Plan) -> _Backbone | None:
    with machine.importing_tensorflow():
        from shardline.training import converting, networks, pooling

    network = networks.pretrained_backbone(plan.dataset.root, plan.network_settings, plan.framing)
    try:
        content = converting.backbone_to_litert(network)
    except converting.Unconvertible:
        return None
    return _Backbone(lambda: content, pooling.layout_of(network), network=network)


def _kept(images: Examples, *stores: FeatureStore) -> FeatureStore | None:
    """The one that has most of the images already, whichever machine filled it.

    A head learns from one precision alone, or it could tell the classes by their rounding.
    """
    return next((store for store in stores if store.has(images.digests("id")).mean() > 0.5), None)


def _eight_bits_pay(plan: Plan, images: Examples, exact: Extractor) -> bool:
    """Whether they are quicker here, and close enough to float32 on a sample of the images."""
    if len(images) < _FEWEST_FOR_EIGHT_BITS or not eight_bits.are_quick():
        return False
    sample = list(stored_images.read(plan.dataset, images.take(np.arange(eight_bits.SAMPLE))))

    def summaries(extractor: Extractor) -> Vectors:
        batches = in_batches(extractor, sample, plan.framing)
        return np.concatenate([rows for _, rows in batches])[
            :, : exact.layout and exact.layout.summary
        ]

    rounded = exact.in_eight_bits()
    has_large_weights = rounded.content != exact.content
    return has_large_weights and eight_bits.are_close(summaries(rounded), summaries(exact))
