"""Whether the source can be read, and the root written as safely as a run needs."""

import secrets
from collections.abc import Iterator

from shardline import storage
from shardline.doctor import check
from shardline.doctor.check import Check
from shardline.pipelines.request import Request
from shardline.sources import reading

_FIX = "Check its address and your credentials; the bucket must exist."


def from_here(request: Request) -> Iterator[Check]:
    """With the user's credentials. One small file is written to the root, and deleted."""
    if not request.source:
        yield check.unchecked("source", "None was given.", "Give it as the argument.")
    elif storage.is_remote(request.source):
        yield _source(request)
    if storage.is_remote(request.root):
        yield _root(request.root)


def _source(request: Request) -> Check:
    try:
        if reading.places(request.source, request.settings.data):
            return check.ok("source", f"{request.source} is there.")
    except OSError as error:
        return check.failed("source", f"{request.source}: {error.strerror}.", _FIX)
    return check.failed("source", f"There is nothing at {request.source}.", _FIX)


def _root(root: str) -> Check:
    probe = storage.join(root, "work", secrets.token_hex(8), "0.json")
    try:
        try:
            storage.create(probe, b"{}")
        finally:
            storage.delete(probe)
    except OSError as error:
        return check.failed("root", f"{root}: {error.strerror}.", _FIX)
    return check.ok("root", f"{root} can be written.")
