"""Trains a head on a frozen backbone, on one machine's CPU.

TensorFlow is imported only to convert a backbone that the root does not have yet.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from shardline.inference import feature_job, stored_backbone
from shardline.inference.extractor import Extractor
from shardline.records import keys
from shardline.records.features import FeatureLayout
from shardline.records.models import EightBitRuntime, Hardware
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
    """Computes the features with the converted backbone, and fits the heads.

    Returns None if LiteRT cannot run the backbone.
    """
    exact_key = plan.features_key("float32")
    if not (backbone := _load_stored_backbone(plan, exact_key) or _convert_backbone(plan)):
        return None
    stores = {
        runtime: FeatureStore(
            plan.dataset.root, plan.features_key(keys.precision_of(runtime)), backbone.layout
        )
        for runtime in (None, *get_args(EightBitRuntime))
    }
    images = plan.dataset.images("train", "validation").by_id()

    def compute(store: FeatureStore, missing: Examples) -> Iterable[Batch]:
        runtime = next(runtime for runtime in stores if stores[runtime] is store)
        extractor = backbone.load().in_eight_bits(runtime) if runtime else backbone.load()
        assert extractor
        return feature_job.add(extractor, store.key, plan.dataset, missing, plan.settings)

    def choose_runtime() -> EightBitRuntime | None:
        """Returns the runtime for 8-bit features, or None for float32.

        A head must learn from a single precision, or it could tell the classes by their rounding.
        So the one that has most of the images is kept, whichever machine computed them. 8 bits
        count only if a model has passed their check, since the trial of backbones stores them too.
        """
        earlier = backbone.stored_with
        for used in (earlier.card.training.eight_bit_runtime if earlier else None, None):
            if stores[used].has(images.digests("id")).mean() > 0.5:
                return used
        fast = precision.worthwhile_runtime(plan.dataset)
        if not (fast and backbone.load().in_eight_bits(fast)):
            return None
        normal = plan.recipe.normal_class
        is_close = precision.allows_eight_bits(
            plan.dataset, normal, stores[None], stores[fast], compute
        )
        return fast if is_close else None

    runtime = choose_runtime()
    store = stores[runtime]
    computed = features.for_training(store, images, partial(compute, store))
    heads, fitted, training = frozen.fit(plan, computed, Hardware(), runtime or "LiteRT")

    def write(model: Model, folder: Path) -> dict[str, int]:
        (folder / models.DISTANCE_MODEL_FILE).write_bytes(fitted.distance_model.encode())
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(heads.encode())
        if backbone.stored_with:
            return backbone.stored_with.card.backbone_crc32c
        return stored_backbone.store(model, backbone.network, backbone.load().content)

    if runtime:
        error = precision.eight_bit_error(images, stores[None], store, heads, fitted.distance_model)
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
