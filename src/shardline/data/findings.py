"""What the user should know about a dataset."""

from shardline.data.dataset import Dataset
from shardline.data.listing import Listing
from shardline.storage.documents import Document

_LISTED = 20


def collect(dataset: Dataset, listing: Listing, previous: Dataset | None) -> Document:
    notes = list(listing.notes)
    before = {e.id: e.split for e in previous.index() if e.outcome == "written"} if previous else {}
    written = (entry for entry in listing.entries if entry.outcome == "written")
    if moved := sum(before.get(entry.id, entry.split) != entry.split for entry in written):
        notes.append(f"{moved:,} images moved to another split since the previous dataset.")
    skipped = [
        {"path": entry.path, "outcome": outcome, "reason": entry.reason}
        for outcome in ("rejected", "duplicate")
        for entry in listing.entries
        if entry.outcome == outcome
    ]
    return {"notes": notes, "skipped": skipped[:_LISTED]}
