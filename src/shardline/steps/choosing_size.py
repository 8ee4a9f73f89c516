"""Resolves `data.image_size=auto` for a source whose images are much larger than usual."""

import numpy as np

from shardline.base import progress
from shardline.datasets.dataset import Dataset
from shardline.imaging import decoding
from shardline.recipes import normal_class
from shardline.recipes import recipe as recipes
from shardline.records.datasets import Preprocessing
from shardline.records.models import Hardware
from shardline.registry.journal import Run
from shardline.settings import catalog
from shardline.table.examples import Examples
from shardline.training import trials

_SIZES = tuple(times * catalog.USUAL_SIZE for times in (1, 2, 4))
_SAMPLE, _MOST_LABELS = 120, 6
_FEWEST_IMAGES, _FEWEST_PER_LABEL = 40, 10
_GOOD_ENOUGH = 0.95
_LOW_RECALL = 2 / 3
"""While some label's recall is below this, larger sizes are tried even after one with no gain."""
_LEAST_GAIN, _STANDARD_ERRORS = 0.05, 2


def best_size(run: Run, dataset: Dataset, hardware: Hardware) -> int | None:
    """Tries several image sizes on a sample of the dataset, and returns the best.

    Returns None if the settings or an earlier run have fixed the size, or there is nothing to try.
    """
    settings, files = run.settings, dataset.manifest.pixel_format
    is_decided = files and files.best_size and not run.request.force
    if is_decided or settings.data.image_size != "auto":
        return None
    sample = trials.sample(dataset, _SAMPLE, _MOST_LABELS, _FEWEST_PER_LABEL)
    if len(sample) < _FEWEST_IMAGES:
        return None
    count = dataset.manifest.counts.written
    side = np.median(np.sqrt(sample.numbers("width").astype(float) * sample.numbers("height")))
    sizes = [
        size
        for size in _SIZES
        if size <= side and not recipes.hours_if_too_many(count, size, settings, hardware)
    ]
    normal = normal_class.of_dataset(settings.review, dataset)
    plans = [
        recipes.resolve(
            recipes.with_image_size(settings, size), hardware, count, root=run.root, normal=normal
        )
        for size in sizes
    ]
    if len(sizes) < 2 or plans[0].head != "chosen":
        return None

    progress.say(f"The images are large, so {len(sample)} of them show which size pays.")
    model = settings.model.named(plans[0].model)
    budget_bytes = decoding.budget_in_bytes(settings.data.decode_memory_mb)
    sized = (recipes.with_image_size(settings, size).data for size in sizes)
    candidates = [
        trials.Candidate(Preprocessing.from_settings(data, files), plan, model, budget_bytes)
        for data, plan in zip(sized, plans, strict=True)
    ]
    size = _best_of(dataset, sample, candidates)
    progress.say(f"Image size: {size} px. Setting data.image_size skips this trial.")
    return size


def _best_of(dataset: Dataset, sample: Examples, candidates: list[trials.Candidate]) -> int:
    """Returns the best size. The smallest comes first, and a larger has to be clearly better."""

    def evaluate(candidate: trials.Candidate) -> trials.Result:
        size = candidate.preprocessing.image_size
        rows = trials.features(dataset, sample, candidate, f"Try {size} px")
        result = trials.evaluate(dataset, sample, rows)
        progress.say(
            f"At {size} px, {result.accuracy:.0%} of {len(sample)} held-out images are right."
        )
        return result

    chosen, best = candidates[0], evaluate(candidates[0])
    for candidate in candidates[1:]:
        if best.accuracy >= _GOOD_ENOUGH:
            break
        larger = evaluate(candidate)
        is_significant = larger.gain_over(best) > _STANDARD_ERRORS
        if is_significant and larger.accuracy >= best.accuracy + _LEAST_GAIN:
            chosen, best = candidate, larger
        elif larger.worst_recall >= _LOW_RECALL:
            break
    return chosen.preprocessing.image_size
