"""forget: erase images from a root now, and keep them out of later runs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from shardline import storage
from shardline.base.errors import InputError
from shardline.erasing import eraser, from_datasets, from_history, from_models
from shardline.erasing.marked import Marked
from shardline.erasing.selection import Selector
from shardline.records import logs, roots
from shardline.records.erasures import Erasure, UnfinishedErasure
from shardline.registry import champion, journal, models, pins
from shardline.steps import maintaining
from shardline.table import forgotten


def plan(root: str, paths: Sequence[str], conditions: Sequence[str]) -> UnfinishedErasure:
    """Works out what erasing these images involves, without changing anything.

    `conditions` have the form `COLUMN=VALUE`. An image is selected if any of them holds.
    """
    roots.require(root)
    if not (paths or conditions):
        raise InputError("Name the images to erase: PATH..., or --where COLUMN=VALUE.")
    maintaining.require_undamaged(root, "erased")
    with storage.snapshot(root):
        return _plan(root, paths, conditions)


def _plan(root: str, paths: Sequence[str], conditions: Sequence[str]) -> UnfinishedErasure:
    selector = Selector(root)
    for path in paths:
        selector.add_path(path)
    for condition in conditions:
        selector.add_where(condition)
    selector.add_related()
    chosen = selector.selection
    marked = Marked(eraser.marks_for(root, chosen.ids, chosen.paths, chosen.values))

    stored = models.stored(root)
    trained = [model.id for model in stored if from_models.has_seen(model, marked)]
    changed = from_datasets.holding(root, marked)
    runs, current = journal.all_runs(root), champion.current(root).model
    promotions = filter(None, storage.overlapped(root, lambda r: r.result(journal.PROMOTE), runs))
    was_sent = storage.overlapped(root, lambda run: _sent_to_mlflow(run, trained, marked), runs)
    shown = Erasure(
        forgotten=len(chosen.ids) or len(chosen.paths),
        near_duplicates=len(chosen.near_duplicates),
        captures=len(chosen.ids & {copy.id for copy in selector.copies}),
        models=trained,
        champion=current if current in trained else None,
        datasets=changed,
        pinned=pins.with_datasets(root, changed),
        mlflow_runs=[run.id for run in itertools.compress(runs, was_sent)],
        registered=sorted(
            {p.registered for p in promotions if p.registered and p.champion in trained}
        ),
        exports=sorted(set(_exports(root, trained, marked))),
    )
    hashes = forgotten.hashes_of(chosen.ids, marked.paths)
    return UnfinishedErasure(marks=marked.marks, requested=shown, hashes=hashes)


def _sent_to_mlflow(run: journal.StoredRun, trained: list[str], marked: Marked) -> bool:
    if not any(name.startswith("told-mlflow") for name in storage.children(run.path(""))):
        return False
    result = run.result(journal.EVALUATE)
    return bool(result and (result.model in trained or from_history.is_shown_in(run, marked)))


def _exports(root: str, trained: list[str], marked: Marked) -> Iterator[str]:
    for entry in logs.exports(root).newest_first():
        if entry.model in trained:
            yield entry.path
        elif not entry.model:
            with contextlib.suppress(OSError):  # It may have been deleted.
                if marked.is_in(storage.read(entry.path).decode(errors="replace")):
                    yield entry.path
