"""Ranks models by their held-out scores, beside what each costs to serve."""

import io
import statistics
import time

import numpy as np
from PIL import Image

from shardline import progress, storage
from shardline.records.base import SettingValues
from shardline.records.comparisons import Entry, Leaderboard
from shardline.registry import champion, models
from shardline.registry.models import Model
from shardline.serving import runtimes
from shardline.settings import differences, parsing
from shardline.tasks.statistics import proportion_interval

_TIMED_CALLS = 7


def of(root: str, candidates: list[Model]) -> Leaderboard:
    """A solved head's folds cover more images, but count only if every model has them."""
    has_folds = all(model.card.training.out_of_fold for model in candidates)
    settings = differences.among([_settings(model) for model in candidates])
    current, latencies, entries = champion.current(root).model, {}, []
    with progress.Bar("Timing", len(candidates), "models") as bar:
        for model, differing in bar.track(zip(candidates, settings, strict=True)):
            recipe, training = model.card.recipe, model.card.training
            network = (recipe.model, recipe.code, recipe.weights, model.card.framing)
            if network not in latencies:
                latencies[network] = _latency_ms(model)
            estimate = training.out_of_fold if has_folds else training.validation
            entry = Entry(
                model=model.id,
                name=recipe.model,
                mode=training.mode,
                dataset=model.card.dataset,
                settings=differing,
                validation_score=estimate.score if estimate else None,
                validation_images=estimate.count if estimate else 0,
                size_bytes=_size(model),
                latency_ms=latencies[network],
                champion=model.id == current,
            )
            entries.append(entry)
    entries.sort(key=lambda entry: (-(entry.validation_score or 0), entry.latency_ms))
    scored_on = "out_of_fold" if has_folds else "validation"
    return Leaderboard(models=entries, scored_on=scored_on, notes=_notes(candidates, entries))


def _settings(model: Model) -> SettingValues:
    given = parsing.from_stored(model.card.settings).by_key()
    return given | {"data.image_size": model.preprocessing.image_size}


def _size(model: Model) -> int:
    """Of what is loaded to answer."""
    if halves := model.lite_files():
        return sum(file.size for file in map(storage.stat, halves) if file)
    return sum(file.size for file in storage.walk(model.path(models.SAVED_MODEL)))


def _latency_ms(model: Model) -> float:
    """For one JPEG of the stored size, as the server runs it, on this machine."""
    side = model.preprocessing.short_side
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    runtime, seconds = runtimes.of(model), []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        runtime.answer(file.getvalue())
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds), 1)


def _notes(candidates: list[Model], entries: list[Entry]) -> list[str]:
    notes = []
    images = (model.seen()["id"].to_pylist() for model in candidates)
    if len({hash(frozenset(ids)) for ids in images}) > 1:
        notes.append("The models learnt from different images, and are scored on different ones.")
    elif len(entries) > 1 and (count := entries[0].validation_images):
        best, second = (entry.validation_score or 0 for entry in entries[:2])
        if second >= proportion_interval(best * count, count)[0]:
            notes.append(f"On {count:,} images, the gap between the first two may be chance.")
    return notes
