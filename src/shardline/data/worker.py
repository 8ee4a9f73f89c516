"""The work of the Beam job: one task writes one shard. Only paths travel; pixels stay here."""

from dataclasses import dataclass

from shardline import machine, progress, storage
from shardline.data import images, records, shards
from shardline.data.entry import Entry, locate, read_original
from shardline.data.plan import Stored
from shardline.data.preprocessing import Preprocessing
from shardline.data.shards import Line
from shardline.storage import documents, tables

BAR = "Shard"
CHECK_ONLY = -1
"""The class number of an image that is decoded for a verdict, and not stored."""


@dataclass(slots=True)
class Order:
    """One image of a task. With a `shard` it is copied from there, and otherwise decoded."""

    id: str
    path: str
    label: str
    number: int
    split: str
    location: bytes
    shard: str
    offset: int
    size: int
    width: int
    height: int
    phash: int


def order(image: Entry, number: int, stored: Stored | None) -> Order:
    where = (stored.shard, stored.offset, stored.size) if stored else ("", image.offset, image.size)
    known = (image.width, image.height, image.phash)
    return Order(
        image.id, image.path, image.label, number, image.split, image.location, *where, *known
    )


@dataclass(frozen=True)
class Job:
    root: str
    base: str
    preprocessing: Preprocessing
    folder: str
    """Holds each task's orders, and its result."""
    tasks: int
    images: int
    bytes: int = 0
    threads: int = 0
    """Per task; 0 uses every core of the worker."""

    def orders_path(self, task: int) -> str:
        return storage.join(self.folder, f"{task}.parquet")

    def result_path(self, task: int) -> str:
        return storage.join(self.folder, f"{task}.json")


def run_task(task: int, job: Job) -> None:
    orders = list(tables.read(job.orders_path(task), Order))
    unavailable: dict[str, str] = {}

    def fetch(order: Order) -> bytes | None:
        if order.shard:
            return storage.read(storage.join(job.root, order.shard), order.offset, order.size)
        try:
            return read_original(_original(order), job.base, job.root)
        except ConnectionError:  # An outage says nothing about the file.
            raise
        except OSError as error:
            # Kept out of the receipt: it is no verdict on the content, so the next job tries again.
            unavailable[order.id] = str(error.strerror)
            return None

    def convert(order: Order, data: bytes | None) -> tuple[Line, bytes | None] | None:
        return None if data is None else _convert(order, data, job.preprocessing)

    threads = job.threads or machine.cores()
    if storage.is_remote(job.root) or storage.is_remote(locate(_original(orders[0]), job.base, "")):
        fetched = zip(
            orders, machine.in_threads(fetch, orders, machine.REMOTE_THREADS), strict=True
        )
        results = machine.in_threads(lambda pair: convert(*pair), fetched, threads)
    else:
        typical = sum(order.size for order in orders) // len(orders)
        chunk = max(1, min(64, 500_000 // (typical + 1)))
        results = machine.in_chunks(lambda o: convert(o, fetch(o)), orders, threads, chunk)

    with progress.Bar(BAR) as bar:
        path, _ = shards.write(job.root, job.preprocessing, filter(None, bar.track(results)))
    decoded = sum(not order.shard for order in orders) - len(unavailable)
    documents.write(
        job.result_path(task), {"shard": path, "decoded": decoded, "unavailable": unavailable}
    )


def _original(order: Order) -> Entry:
    return Entry(
        order.path, order.id, size=order.size, location=order.location, offset=order.offset
    )


def _convert(order: Order, data: bytes, preprocessing: Preprocessing) -> tuple[Line, bytes | None]:
    line = Line(order.id, order.path, order.label, order.number, order.split)
    if order.shard:
        encoded, format, height, width, *_ = records.parse_framed(data)
        line.width, line.height, line.phash = order.width, order.height, order.phash
    else:
        try:
            prepared = images.prepare(data, preprocessing)
        except images.UnreadableImage as error:
            line.problem = str(error)
            return line, None
        encoded, format, width, height, line.width, line.height, line.phash = prepared
    if order.number == CHECK_ONLY:
        return line, None
    # As the feed caches it, which enlarges an image that is smaller than the model's input.
    line.pixels = round(width * height * max(1, preprocessing.image_size / min(width, height)) ** 2)
    record = records.Record(
        encoded, format, height, width, order.number, order.label, order.path, order.id
    )
    return line, records.serialize(record)
