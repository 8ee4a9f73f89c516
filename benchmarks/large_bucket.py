"""A loopback bucket that only lists, quickly enough to hold a million objects."""

import base64
import bisect
import hashlib
import json
import time

from tests.fakes.server import Reply, Request, Server, error

_PAGE = 1000
_AFTER_ALL = "\U0010ffff"


class LargeBucket(Server):
    """It follows `objects.list` of Cloud Storage's JSON API, with its offsets and delimiter."""

    def __init__(self, names: list[str], latency: float) -> None:
        super().__init__()
        self.names, self.latency = sorted(names), latency
        self.items = list(map(_item, self.names))

    def answer(self, request: Request) -> Reply:
        time.sleep(self.latency)
        if not request.path.endswith("/o"):
            return error(404, "No such object")
        query, names = request.query, self.names
        prefix = query.get("prefix", "")
        at = bisect.bisect_left(names, max(prefix, query.get("startOffset", "")))
        at = int(query.get("pageToken", at))
        end = bisect.bisect_left(
            names, min(prefix + _AFTER_ALL, query.get("endOffset", _AFTER_ALL))
        )
        size, items, folders = min(_PAGE, int(query.get("maxResults", _PAGE))), [], []
        if "delimiter" not in query:
            items, at = self.items[at : min(end, at + size)], at + size
        while at < end and len(items) + len(folders) < size:
            folder, slash, _ = names[at].removeprefix(prefix).partition("/")
            if slash:
                folders.append(f"{prefix}{folder}/")
                at = bisect.bisect_left(names, folders[-1] + _AFTER_ALL)
            else:
                items.append(self.items[at])
                at += 1
        rest = json.dumps({"prefixes": folders} | ({"nextPageToken": str(at)} if at < end else {}))
        body = f'{{"items": [{",".join(items)}], {rest[1:]}'
        return Reply(200, body.encode(), {"Content-Type": "application/json"})


def _item(name: str) -> str:
    md5 = base64.b64encode(hashlib.md5(name.encode()).digest()).decode()
    facts = {"size": "110000", "generation": "1766620800000000", "md5Hash": md5}
    return json.dumps({"name": name, **facts, "updated": "2025-12-25T00:00:00.000Z"})
