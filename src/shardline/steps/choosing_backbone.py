"""Resolves `model.name=auto` for photos, by trying DINOv2, SigLIP 2 and both on a sample."""

import contextlib
from typing import NamedTuple

import numpy as np

from shardline.base import machine, progress
from shardline.base.errors import DamagedError, ShardlineError, first_line
from shardline.datasets.dataset import Dataset
from shardline.imaging import decoding
from shardline.recipes import normal_class, weights
from shardline.recipes import recipe as recipes
from shardline.records import keys, store
from shardline.records.base import Stored
from shardline.records.features import ALL_PATCHES, FeatureLayout
from shardline.records.models import BackboneTrial, Choice, Hardware, TriedBackbone
from shardline.registry.journal import Run
from shardline.settings import catalog
from shardline.table.examples import Examples
from shardline.training import precision, trials
from shardline.training.trials import Candidate, Result, Rows

_QUICKER, _WITH_TEXT = catalog.FOR_PHOTOS, catalog.WITH_TEXT
_BOTH = catalog.JOINED_BY.join((_QUICKER, _WITH_TEXT))
_SAMPLES, _MOST_LABELS, _FEWEST_PER_LABEL = (200, 400), 20, 4
"""The second sample is taken only if the first leaves the choice open."""
_FEWEST_IMAGES = 40
_LARGEST_SIDE = 2 * catalog.USUAL_SIZE
_RELATIVE_COST = 3
"""SigLIP 2's arithmetic for one image, as a multiple of DINOv2's."""
_LEAST_MEMORY = 7e9
_GOOD_ENOUGH = 0.85
"""Unless a linear head is right this often, the slower heads that see patches are tried too."""
_STANDARD_ERRORS, _LEAST_GAIN = 2, 0.01
"""By how much a clearly better candidate's loss is lower, and its accuracy higher."""
_WORTH_OF_NAMES = 1
"""With few labels, DINOv2 must lead by this many standard errors, as it cannot use class names."""
_NEGLIGIBLE_LOSS = 0.02
"""If both backbones have less, both are right on nearly every image, and the quicker is taken."""
_OUTCOME_FILE = "cache/backbone-trial.json"


class _Outcome(Stored):
    """The last trial, which the step that ran it leaves for the next step."""

    key: str
    run: str
    trial: BackboneTrial


def choose(run: Run, dataset: Dataset, hardware: Hardware) -> Choice | None:
    """Returns the automatic choice of model; None if the settings name another.

    A root keeps its first choice, unless the run is forced. If that was made without a trial, or on
    far fewer images, the user is told once whether another backbone would be clearly better.
    """
    settings, size = run.settings, dataset.preprocessing.image_size
    choice = recipes.choose_model(dataset, settings, hardware, afresh=run.request.force)
    if not choice or recipes.named_model(settings.model):
        return choice
    if choice.model not in (_QUICKER, _WITH_TEXT, _BOTH) or choice.resize_mode.side > _LARGEST_SIDE:
        return choice
    is_new = run.request.force or not recipes.previous_choice(run.root, size, hardware)
    normal = normal_class.of_dataset(settings.review, dataset)
    if normal and (not is_new or _defects(dataset, normal.name) < _FEWEST_IMAGES):
        return choice.replace(reason="it is the best at spotting defects") if is_new else choice
    if reason := _why_no_trial(run, dataset, hardware, choice):
        return choice.replace(reason=reason) if is_new else choice
    available = len(_sample(dataset, _SAMPLES[0]))
    is_outgrown = not choice.trial or available >= max(_FEWEST_IMAGES, 2 * choice.trial.available)
    if not (is_new or is_outgrown):
        return choice

    key = keys.digest(dataset.manifest.content, dataset.preprocessing, choice.resize_mode)
    trial = _earlier_outcome(run, key)
    if not trial:
        trial = _Trial(run, dataset, hardware, choice, bool(normal)).carry_out()
        trial = trial.replace(available=available)
        store.write(run.root, _OUTCOME_FILE, _Outcome(key=key, run=run.id, trial=trial))
        if not is_new:
            _say_if_another_is_better(choice.model, trial)
    choice = choice.replace(trial=trial)
    return choice.replace(model=trial.best, reason=trial.reason) if is_new else choice


