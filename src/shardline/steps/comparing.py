"""compare: a leaderboard of stored models, or of trials. It promotes nothing."""

import itertools
import math
import re
from collections.abc import Mapping

import yaml

from shardline import storage
from shardline.base import progress
from shardline.base.errors import InputError, PermanentError
from shardline.datasets import dataset as datasets
from shardline.datasets.dataset import Dataset
from shardline.evaluation import costs
from shardline.records import layout, outputs, roots
from shardline.records.answers import FailedTrial, Leaderboard, RankedModel
from shardline.records.base import SettingValues
from shardline.records.thresholds import Review
from shardline.registry import champion, journal, models
from shardline.registry.models import Model
from shardline.settings import Settings, differences, parsing
from shardline.steps import advice, sharding, training
from shardline.tasks.statistics import proportion_interval

Trial = dict[str, object]

_MOST_TRIALS = 200


def rank_stored(root: str, typed_ids: list[str]) -> Leaderboard:
    """Returns the leaderboard of the given models, or of all stored models if none is given."""
    roots.require(root)
    if typed_ids:
        found = [models.load(root, id) for id in typed_ids]
    else:
        found = [m for id in layout.stored_ids(root, "model") if (m := models.find(root, id))]
    chosen = [model.require_whole() for model in {model.id: model for model in found}.values()]
    return _leaderboard(root, chosen or [models.load(root)])


def trials(choices: list[str], settings: Settings) -> list[Trial]:
    """Returns the grid of all combinations of the values in `choices`, each written `key=a,b`.

    Every value is validated here, before any trial is trained.
    """
    values: dict[str, list[object]] = {}
    for text in choices:
        key, equals, listed = (part.strip() for part in text.partition("="))
        outside_brackets = re.split(r",(?![^[]*])", listed)
        parts = dict.fromkeys(filter(None, map(str.strip, outside_brackets)))
        if not (equals and parts):
            raise InputError(f"--try expects key=a,b, such as train.epochs=5,20; got {text!r}.")
        for part in parts:
            checked = parsing.build(settings.changed(), parsing.assignment(f"{key}={part}"))
            if not differences.shapes_a_model(key) or key.startswith(
                (*differences.OF_HARDWARE, "review.")
            ):
                raise InputError(
                    f"{key} cannot be tried: trials share their images and their machine, and "
                    "differ in model.*, train.* or data.image_size. Give one value with --set."
                )
            if (value := checked.by_key()[key]) not in values.setdefault(key, []):
                values[key].append(value)
    grid = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
    if len(grid) > _MOST_TRIALS:
        raise InputError(f"That is {len(grid):,} trials, over the limit of {_MOST_TRIALS}.")
    return grid


def run_trials(
    root: str, grid: list[Trial], settings: Settings, first_run: str, file: str | None = None
) -> Leaderboard:
    """Trains each trial of the grid, writes the winner's settings, and returns the leaderboard.

    Each trial is a run of `train`, so a finished one is reused and a killed one resumes. The first
    gets the run id `first_run`. The settings go to `file`, or else to best.yaml in that run's
    folder.
    """
    newest = datasets.load(root)
    if not newest.count("validation"):
        raise InputError(
            f"Trials are judged on validation images, and dataset {newest.id} has none. Raise "
            "data.validation, and shard again."
        )
    given = settings.model_dump(mode="json", exclude_unset=True)
    base = journal.data_settings(root, newest.id) | dict(parsing.flatten(given))
    trained: dict[str, tuple[Model, Trial]] = {}
    failed = []
    for number, trial in enumerate(grid, 1):
        progress.say(f"Trial {number} of {len(grid)}: {differences.format_settings(trial)}")
        try:
            model = _train(newest, base | trial, trial, first_run if number == 1 else "")
            trained.setdefault(model.id, (model, base | trial))
        except PermanentError as error:
            progress.say(f"It failed: {error}")
            failed.append(FailedTrial.model_validate({"settings": trial, "error": str(error)}))
    if not trained:
        raise InputError(f"Every trial failed. The first: {failed[0].error}")
    board = _leaderboard(root, [model for model, _ in trained.values()])
    winner = next(entry.model for entry in board.models if entry.model in trained)
    best = parsing.build(trained[winner][1])
    chosen = dict(parsing.flatten(best.model_dump(mode="json", exclude_unset=True)))
    content = yaml.safe_dump(chosen, allow_unicode=True).encode()
    if file:
        outputs.write(file, content, "compare")
    else:
        storage.write(file := storage.join(root, "runs", first_run, "best.yaml"), content)
    notes = list(board.notes)
    if alike := len(grid) - len(trained) - len(failed):
        notes.append(f"{alike} of the trials gave the same model as another.")
    return board.replace(failed=failed, settings_file=file, notes=notes)


