"""The Hugging Face hub's file routes, after the headers that huggingface_hub reads."""

import hashlib
import re

from tests.fakes.server import Reply, Server


class Hub(Server):
    """Its main branch moves with each request.

    `files` are those of every repository, except the ones that `by_owner` has.
    """

    def __init__(self, files):
        super().__init__()
        self.files, self.by_owner, self.takes_ranges = files, {}, True
        self.sent_whole = set()

    def answer(self, request):
        if not (match := re.fullmatch(r"/(.+?)/.+/resolve/(.+?)/(.+)", request.path)):
            return Reply(404)
        owner, revision, name = match.groups()
        files = self.by_owner.get(owner, self.files)
        commit = f"{len(self.requests):040x}" if revision == "main" else revision
        if owner == "nobody" or files is None:
            return Reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if name not in files and owner == "mirrored":  # A mirror may pass on no headers.
            return Reply(404)
        if name not in files:
            return Reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body, status = files[name], 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        wanted = {key.lower(): value for key, value in request.headers.items()}.get("range", "")
        if self.takes_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", wanted)):
            headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(body)}"
            body, status = body[int(span[1]) : int(span[2]) + 1], 206
        elif request.method == "GET":
            self.sent_whole.add(name)
        return Reply(status, body, headers | {"Content-Length": len(body)})