def _defects(dataset: Dataset, normal: str) -> int:
    return int((~dataset.images("train", "validation").where("label", normal)).sum())


def _why_no_trial(run: Run, dataset: Dataset, hardware: Hardware, choice: Choice) -> str:
    """Returns why SigLIP 2 is too much for this machine, or the empty string."""
    cost = _RELATIVE_COST * dataset.manifest.counts.written
    if hours := recipes.hours_if_too_many(cost, choice.resize_mode.side, run.settings, hardware):
        return f"{_WITH_TEXT} would take about {hours:.0f} hours on this CPU"
    if machine.memory_bytes() < _LEAST_MEMORY:
        return f"converting {_WITH_TEXT} needs {_LEAST_MEMORY / 1e9:.0f} GB, which this step lacks"
    return ""


def _earlier_outcome(run: Run, key: str) -> BackboneTrial | None:
    """Returns the outcome of the same trial. A failed download counts only within its own run."""
    with contextlib.suppress(DamagedError):  # It is only a cache.
        earlier = store.read(run.root, _OUTCOME_FILE, _Outcome)
        if earlier.key == key and (earlier.run == run.id or not earlier.trial.is_incomplete):
            return earlier.trial
    return None


def _say_if_another_is_better(ours: str, trial: BackboneTrial) -> None:
    if trial.is_incomplete:
        progress.say(f"{'Note':<10}No other backbone was tried, because {trial.reason}.")
    elif any(tried.name == ours and tried.is_clearly_worse for tried in trial.tried):
        name = trial.best.replace(catalog.JOINED_BY, ",")
        progress.say(
            f"{'Note':<10}This root keeps {ours}, but {trial.best} would be clearly better: "
            f"{trial.reason}. To change, add --set model.name={name}"
        )


def _sample(dataset: Dataset, size: int) -> Examples:
    return trials.sample(dataset, size, _MOST_LABELS, _FEWEST_PER_LABEL)


def _is_clearly_better(one: Result, other: Result) -> bool:
    is_more_accurate = one.accuracy >= other.accuracy + _LEAST_GAIN
    return is_more_accurate and one.gain_over(other) >= _STANDARD_ERRORS


