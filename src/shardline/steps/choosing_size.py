"""Resolves `data.image_size=auto` for a source whose images are much larger than usual."""

import numpy as np

from shardline.base import machine, progress
from shardline.datasets.dataset import Dataset
from shardline.imaging import decoding
from shardline.recipes import recipe as recipes
from shardline.records.datasets import Preprocessing
from shardline.records.models import Hardware
from shardline.registry.journal import Run
from shardline.settings import catalog
from shardline.table.examples import Examples
from shardline.table.images import fold_hashes

_SIZES = tuple(times * catalog.USUAL_SIZE for times in (1, 2, 4))
_SAMPLE, _MOST_LABELS = 120, 6
_FEWEST_IMAGES, _FEWEST_PER_LABEL = 40, 10


def best_size(run: Run, dataset: Dataset, hardware: Hardware) -> int | None:
    """Tries several image sizes on a sample of the dataset, and returns the best.

    Returns None if the settings or an earlier run have fixed the size, or there is nothing to try.
    """
    settings, files = run.settings, dataset.manifest.pixel_format
    is_decided = files and files.best_size and not run.request.force
    if is_decided or settings.data.image_size != "auto":
        return None
    sample, count = _sample(dataset), dataset.manifest.counts.written
    if len(sample) < _FEWEST_IMAGES or len(set((fold_hashes(sample) % 5).tolist())) < 2:
        return None
    side = np.median(np.sqrt(sample.numbers("width").astype(float) * sample.numbers("height")))
    sizes = [
        size
        for size in _SIZES
        if size <= side and not recipes.hours_if_too_many(count, size, settings, hardware)
    ]
    plans = [recipes.resolve(recipes.with_image_size(settings, n), hardware, count) for n in sizes]
    if len(sizes) < 2 or plans[0].head != "chosen":
        return None

    machine.prepare_tensorflow()
    from shardline.training import sizing

    progress.say(f"The images are large, so {len(sample)} of them show which size pays.")
    model = settings.model.named(plans[0].model)
    budget_bytes = decoding.budget_in_bytes(settings.data.decode_memory_mb)
    sized = (recipes.with_image_size(settings, size).data for size in sizes)
    candidates = [
        sizing.Candidate(Preprocessing.from_settings(data, files), plan, model, budget_bytes)
        for data, plan in zip(sized, plans, strict=True)
    ]
    size = sizing.best_size(dataset, sample, candidates)
    progress.say(f"Image size: {size} px. Setting data.image_size skips this trial.")
    return size


def _sample(dataset: Dataset) -> Examples:
    """Returns a sample of the commonest labels, as balanced as their counts allow, sorted by id."""
    images = dataset.images("train", "validation").by_id()
    labels = images.coded("label").codes
    counts = np.bincount(labels)
    common = np.argsort(-counts, kind="stable")[:_MOST_LABELS]
    common = common[counts[common] >= _FEWEST_PER_LABEL]
    if len(common) < 2:
        return images.take(np.arange(0))
    rows = [np.flatnonzero(labels == label)[: _SAMPLE // len(common)] for label in common]
    return images.take(np.sort(np.concatenate(rows)))
