"""shard: write the scanned images as TFRecords, and commit them as a dataset."""

from shardline import spreadsheet, storage
from shardline.data import build, findings, report
from shardline.data import dataset as datasets
from shardline.data import listing as listings
from shardline.registry import runs
from shardline.registry.runs import Run
from shardline.steps.scan import scan
from shardline.storage.documents import Document

_SKIPPED = 20
"""Named in the result. findings.csv has them all."""


@runs.step
def shard(run: Run) -> Document:
    """Scans first, if the run has not."""
    scanned = run.result("scan") or scan(run)
    listing = listings.load(run.root, scanned["listing"])
    previous = datasets.newest(run.root)
    dataset, work = build.build(listing, run.root, run.settings)
    found = findings.collect(dataset, listing, previous)
    storage.write(run.path("data.html"), report.render(dataset, found))
    storage.write(run.path("findings.csv"), spreadsheet.encode(findings.COLUMNS, found.rows()))
    dataset.commit()
    skipped = found.left_out["rejected"][:_SKIPPED] + found.left_out["duplicate"][:_SKIPPED]
    return {
        **dataset.summary(),
        "decoded": work.decoded,
        "unavailable": len(work.unavailable),
        "changes": {kind: len(images) for kind, images in found.changes.items()},
        "near_duplicates": len(found.near_duplicates),
        "skipped": [{"path": e.path, "outcome": e.outcome, "reason": e.reason} for e in skipped],
        "notes": found.notes,
        "report": run.file("data.html"),
        "findings": run.file("findings.csv"),
        "dataflow": work.dataflow,
    }
