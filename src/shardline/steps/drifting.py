"""drift: are these images like the ones that the model learnt from?"""

import heapq
import itertools
import random

import numpy as np

from shardline import pages, progress, storage
from shardline.auditing import drift as tests
from shardline.auditing import reference
from shardline.errors import InputError
from shardline.records.drift import FALSE_ALARMS, ClassShare, DriftResult
from shardline.registry import champion, journal
from shardline.registry.features import Vectors
from shardline.registry.journal import Run
from shardline.serving import inputs, runtimes
from shardline.serving.classifier import Classifier

_GALLERY = 48
_CLASSES_SHOWN = 20


@journal.recorded(journal.DRIFT)
def drift(
    run: Run, paths: list[str], model_id: str | None = None, rate: float = FALSE_ALARMS
) -> DriftResult:
    """For the champion, unless given another model. `rate` is that of false alarms."""
    if not 0.002 <= rate <= 0.5:
        raise InputError(f"The rate of false alarms is from 0.002 to 0.5; got {rate}.")
    model = champion.or_named(run.root, model_id)
    files, found = _drawn(paths)
    runtime = runtimes.with_features(model)
    standard = reference.of(model, runtime)
    names, vectors, stored, errors = _embedded(Classifier(runtime), files)
    before, now = standard.sample, standard.sample_of(vectors)
    results = tests.compare(before, now, model.classes, rate)

    strangest = np.argsort(-now.distances)[:_GALLERY].tolist()
    shares = zip(
        model.classes,
        before.marks.sum(0) / max(1, len(before.marks)),
        now.marks.mean(0),
        strict=True,
    )
    alarms = [test.finding for test in results if test.alarm]
    reason = (
        f"They differ from the training images: {'; '.join(alarms)}."
        if alarms
        else (f"{len(names):,} images show no difference from the training images.")
    )
    result = DriftResult(
        drifted=bool(alarms),
        reason=f"{reason} Like images raise an alarm at most {100 * rate:g}% of the time.",
        false_alarm_rate=rate,
        model=model.id,
        found=found,
        count=len(names),
        unreadable=len(errors),
        tests=results,
        classes={name: ClassShare(before=old, now=new) for name, old, new in shares},
        strangest=[names[at] for at in strangest],
        report=run.file("drift.html"),
    )
    usual = float(np.quantile(before.distances, 0.98))
    page = pages.render(
        "drift.html",
        result=result,
        model=model,
        classes=sorted(result.classes.items(), key=lambda item: -abs(item[1].now - item[1].before))[
            :_CLASSES_SHOWN
        ],
        gallery=[
            (names[at], pages.thumbnail(stored[at]), now.distances[at] > usual) for at in strangest
        ],
        errors=errors,
    )
    storage.write(storage.join(run.root, result.report), page)
    return result


def _drawn(paths: list[str]) -> tuple[list[str], int]:
    """A random draw of the files, and how many there are."""
    dice, counter = random.Random(0), itertools.count()
    every = (file for path in paths for file in inputs.files(path))
    drawn = heapq.nsmallest(
        reference.MOST_IMAGES, zip(every, counter, strict=False), key=lambda _: dice.random()
    )
    return sorted(file for file, _ in drawn), next(counter)


def _embedded(
    classifier: Classifier, files: list[str]
) -> tuple[list[str], Vectors, list[bytes], dict[str, str]]:
    """The readable files' names, features and stored forms; and why each other is not readable."""
    readable, errors = [], {}
    results = classifier.each(
        lambda stored: (classifier.runtime.features(stored), stored),
        files,
        inputs.threads_for(files),
    )
    with progress.Bar("Features", len(files)) as bar:
        for name, result in bar.track(results):
            if isinstance(result, str):
                errors[name] = result
            else:
                readable.append((name, *result))
    if len(readable) < tests.FEWEST_IMAGES:
        causes = "".join(f"\n{name}: {why}" for name, why in itertools.islice(errors.items(), 3))
        raise InputError(
            f"Drift shows only in {tests.FEWEST_IMAGES} images or more, and {len(readable)} could "
            f"be read. `shardline predict` marks single unfamiliar ones.{causes}"
        )
    names, vectors, stored = zip(*readable, strict=True)
    return list(names), np.stack(vectors), list(stored), errors
