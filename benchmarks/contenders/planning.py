"""From so many listed files to a finished plan, as scan and shard go: python -m ... ROOT COUNT"""

import hashlib
import json
import resource
import sys

from shardline import storage
from shardline.datasets import build
from shardline.datasets import listing as listings
from shardline.settings import Settings
from shardline.sources import folders
from shardline.sources.found import Files, Source
from shardline.table import images as distinct


def listed(count: int):
    """As a bucket lists a thousand class folders. One file in a thousand is a copy."""
    for number in range(count):
        md5 = hashlib.md5(b"%d" % (number - (number % 1000 == 1))).hexdigest()
        name = f"n{number * 1000 // count:08}/IMG_{number:012}.jpg"
        yield storage.FileInfo(name, 50_000 + number % 99_999, 0.0, "1", md5)


def scan(root: str, count: int, settings: Settings) -> str:
    source = Source("photos", "photos", Files(listed(count)), None, root, settings.data)
    found = listings.from_found("photos", folders.read(source), root, settings.data)
    distinct.key(found.examples, found.images.usable_rows())
    return found.commit(root)


if __name__ == "__main__":
    root, count, settings = sys.argv[1], int(sys.argv[2]), Settings()
    loaded = listings.load(root, scan(root, count, settings))
    plan = build.plan_round(loaded, root, settings, None, build.Work()).plan
    assert sum(map(len, plan.to_write)) == count - count // 1000
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"shards": len(plan.to_write), "peak_bytes": peak}))
