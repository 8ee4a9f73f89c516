"""Builds a dataset from a listing, decoding only the images that no earlier job has."""

import collections
import secrets
from dataclasses import asdict, dataclass, field

from shardline import machine, progress, storage
from shardline.config import Settings
from shardline.data import dataset, plan, runners, worker
from shardline.data.dataset import Dataset
from shardline.data.entry import IN_ROOT, OUTCOMES, SPLITS, Entry
from shardline.data.listing import Listing, check_trainable, content_hash
from shardline.data.preprocessing import Preprocessing
from shardline.data.shrinkage import check_not_shrunk
from shardline.errors import InputError, ShardlineError
from shardline.storage import documents, tables


@dataclass
class Work:
    decoded: int = 0
    shards: list[str] = field(default_factory=list)
    dataflow: list[dict[str, str]] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)
    """Why each image that vanished or changed since the scan could not be read."""


def build(listing: Listing, root: str, settings: Settings) -> tuple[Dataset, Work]:
    """Returns the dataset, still to be committed. The listing's entries become its index."""
    preprocessing = Preprocessing.of(settings.data)
    images, conflicts = listing.distinct()
    previous = dataset.newest(root)
    earlier = [shard.path for shard in previous.shards()] if previous else []
    work = Work()
    classes = _classes([image for image in images.values() if image.id not in conflicts])

    # A round ends with shards whose class numbers are wrong if it finds that a whole class is
    # unreadable. The next round then corrects them by copying.
    for _ in range(6):
        numbers = {name: number for number, name in enumerate(classes)}
        inventory = plan.take_inventory(
            root, preprocessing, images, conflicts, numbers, work.shards[::-1] + earlier
        )
        problems = {**inventory.problems, **work.unavailable}
        wanted = [i for i in images.values() if i.id not in conflicts and not problems.get(i.id)]
        _check_rejected(listing, problems, settings)
        check_trainable(wanted, listing)
        if previous:
            check_not_shrunk(wanted, previous, settings.data)
        if classes != (classes := _classes(wanted)):
            continue
        tasks = plan.deal(wanted, inventory, preprocessing)
        # An unreadable file is reported as that, and not as a label conflict, so those are decoded.
        if unjudged := [images[id] for id in sorted(conflicts) if id not in problems]:
            tasks.append(unjudged)
        if not tasks:
            break
        folder = storage.join(root, "work", secrets.token_hex(8))
        count = sum(map(len, tasks))
        size = sum(image.size for members in tasks for image in members)
        job = worker.Job(root, listing.base, preprocessing, folder, len(tasks), count, size)
        for task, members in enumerate(tasks):
            orders = (
                worker.order(
                    image,
                    worker.CHECK_ONLY if image.id in conflicts else numbers[image.label],
                    inventory.stored.get(image.id),
                )
                for image in members
            )
            tables.write(job.orders_path(task), worker.Order, orders)
        progress.Bar(worker.BAR, count)
        _run(job, settings, work, is_top_up=bool(inventory.stored))
    else:
        raise ShardlineError(f"The shards in {root} keep changing. Is another job deleting them?")

    for shard, members in inventory.whole.items():
        for image in members:
            image.shard = shard.path
    _settle(listing.entries, images, conflicts, problems)
    listing.entries.sort(key=lambda entry: (entry.path, entry.row))
    outcomes = collections.Counter(entry.outcome for entry in listing.entries)
    per_class = collections.Counter((image.split, image.label) for image in wanted)
    manifest = {
        "classes": classes,
        "preprocessing": asdict(preprocessing),
        "source": listing.source,
        "base": listing.base,
        "content": content_hash(wanted),
        "unpacked": sorted(
            location.removeprefix(IN_ROOT).decode()
            for location in {image.location for image in wanted}
            if location.startswith(IN_ROOT)
        ),
        "counts": {"found": len(listing.entries), **{name: outcomes[name] for name in OUTCOMES}},
        "class_counts": {split: [per_class[split, name] for name in classes] for split in SPLITS},
        "pixels": {
            split: sum(inventory.pixels[s.path] for s in inventory.whole if s.split == split)
            for split in SPLITS
        },
    }
    return dataset.stage(root, manifest, list(inventory.whole), listing.entries), work


def _classes(images: list[Entry]) -> list[str]:
    return sorted({image.label for image in images})


def _run(job: worker.Job, settings: Settings, work: Work, is_top_up: bool) -> None:
    try:
        work.dataflow += runners.run(job, settings, is_top_up)
        paths = map(job.result_path, range(job.tasks))
        for result in machine.in_threads(documents.read, paths, 8):
            work.decoded += result["decoded"]
            work.shards.append(result["shard"])
            work.unavailable |= result["unavailable"]
    finally:
        storage.delete_folder(job.folder)


def _check_rejected(listing: Listing, problems: dict[str, str], settings: Settings) -> None:
    files = [entry for entry in listing.entries if entry.outcome != "ignored"]
    bad = [entry for entry in files if entry.outcome or problems.get(entry.id)]
    if len(bad) > settings.data.max_rejected * len(files):
        examples = "".join(f"\n  {e.path}: {e.reason or problems[e.id]}" for e in bad[:5])
        raise InputError(
            f"{len(bad):,} of {len(files):,} images cannot be used, which is more than "
            f"data.max_rejected={settings.data.max_rejected}:{examples}\n"
            "Fix them, or raise that setting to go on without them."
        )


def _settle(
    entries: list[Entry], first: dict[str, Entry], conflicts: set[str], problems: dict[str, str]
) -> None:
    """Gives each image its outcome: unreadable before label conflict, and that before duplicate."""
    copies = collections.defaultdict(list)
    for entry in entries:
        if entry.id in conflicts and not entry.outcome:
            copies[entry.id].append(entry)
    for entry in entries:
        if entry.outcome:
            continue
        if problem := problems.get(entry.id):
            entry.settle("rejected", f"unreadable: {problem}")
        elif entry.id in conflicts:
            other = next(copy for copy in copies[entry.id] if copy.label != entry.label)
            entry.settle("rejected", f"label conflict: same image as {other.path} ({other.label})")
        elif entry is not first[entry.id]:
            entry.settle("duplicate", f"same image as {first[entry.id].path}")
        else:
            entry.outcome = "written"
