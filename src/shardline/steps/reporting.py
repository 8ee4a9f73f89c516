"""status: report a root's champion and runs, or the lineage of one model."""

import collections
import itertools

from shardline.base import machine, spreadsheet
from shardline.datasets import dataset as datasets
from shardline.datasets.decision_log import Decisions
from shardline.records import logs, outputs
from shardline.records.answers import Lineage, RootStatus, SampleScore
from shardline.records.datasets import SPLITS
from shardline.records.logs import ChampionEntry
from shardline.records.runs import RunSummary
from shardline.registry import champion, history, journal, models, outcomes, pins
from shardline.registry.models import Model
from shardline.settings import parsing
from shardline.table import filenames

_LAST_SAMPLED = 1000


def status(root: str, last: int | None = None) -> RootStatus:
    """Returns the root's champion, its champion log, and a summary of every run.

    With `last`, it has only as many runs and entries, and the runs that `trouble` goes by.
    """
    stored = journal.all_runs(root) if last is None else _last_runs(root, last)
    runs = list(machine.in_threads(outcomes.summary, stored, 8))
    ends = [run.ended for run in runs if run.status in outcomes.FINISHED]
    log = list(itertools.islice(logs.champions(root).newest_first(), last))[::-1]
    return RootStatus(
        champion=log[-1].model if log else None,
        runs=runs,
        champions=log,
        pinned=pins.pinned(root),
        last_finished=ends[-1] if ends else None,
        production=production_score(Decisions(root)) if logs.decisions(root).length() else None,
        trouble=trouble(runs, log),
    )


def _last_runs(root: str, count: int) -> list[journal.StoredRun]:
    """Returns the last runs, and also the last pipeline run that ended, and that finished."""
    rows = history.rows(root)
    ended = [row for row in rows if row.command == "run" and row.status != "unfinished"]
    finished = [row for row in rows if row.status in outcomes.FINISHED]
    return journal.in_order(root, {row.id for row in (*rows[-count:], *ended[-1:], *finished[-1:])})


def trouble(runs: list[RunSummary], log: list[ChampionEntry]) -> str | None:
    """Returns why the last pipeline run needs attention, or None if it does not.

    A run that ended `unchanged` still reports an earlier verdict that waits for a person.
    """
    ended = [run for run in runs if run.command == "run" and run.status != "unfinished"]
    if not ended:
        return None
    last, verdict = ended[-1], ended[-1].evaluation and ended[-1].evaluation.verdict
    if last.status not in outcomes.FINISHED:
        return f"The last run, {last.id}, failed: {last.reason}"
    if (
        verdict
        and verdict.needs_person
        and verdict.champion_entry >= (log[-1].number if log else 0)
    ):
        return f"The last model waits for a person. {verdict.reason}"
    return None


def production_score(log: Decisions) -> SampleScore | None:
    """Returns the accuracy on the last labels of the servers' random sample, if it has any."""
    sampled = list(log.sample_labels().values())
    if not (is_right := [d.labels == d.sampled_answer for d in sampled[-_LAST_SAMPLED:]]):
        return None
    from shardline.tasks import statistics  # It imports SciPy.

    right, count = sum(is_right), len(is_right)
    return SampleScore(
        right=right, count=count, interval=statistics.proportion_interval(right, count)
    )


def lineage(root: str, typed_id: str, table: str | None = None) -> Lineage:
    """Returns where a model came from: its run, dataset, settings, verdict and promotions.

    With `table`, it also writes the model's images to that CSV file.
    """
    model = models.load(root, typed_id)
    card, evaluation = model.card, journal.last_evaluation(root, model.id)
    run, dataset = journal.find(root, card.run), datasets.find(root, card.dataset)
    given = parsing.from_stored(
        run.request.settings if run and run.request.settings else card.settings
    )
    # Prefer the model's first evaluation: a later one may find that it is the champion already.
    first = run and run.result(journal.EVALUATE)
    evaluation = first if first and first.model == model.id else evaluation
    rows = _image_rows(model)
    if table:
        outputs.write(table, spreadsheet.encode(("path", "label", "split", "id"), rows), "status")
        logs.record_export(root, table)
    return Lineage(
        model=model.id,
        name=card.recipe.model,
        created=card.created,
        run=card.run,
        dataset=card.dataset,
        source=dataset.manifest.source if dataset else None,
        parent=card.parent,
        teacher=card.teacher,
        is_champion=champion.current(root).model == model.id,
        settings=dict(parsing.flatten(given.changed())),
        recipe=card.recipe,
        headline=evaluation.headline if evaluation else None,
        verdict=evaluation.verdict if evaluation else None,
        changes=[e for e in champion.history(root) if model.id in (e.model, e.replaces)],
        images=collections.Counter(split for _, _, split, _ in rows),
        table=table,
    )


def _image_rows(model: Model) -> list[tuple[str, str, str, str]]:
    """Returns a (path, label, split, id) row for each of the model's images.

    Only the id is known for an image that only an earlier model saw, or whose dataset is pruned.
    """
    rows, root, seen = [], model.root, set(model.seen()["id"].to_pylist())
    if dataset := datasets.find(root, model.card.dataset):
        more = datasets.find(root, other) if (other := dataset.manifest.unlabelled) else None
        for one in filter(None, (dataset, more)):
            for image in one.images(*SPLITS):
                path = image.file(one.manifest.base, root) if image.offset < 0 else image.path
                if one is dataset:
                    rows.append(
                        (filenames.printable(path), image.label, str(image.split), image.id)
                    )
                elif image.id in seen:
                    rows.append((filenames.printable(path), "", "unlabelled", image.id))
    return rows + [("", "", "earlier", id) for id in sorted(seen - {id for *_, id in rows})]
