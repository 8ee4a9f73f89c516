"""The marker that tells a root from any other folder, and says how private the root is.

A local root is no more open than the images that go into it. Closing a root closes its marker, and
`storage` closes whatever is later written below a marker as far as that is. So every command, step
and worker follows, and no process changes its umask.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from shardline import storage
from shardline.base import progress
from shardline.base.errors import DamagedError, InputError
from shardline.records import layout, logs, store
from shardline.records.base import Stored
from shardline.records.runs import RunRequest

MARKER_FILE = storage.ROOT_MARKER
_READ, _ENTER = stat.S_IROTH, stat.S_IXOTH


class Marker(Stored):
    """Says to people and to `prune` that a folder is a root."""

    about: str = "Shardline keeps datasets, models and history in this folder."


def mark(root: str) -> None:
    """Makes a folder a root, if it is not one yet."""
    if not storage.exists(storage.join(root, MARKER_FILE)):
        with contextlib.suppress(FileExistsError):
            store.write(root, MARKER_FILE, Marker(), new=True)


def require(root: str) -> None:
    """Refuses a folder that Shardline has never written to."""
    if not storage.exists(storage.join(root, MARKER_FILE)) and not _has_our_records(root):
        raise InputError(
            f"{root} is not a Shardline root. Give --root the folder that `shardline run` or "
            "`shardline shard` wrote to."
        )


def _has_our_records(root: str) -> bool:
    """For a root that has no marker."""
    for id in storage.children(storage.join(root, "runs")):
        with contextlib.suppress(DamagedError, InputError):
            return bool(store.read(root, f"runs/{id}/run.json", RunRequest))
    with contextlib.suppress(DamagedError, InputError):
        return bool(logs.datasets(root).read(1))
    return False


def match_privacy_of_source(root: str, source: str) -> None:
    """`match_privacy`, for a source that has not been listed yet, and may not be there."""
    if os.path.exists(source):
        match_privacy(root, [source])


def match_privacy(root: str, paths: Iterable[str]) -> None:
    """Closes the root to its group, or to others, if they cannot read one of these paths."""
    if storage.is_remote(root):
        return
    access, closed = _Access(root), 0
    for path in paths:
        if not storage.is_remote(path):
            closed |= access.closed(path)
    if not closed:
        return
    try:
        _close(root, closed)
    except PermissionError as error:
        raise InputError(
            f"The images are private, and {error.filename} cannot be made so: {error.strerror}. "
            "Give --root a folder of your own."
        ) from None


class _Access:
    """Who cannot read a path: the bits of the root's group and of others, as in a umask."""

    def __init__(self, root: str) -> None:
        real = Path(os.path.realpath(root))
        self._shared = [str(folder) for folder in (real, *real.parents)]
        """Whoever these keep from the images, they keep from the root too."""
        nearest = os.stat(next(filter(os.path.exists, self._shared)))
        self._group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()
        self._closed_folder = functools.cache(self._on_the_way_into)

    def closed(self, path: str) -> int:
        """By the path itself, by what it links to, and by the folders above both."""
        closed = self._lacking(path, _READ) | self._closed_folder(os.path.dirname(path))
        if os.path.islink(path):
            closed |= self._closed_folder(os.path.dirname(os.path.realpath(path)))
        return closed | self._lacking(path, _ENTER) if os.path.isdir(path) else closed

    def _on_the_way_into(self, folder: str) -> int:
        real = os.path.realpath(folder)
        if real in self._shared:
            return 0
        needed = _READ if os.path.isfile(real) else _ENTER  # A file here is a container.
        return self._lacking(real, needed) | self._closed_folder(os.path.dirname(real))

    def _lacking(self, path: str, permission: int) -> int:
        try:
            status = os.stat(path)
        except (OSError, ValueError):  # What we cannot read does not get into the root.
            return 0
        others_may = status.st_mode & permission
        group_may = status.st_mode & permission << 3
        if status.st_gid != self._group:  # A member of the root's group may be in either class.
            group_may = group_may and others_may
        return (0 if group_may else stat.S_IRWXG) | (0 if others_may else stat.S_IRWXO)


def _close(root: str, closed: int) -> None:
    mark(root)
    if _tighten(os.path.join(root, MARKER_FILE), closed):
        whom = "other users" if closed & stat.S_IRWXO else "its group"
        progress.say(f"The images are private, so {root} is now closed to {whom}.")
    for area in layout.AREAS:
        if os.path.isdir(folder := os.path.join(root, area)) and _tighten(folder, closed):
            _tighten_contents(root, area, closed)
    if set(os.listdir(root)) <= {MARKER_FILE, *layout.AREAS}:
        with contextlib.suppress(PermissionError):  # A volume's top folder may be another's.
            _tighten(root, closed)


def _tighten_contents(root: str, area: str, closed: int) -> None:
    """The area hides them already. This holds for a copy of a part of it, too."""
    for parent, folders, files in os.walk(os.path.join(root, area)):
        if area in layout.PRUNABLE:
            files = [f for f in files if layout.unit_of(f"{os.path.relpath(parent, root)}/{f}")]
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if not os.path.islink(path):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    _tighten(path, closed)


def _tighten(path: str, closed: int) -> bool:
    """Whether it was more open."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & closed:
        os.chmod(path, mode & ~closed)
    return bool(mode & closed)
