"""review and similar: export and apply review decisions as a table, and find similar images."""

from collections.abc import Callable

import numpy as np

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError
from shardline.datasets.decision_log import Decisions
from shardline.records import logs, outputs, roots
from shardline.records.answers import ReviewTable, SimilarImage, Withdrawal
from shardline.records.features import TEXT_ALIGNED
from shardline.registry.features import Vectors
from shardline.review import similarity, tables
from shardline.review.embedder import Embedder, File, files_at, make_root, model_for
from shardline.review.session import ReviewSession
from shardline.serving.zero_shot import Pretrained
from shardline.settings import Settings
from shardline.sources import reading


def open_session(
    root: str,
    paths: list[str],
    model_id: str | None,
    classes: list[str],
    settings: Settings,
    needs_model: bool = True,
) -> ReviewSession:
    """Opens the review queues with their unlabelled images. Those may start a new root."""
    for path in paths:
        reading.require_present(storage.absolute(path))
    for path in paths:
        make_root(root, path)
    roots.require(root)
    session = ReviewSession(root, paths, model_id, classes, settings, needs_model)
    if not paths:
        session.list_unlabelled()
    return session


def export(session: ReviewSession, file: str) -> ReviewTable:
    """Writes a CSV file of the decisions so far, and of the waiting images in their order."""
    session.take_in_captured()
    with progress.Bar("Suggest", session.still_to_come) as bar:
        session.fill(bar.advance)
    session.embed_captured()
    content, decided, waiting = tables.export(session)
    outputs.write(file, content, "review")
    logs.record_export(session.root, file)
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
    root: str, examples: list[str], path: str, model_id: str | None, top: int, settings: Settings
) -> list[SimilarImage]:
    """Returns the `top` images at `path` that are most similar to the examples, best first.

    The examples themselves are left out. A root without a model uses a pretrained backbone.
    """
    files, problems = _files_to_search(root, path)
    given = {file.example.id: file for one in examples for file in files_at(one, root)[0]}
    model = model_for(root, model_id)
    embedder = (
        Embedder.of_model(model) if model else Embedder.of_backbone(root, Pretrained.load(settings))
    )
    unreadable: list[str] = []
    rows = [vectors for _, vectors in embedder.features(given, unreadable)]
    if unreadable:
        raise InputError("\n".join(unreadable))
    if model:
        usual = similarity.usual_features(model, embedder)
    else:
        usual = similarity.usual_among({file.example.id: file for file in files}, embedder)
    baseline = similarity.Baseline(usual, embedder.runtime.description.layout)
    measure = similarity.Similarity(np.concatenate(rows), baseline)
    others = [file for file in files if file.example.id not in given]
    return _best(others, problems, embedder, measure.scores, path)[:top]


def described_by(
    root: str, text: str, path: str, top: int, settings: Settings
) -> list[SimilarImage]:
    """Returns the `top` images at `path` that some words fit best.

    A score is 100 times the cosine between the embeddings of the image and of the words.
    """
    if not text.strip():
        raise InputError('--text needs some words, such as --text "a rusty bolt".')
    (files, problems), backbone = _files_to_search(root, path), Pretrained.load(settings)
    head, layout = backbone.names_head([text]), backbone.extractor.layout

    def scores(vectors: Vectors) -> Vectors:
        return head.logits(layout.split(vectors)[TEXT_ALIGNED])[:, 0]

    return _best(files, problems, Embedder.of_backbone(root, backbone), scores, path)[:top]


def _files_to_search(root: str, path: str) -> tuple[list[File], list[str]]:
    """Lists the images at `path`. The root is made if need be, since it keeps their features."""
    reading.require_present(storage.absolute(path))
    make_root(root, path)
    return files_at(path, root)


def _best(
    files: list[File],
    problems: list[str],
    embedder: Embedder,
    score: Callable[[Vectors], Vectors],
    typed: str,
) -> list[SimilarImage]:
    """Scores each file by its features, and returns them with the best first."""
    pool, scores = {file.example.id: file for file in files}, dict[str, float]()
    with progress.Bar("Compare", len(pool)) as bar:
        for ids, vectors in embedder.features(pool, problems):
            scores |= dict(zip(ids, score(vectors).tolist(), strict=True))
            bar.advance(len(ids))
    for note in _unreadable_notes(problems):
        progress.say(note)
    ranked = sorted(
        (f for f in files if f.example.id in scores), key=lambda f: -scores[f.example.id]
    )
    return [
        SimilarImage(source=_display_path(f, typed), score=round(scores[f.example.id], 4))
        for f in ranked
    ]


def _display_path(file: File, typed: str) -> str:
    """Returns a file's path, starting with the folder as the user typed it where possible."""
    is_below = storage.absolute(typed) == file.base
    return storage.join(typed if is_below else file.base, file.example.path)


def _unreadable_notes(problems: list[str]) -> list[str]:
    return [f"{len(problems):,} files are unreadable; {first}" for first in problems[:1]]