class _Trial(NamedTuple):
    run: Run
    dataset: Dataset
    hardware: Hardware
    choice: Choice
    needs_quicker: bool
    """Whether the model has a normal class, and so needs DINOv2's patches to spot defects by."""

    def carry_out(self) -> BackboneTrial:
        if without_one := self._fetch_weights():
            return without_one
        if len(_sample(self.dataset, _SAMPLES[0])) < _FEWEST_IMAGES:
            reason = "the labels are too few for a trial, and it also learns from the class names"
            if self.needs_quicker:
                return BackboneTrial(best=_QUICKER, reason="it is the best at spotting defects")
            return BackboneTrial(best=_WITH_TEXT, reason=reason)
        count, has_few_labels = 0, recipes.has_few_labels(self.dataset)
        for size in _SAMPLES:
            if len(images := _sample(self.dataset, size)) < 1.5 * count:
                break
            count = len(images)
            progress.say(f"Trying {_QUICKER} and {_WITH_TEXT} on {count} images.")
            rows = {name: self._features(name, images) for name in (_QUICKER, _WITH_TEXT)}
            rows[_BOTH] = _joined(*rows.values())
            results, compared = self._results(images, rows), images
            lead = results[_QUICKER].gain_over(results[_WITH_TEXT])
            is_quicker_better = lead > (_WORTH_OF_NAMES if has_few_labels else 0)
            better = _QUICKER if is_quicker_better else _WITH_TEXT
            singles = results[_QUICKER], results[_WITH_TEXT]
            if self.needs_quicker:
                better, singles = _QUICKER, (results[_QUICKER], results[_QUICKER])
            best = _BOTH if all(_is_clearly_better(results[_BOTH], s) for s in singles) else better
            if max(results[n].losses.mean() for n in (_QUICKER, _WITH_TEXT)) < _NEGLIGIBLE_LOSS:
                best = _QUICKER
                break
            # Joining costs more for ever, so the larger sample has to confirm it.
            if best == better and abs(lead) >= _STANDARD_ERRORS:
                break
        if best == _BOTH:
            self._store_joined(compared, rows[_BOTH])
        return BackboneTrial(
            best=best,
            reason=_reason(best, results, count),
            tried=[
                TriedBackbone(
                    name=name,
                    loss=float(result.losses.mean()),
                    accuracy=result.accuracy,
                    is_clearly_worse=_is_clearly_better(results[best], result),
                )
                for name, result in results.items()
            ],
        )

    def _fetch_weights(self) -> BackboneTrial | None:
        """Fetches both backbones. If only one can be had, returns that as the trial's outcome."""
        failures = {}
        for name in (_QUICKER, _WITH_TEXT):
            try:
                weights.fetch_without_keras(self.run.root, self.run.settings.model.named(name))
            except ShardlineError as error:
                failures[name] = error
        if not failures:
            return None
        if len(failures) == 2:
            raise failures[_QUICKER]
        ((name, failure),) = failures.items()
        cause = first_line(failure.__cause__ or failure).rstrip(".")
        reason = f"{name} could not be downloaded ({cause}); `shardline run --force` tries again"
        best = _WITH_TEXT if name == _QUICKER else _QUICKER
        return BackboneTrial(best=best, reason=reason, is_incomplete=True)

    def _candidate(self, name: str) -> Candidate:
        settings, choice = self.run.settings, self.choice.replace(model=name)
        recipe = recipes.for_dataset(self.dataset, settings, self.hardware, choice)
        budget_bytes = decoding.budget_in_bytes(settings.data.decode_memory_mb)
        # Rounding moves a backbone's features far less than two backbones differ.
        runtime = (
            precision.worthwhile_runtime(self.dataset) if self.hardware.kind == "cpu" else None
        )
        model = settings.model.named(name)
        return Candidate(self.dataset.preprocessing, recipe, model, budget_bytes, runtime)

    def _features(self, name: str, images: Examples) -> Rows:
        return trials.features(self.dataset, images, self._candidate(name), f"Try {name}")

    def _results(self, images: Examples, rows: dict[str, Rows]) -> dict[str, Result]:
        progress.begin("compare")
        for with_all_heads in (False, True):
            results = {
                name: trials.evaluate(self.dataset, images, features, with_all_heads)
                for name, features in rows.items()
            }
            if max(result.accuracy for result in results.values()) >= _GOOD_ENOUGH:
                break
        return results

    def _store_joined(self, images: Examples, joined: Rows) -> None:
        """Stores the sample's joined features for training, if both parts saw the same pixels."""
        candidates = list(map(self._candidate, (_BOTH, _QUICKER, _WITH_TEXT)))
        if len({candidate.recipe.side for candidate in candidates}) == 1:
            joined_store = candidates[0].store(self.run.root, joined.layout)
            list(joined_store.saving([(images.digests("id"), joined.vectors)]))


def _joined(first: Rows, second: Rows) -> Rows:
    """Joins two backbones' features as `nn.pooling.join_outputs` does."""
    features = first.layout.split(first.vectors)
    for name, values in second.layout.split(second.vectors).items():
        if name not in features:
            features[name] = values
        elif values.ndim == 2:
            features[name] = np.hstack([features[name], values])
    features = dict(sorted(features.items(), key=lambda item: item[0] == ALL_PATCHES))
    layout = FeatureLayout(shapes={name: values.shape[1:] for name, values in features.items()})
    return Rows(
        layout, np.hstack([values.reshape(len(values), -1) for values in features.values()])
    )


def _reason(best: str, results: dict[str, Result], count: int) -> str:
    def figures(name: str) -> str:
        result = results[name]
        return f"{result.accuracy:.1%} right (log loss {result.losses.mean():.2f})"

    others = [name for name in (_QUICKER, _WITH_TEXT) if name != best]
    theirs = " and ".join(f"{figures(name)} for {name}" for name in others)
    merit = {_QUICKER: "it is the quickest, and ", _BOTH: ""}.get(best, "it also knows words, and ")
    return f"{merit}on {count} held-out images it got {figures(best)}, against {theirs}"
