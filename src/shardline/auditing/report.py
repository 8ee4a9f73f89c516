"""An audit as a record, as a gallery, and as a table that joins to the user's label file."""

from collections.abc import Iterator, Sequence

import numpy as np

from shardline import pages, spreadsheet
from shardline.auditing.audit import Audit
from shardline.datasets import stored_images
from shardline.records.audits import AuditResult, Copy, Outlier, Suspect
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.sources import columnar
from shardline.sources.columnar import Rows
from shardline.sources.example import Example

_LISTED = 10_000
_SHOWN_SUSPECTS, _SHOWN_OTHERS = 96, 24
_COLUMNS = (
    *("path", "listed_as", "row", "split", "label", "suggested", "score", "likely_wrong"),
    *("outlier_score", "outlier", "copy_of"),
)


def _images(audit: Audit, rows: Rows | Sequence[int]) -> list[Example]:
    return list(audit.embeddings.images.take(np.array(rows, np.int64)))


def _copies(audit: Audit, most: int) -> list[tuple[Example, Example]]:
    sides = list(audit.copies)[:most], list(audit.copies.values())[:most]
    return list(zip(*(_images(audit, rows) for rows in sides), strict=True))


def result(run: Run, audit: Audit, model: Model) -> AuditResult:
    """What the command prints."""
    suspects, outliers = audit.suspects[:_LISTED], audit.outliers[:_LISTED]
    return AuditResult(
        **dict(audit.summary()),
        model=model.id,
        dataset=audit.embeddings.dataset.id,
        suspects=[
            Suspect(
                path=image.path,
                label=image.label,
                suggested=audit.suggestions[row],
                score=round(audit.doubt[row], 6),
                likely=bool(audit.is_likely_wrong[row]),
                split=image.split,
            )
            for row, image in zip(suspects, _images(audit, suspects), strict=True)
        ],
        outliers=[
            Outlier(path=image.path, label=image.label, score=round(score, 2), split=image.split)
            for score, image in zip(
                audit.strangeness[outliers], _images(audit, outliers), strict=True
            )
        ],
        copies=[
            Copy(path=copy.path, split=copy.split, original=first.path, original_split=first.split)
            for copy, first in _copies(audit, _LISTED)
        ],
        report=run.file("audit.html"),
        table=run.file("audit.csv"),
    )


def render(audit: Audit, found: AuditResult, model: Model) -> bytes:
    """One self-contained page."""
    dataset = audit.embeddings.dataset
    ranked = audit.suspects[:_LISTED]
    places = np.argsort(~audit.is_likely_wrong[ranked], kind="stable")[:_SHOWN_SUSPECTS]
    suspects = _images(audit, ranked[places])
    outliers, copies = _images(audit, audit.outliers[:_SHOWN_OTHERS]), _copies(audit, _SHOWN_OTHERS)
    shown = {image.id for images in (suspects, outliers, *copies) for image in images}
    return pages.render(
        "audit.html",
        result=found,
        model=model,
        dataset=dataset,
        suspects=[(image, found.suspects[at]) for image, at in zip(suspects, places, strict=True)],
        outliers=outliers,
        copies=copies,
        thumbnails=stored_images.thumbnails(dataset, audit.embeddings.images.with_ids(shown)),
    )


def table(audit: Audit) -> bytes:
    """A row for each file of each image, the most doubtful label first."""
    index, images = audit.embeddings.dataset.index(), audit.embeddings.images
    files = index.take(index.where("outcome", "written", "duplicate"))
    rows = columnar.positions(images.digests("id"), files.digests("id"))
    order = np.argsort(-audit.doubt[rows], kind="stable")
    originals = {copy.id: first.path for copy, first in _copies(audit, len(audit.copies))}
    outliers = set(audit.outliers.tolist())

    def lines() -> Iterator[tuple[object, ...]]:
        for file, row in zip(files.take(order), rows[order].tolist(), strict=True):
            yield (
                *(file.path, file.listed_as or file.path, file.row or None, file.split, file.label),
                *(audit.suggestions.get(row), round(audit.doubt[row], 6)),
                *(int(audit.is_likely_wrong[row]), round(audit.strangeness[row], 2)),
                *(int(row in outliers), originals.get(file.id)),
            )

    return spreadsheet.encode(_COLUMNS, lines())
