"""review and similar: export and apply review decisions as a table, and find similar images."""

import numpy as np

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError
from shardline.datasets.decision_log import Decisions
from shardline.records import outputs
from shardline.records.answers import ReviewTable, SimilarImage, Withdrawal
from shardline.review import similarity, tables
from shardline.review.embedder import Embedder, File, files_at, model_for
from shardline.review.session import ReviewSession


def export(root: str, paths: list[str], model_id: str | None, file: str) -> ReviewTable:
    """Writes a CSV file of the decisions so far and of all images that wait for review."""
    outputs.require_free(file, "review")
    session = ReviewSession(root, paths, model_id)
    session.take_in_captured()
    with progress.Bar("Suggest", session.still_to_come) as bar:
        session.fill(bar.advance)
    content, decided, waiting = tables.export(session)
    outputs.write(file, content, "review")
    return ReviewTable(
        path=file, decisions=decided, waiting=waiting, notes=_unreadable_notes(session.problems)
    )


def apply(root: str, file: str, encoding: str) -> ReviewTable:
    """Logs a table's labels as decisions."""
    return tables.apply(ReviewSession(root), file, machine.user(), encoding)


def withdraw(root: str, sender: str) -> Withdrawal:
    """Takes back all the decisions of one feedback sender or reviewer."""
    return Withdrawal(who=sender, withdrawn=Decisions(root).withdraw(sender, machine.user()))


def similar(
    root: str, examples: list[str], path: str, model_id: str | None, top: int
) -> list[SimilarImage]:
    """Returns the `top` images at `path` that are most similar to the examples, best first.

    The examples themselves are left out.
    """
    embedder = Embedder(model_for(root, model_id))
    given = {file.example.id: file for one in examples for file in files_at(one, root)[0]}
    files, problems = files_at(path, root)
    unreadable: list[str] = []
    rows = [vectors for _, vectors in embedder.features(given, unreadable)]
    if unreadable:
        raise InputError("\n".join(unreadable))
    usual = similarity.usual_features(embedder)
    measure = similarity.Similarity(np.concatenate(rows), usual, embedder.runtime.description)
    pool, scores = {f.example.id: f for f in files if f.example.id not in given}, dict[str, float]()
    with progress.Bar("Compare", len(pool)) as bar:
        for ids, vectors in embedder.features(pool, problems):
            scores |= dict(zip(ids, measure.scores(vectors).tolist(), strict=True))
            bar.advance(len(ids))
    for note in _unreadable_notes(problems):
        progress.say(note)
    ranked = sorted(
        (f for f in files if f.example.id in scores), key=lambda f: -scores[f.example.id]
    )
    return [
        SimilarImage(source=_display_path(f, path), score=round(scores[f.example.id], 4))
        for f in ranked[:top]
    ]


def _display_path(file: File, typed: str) -> str:
    """Returns a file's path, starting with the folder as the user typed it where possible."""
    is_below = storage.absolute(typed) == file.base
    return storage.join(typed if is_below else file.base, file.example.path)


def _unreadable_notes(problems: list[str]) -> list[str]:
    return [f"{len(problems):,} files are unreadable; {first}" for first in problems[:1]]
