"""shard: write the scanned images as TFRecords, and commit them as a dataset."""

from shardline.data import build, findings
from shardline.data import dataset as datasets
from shardline.data import listing as listings
from shardline.registry import runs
from shardline.registry.runs import Run
from shardline.steps.scan import scan
from shardline.storage.documents import Document


@runs.step
def shard(run: Run) -> Document:
    """Scans first, if the run has not."""
    scanned = run.result("scan") or scan(run)
    listing = listings.load(run.root, scanned["listing"])
    previous = datasets.newest(run.root)
    dataset, work = build.build(listing, run.root, run.settings)
    found = findings.collect(dataset, listing, previous)
    dataset.commit()
    return {
        **dataset.summary(),
        "decoded": work.decoded,
        "unavailable": len(work.unavailable),
        "dataflow": work.dataflow,
        **found,
    }
