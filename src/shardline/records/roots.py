"""The marker file that identifies a root, and the root's file permissions.

A local root is never more readable than the images that go into it. Restricting a root restricts
its marker's permissions, and `storage` applies the same restriction to everything that is later
written below the marker. So every command, step and worker complies, and no process changes its
umask.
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
    """The file that tells people and `prune` that a folder is a root."""

    about: str = "Shardline keeps datasets, models and history in this folder."


def mark(root: str) -> None:
    """Writes the marker that makes a folder a root, unless it exists."""
    if not storage.exists(storage.join(root, MARKER_FILE)):
        with contextlib.suppress(FileExistsError):
            store.write(root, MARKER_FILE, Marker(), new=True)


def require(root: str) -> None:
    """Raises InputError if Shardline has never written to this folder."""
    if not storage.exists(storage.join(root, MARKER_FILE)) and not _has_our_records(root):
        raise InputError(
            f"{root} is not a Shardline root. Give --root the folder that `shardline run` or "
            "`shardline shard` wrote to."
        )


def _has_our_records(root: str) -> bool:
    """Returns whether a folder has Shardline's records, which identify a root without a marker."""
    for id in storage.children(storage.join(root, "runs")):
        with contextlib.suppress(DamagedError, InputError):
            return bool(store.read(root, f"runs/{id}/run.json", RunRequest))
    with contextlib.suppress(DamagedError, InputError):
        return bool(logs.datasets(root).read(1))
    return False


def match_privacy_of_source(root: str, source: str) -> None:
    """Calls `match_privacy` for a source that has not been listed yet, and may not exist."""
    if os.path.exists(source):
        match_privacy(root, [source])


def match_privacy(root: str, paths: Iterable[str]) -> None:
    """Denies the root to its group, or to others, if they cannot read one of these paths."""
    if storage.is_remote(root):
        return
    access, closed = _Access(root), 0
    for path in paths:
        if not storage.is_remote(path):
            closed |= access.closed(path)
    if not closed:
        return
    try:
        _restrict_root(root, closed)
    except PermissionError as error:
        raise InputError(
            f"The images are private, and {error.filename} cannot be made so: {error.strerror}. "
            "Give --root a folder of your own."
        ) from None


class _Access:
    """Works out who cannot read a path, as umask bits for the root's group and for others."""

    def __init__(self, root: str) -> None:
        real = Path(os.path.realpath(root))
        self._shared = [str(folder) for folder in (real, *real.parents)]
        """The root and its ancestors. Anyone whom they block is blocked from the root already."""
        nearest = os.stat(next(filter(os.path.exists, self._shared)))
        self._group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()
        self._denied_by_folder = functools.cache(self._denied_by_ancestors)

    def closed(self, path: str) -> int:
        """Returns the bits denied by the path, its link target, or the folders above either."""
        closed = self._denied_by_mode(path, _READ) | self._denied_by_folder(os.path.dirname(path))
        if os.path.islink(path):
            closed |= self._denied_by_folder(os.path.dirname(os.path.realpath(path)))
        return closed | self._denied_by_mode(path, _ENTER) if os.path.isdir(path) else closed

    def _denied_by_ancestors(self, folder: str) -> int:
        real = os.path.realpath(folder)
        if real in self._shared:
            return 0
        needed = _READ if os.path.isfile(real) else _ENTER  # A file here is a container.
        return self._denied_by_mode(real, needed) | self._denied_by_folder(os.path.dirname(real))

    def _denied_by_mode(self, path: str, permission: int) -> int:
        try:
            status = os.stat(path)
        except (OSError, ValueError):  # What we cannot read does not get into the root.
            return 0
        others_may = status.st_mode & permission
        group_may = status.st_mode & permission << 3
        if status.st_gid != self._group:  # A member of the root's group may be in either class.
            group_may = group_may and others_may
        return (0 if group_may else stat.S_IRWXG) | (0 if others_may else stat.S_IRWXO)


def _restrict_root(root: str, closed: int) -> None:
    mark(root)
    if _tighten(os.path.join(root, MARKER_FILE), closed):
        whom = "other users" if closed & stat.S_IRWXO else "its group"
        progress.say(f"The images are private, so {root} is now closed to {whom}.")
    for area in layout.AREAS:
        if os.path.isdir(folder := os.path.join(root, area)) and _tighten(folder, closed):
            _tighten_contents(root, area, closed)
    if set(os.listdir(root)) <= {MARKER_FILE, *layout.AREAS}:
        with contextlib.suppress(PermissionError):  # Another user may own a volume's top folder.
            _tighten(root, closed)


def _tighten_contents(root: str, area: str, closed: int) -> None:
    """Restricts Shardline's files in an area, and all of its subfolders.

    The area's own permissions already hide them, but would not protect a copy of a part of it.
    """
    for parent, folders, files in os.walk(os.path.join(root, area)):
        if area in layout.PRUNABLE:
            files = [f for f in files if layout.unit_of(f"{os.path.relpath(parent, root)}/{f}")]
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if not os.path.islink(path):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    is_shared = area in ("weights", "backbones") and os.stat(path).st_nlink > 1
                    if os.path.isdir(path) or not is_shared:  # A published backbone is no secret.
                        _tighten(path, closed)


def _tighten(path: str, closed: int) -> bool:
    """Removes the permission bits `closed` from a path. Returns whether it had any of them."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & closed:
        os.chmod(path, mode & ~closed)
    return bool(mode & closed)