def _train(newest: Dataset, values: Mapping[str, object], trial: Trial, run_id: str) -> Model:
    root, settings, dataset_id = newest.root, parsing.build(values), newest.id
    if not trial.keys().isdisjoint(differences.OF_PIXELS):
        run = journal.start(root, "shard", settings, source=newest.manifest.source)
        try:
            dataset_id = sharding.shard(run).id
        finally:
            newest.commit()  # Make it the newest again, so that other commands keep using it.
    result = training.train(journal.start(root, "train", settings, id=run_id), dataset_id)
    return models.read(root, result.model or "")


def command_for(board: Leaderboard, root: str) -> str:
    """Returns the `shardline run` command that evaluates the winning trial and may promote it."""
    source = datasets.load(root).manifest.source
    return advice.command("run", source, root, {}, "--config", str(board.settings_file))


def _leaderboard(root: str, candidates: list[Model]) -> Leaderboard:
    """Ranks the candidates together with the champion.

    It uses out-of-fold scores if every model has them, and validation scores otherwise.
    """
    current = champion.current(root).model
    if current and current not in (model.id for model in candidates):
        candidates = [*candidates, champion.named_or_champion(root, None)]
    has_folds = all(model.card.training.out_of_fold for model in candidates)
    settings = differences.differing_settings([_settings(model) for model in candidates])
    latencies, entries = {}, []
    with progress.Bar("Timing", len(candidates), "models") as bar:
        for model, differing in bar.track(zip(candidates, settings, strict=True)):
            recipe, training = model.card.recipe, model.card.training
            network = (recipe.model, recipe.code, recipe.weights, model.card.resize_mode)
            if network not in latencies:
                latencies[network] = costs.latency_ms(model)
            estimate = training.out_of_fold if has_folds else training.validation
            entry = RankedModel(
                model=model.id,
                name=recipe.model,
                mode=training.mode,
                dataset=model.card.dataset,
                settings=differing,
                validation_score=estimate.score if estimate else None,
                validation_images=estimate.count if estimate else 0,
                review_share=_review_share(model.card.review),
                size_bytes=costs.size_bytes(model),
                latency_ms=latencies[network],
                champion=model.id == current,
            )
            entries.append(entry)
    entries.sort(key=lambda entry: (-(entry.validation_score or 0), entry.latency_ms))
    scored_on = "out_of_fold" if has_folds else "validation"
    return Leaderboard(models=entries, scored_on=scored_on, notes=_notes(candidates, entries))


def _review_share(review: Review) -> float | None:
    if not review.held_out:
        return None
    least = math.inf if review.least_confidence is None else review.least_confidence
    answered = max((at.answered for at in review.held_out if at.confidence >= least), default=0)
    return 1 - answered / review.held_out[-1].answered


def _settings(model: Model) -> SettingValues:
    given = parsing.from_stored(model.card.settings).by_key()
    return given | {"data.image_size": model.preprocessing.image_size}


def _notes(candidates: list[Model], entries: list[RankedModel]) -> list[str]:
    notes = []
    images = (model.seen()["id"].to_pylist() for model in candidates)
    if len({hash(frozenset(ids)) for ids in images}) > 1:
        notes.append("The models learnt from different images, and are scored on different ones.")
    elif len(entries) > 1 and (count := entries[0].validation_images):
        best, second = (entry.validation_score or 0 for entry in entries[:2])
        if second >= proportion_interval(best * count, count)[0]:
            notes.append(f"On {count:,} images, the gap between the first two may be chance.")
    return notes
