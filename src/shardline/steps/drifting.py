"""drift: test whether some images differ from those that the model was trained on."""

import itertools
import random
from typing import NamedTuple

import numpy as np

from shardline import storage
from shardline.base import pages, progress
from shardline.base.errors import InputError
from shardline.evaluation import embeddings
from shardline.evaluation.drift import (
    FEWEST_IMAGES,
    MOST_IMAGES,
    Sample,
    compare_samples,
    reference_for,
)
from shardline.inference import out_of_distribution
from shardline.records import roots
from shardline.records.evaluations import DRIFT_FALSE_ALARMS, ClassShare, DriftResult, DriftTest
from shardline.registry import champion, journal
from shardline.registry.features import Vectors
from shardline.registry.journal import Run
from shardline.serving.classifier import Classifier
from shardline.serving.inputs import image_files, threads_for

_GALLERY, _PICTURED = 48, 24
_CLASSES_SHOWN = 20


class _Image(NamedTuple):
    name: str
    features: Vectors
    stored: bytes


@journal.recorded(journal.DRIFT)
def drift(
    run: Run, paths: list[str], model_id: str | None = None, rate: float = DRIFT_FALSE_ALARMS
) -> DriftResult:
    """Compares a sample of the images at `paths` with the training images, and writes a report.

    The model defaults to the champion. `rate` is the highest acceptable false alarm rate.
    """
    if not 0.002 <= rate <= 0.5:
        raise InputError(f"The rate of false alarms is from 0.002 to 0.5; got {rate}.")
    model = champion.named_or_champion(run.root, model_id)
    files = [file for path in paths for file in image_files(path)]
    drawn = sorted(random.Random(0).sample(files, min(len(files), MOST_IMAGES)))
    roots.match_privacy(run.root, map(storage.absolute, [*paths, *drawn]))
    runtime, key = embeddings.quickest(model)
    images, errors = _embed(Classifier(runtime), drawn)
    reference = reference_for(model, runtime, key)
    before, now = reference.sample, reference.sample_of(np.stack([i.features for i in images]))
    results = compare_samples(before, now, model.classes, rate)
    strangest = np.argsort(-now.distances)[:_GALLERY].tolist()
    result = DriftResult(
        drifted=any(test.alarm for test in results),
        reason=_reason(results, len(images), rate),
        false_alarm_rate=rate,
        model=model.id,
        found=len(files),
        count=len(images),
        unreadable=len(errors),
        tests=results,
        classes=_class_shares(model.classes, before, now),
        strangest=[images[at].name for at in strangest],
        report=run.file("drift.html"),
    )
    is_far = now.distances > np.quantile(before.distances, 1 - out_of_distribution.FALSE_ALARMS)
    by_change = sorted(result.classes.items(), key=lambda item: -abs(item[1].now - item[1].before))
    page = pages.render(
        "drift.html",
        result=result,
        model=model,
        classes=by_change[:_CLASSES_SHOWN],
        gallery=[
            (images[n].name, pages.thumbnail(images[n].stored), is_far[n])
            for n in strangest[:_PICTURED]
        ],
        unfamiliar=int(is_far.sum()),
        expected=out_of_distribution.FALSE_ALARMS,
        typical=reference.typical,
        errors=errors,
    )
    storage.write(storage.join(run.root, result.report), page)
    return result


def _embed(classifier: Classifier, files: list[str]) -> tuple[list[_Image], dict[str, str]]:
    """Returns the readable images with their features, and the error of each unreadable file."""

    def with_features(stored: bytes) -> tuple[Vectors, bytes]:
        return classifier.runtime.features(stored), stored

    images, errors = [], {}
    with progress.Bar("Features", len(files)) as bar:
        for name, result in bar.track(classifier.each(with_features, files, threads_for(files))):
            if isinstance(result, str):
                errors[name] = result
            else:
                images.append(_Image(name, *result))
    if len(images) < FEWEST_IMAGES:
        causes = "".join(f"\n{name}: {why}" for name, why in itertools.islice(errors.items(), 3))
        raise InputError(
            f"Drift shows only in {FEWEST_IMAGES} images or more, and {len(images)} could "
            f"be read. `shardline predict` marks single unfamiliar ones.{causes}"
        )
    return images, errors


def _reason(results: list[DriftTest], count: int, rate: float) -> str:
    verdict = f"{count:,} images show no difference from the training images"
    if alarms := [test.finding for test in results if test.alarm]:
        verdict = f"They differ from the training images: {'; '.join(alarms)}"
    return f"{verdict}. False alarms occur at most {100 * rate:g}% of the time."


def _class_shares(classes: list[str], before: Sample, now: Sample) -> dict[str, ClassShare]:
    old, new = (sample.multi_hot.sum(0) / max(1, len(sample.multi_hot)) for sample in (before, now))
    return {name: ClassShare(before=old[at], now=new[at]) for at, name in enumerate(classes)}
