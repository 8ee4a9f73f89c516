"""Findings of damage, and the quarantine folder that repairs move damaged files to."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.records import layout, store
from shardline.records.answers import Damage
from shardline.records.base import Stored
from shardline.registry import journal


@dataclass
class Quarantine:
    """The folder `damaged/TIME`, where files keep their relative paths and are never deleted."""

    root: str
    folder: str = field(default_factory=lambda: f"damaged/{journal.new_id()}")
    is_used: bool = False

    def take(self, *files: str) -> None:
        """Moves these root-relative files into quarantine, skipping any that do not exist."""
        for file in files:
            if storage.exists(path := storage.join(self.root, file)):
                target = storage.join(self.root, self.folder, file)
                while storage.exists(target):
                    target += ".again"
                storage.move(path, target)
                self.is_used = True
        layout.remove_empty_folders(self.root, files)

    def take_unit(self, folder: str) -> None:
        """Moves Shardline's files of one model, dataset or listing into quarantine."""
        self.take(*(file.name for file in layout.own_files(self.root, folder, through_links=True)))

    def restore_from_backup(self, file: str, kind: type[Stored]) -> bool:
        """Replaces a record with its backup copy, if that is intact and differs.

        The old file goes into quarantine. Returns whether the record was restored.
        """
        path = storage.join(self.root, file)
        with contextlib.suppress(DamagedError):
            store.read(self.root, store.backup_of(file), kind)
            data = storage.read(storage.join(self.root, store.backup_of(file)))
            if not storage.exists(path) or storage.read(path) != data:
                self.take(file)
                storage.write(path, data)
                return True
        return False


@dataclass(frozen=True)
class Finding:
    """A damaged file, and a function that repairs it and returns a sentence on what it did."""

    damage: Damage
    repair: Callable[[Quarantine], str]


FROM_BACKUP = "Restored from its backup copy."


def check(
    read: Callable[[], object], repair: Callable[[Quarantine], str], used_by: Sequence[str] = ()
) -> Iterable[Finding]:
    """Calls `read`, and returns one finding if it raises DamagedError, otherwise none."""
    try:
        read()
    except DamagedError as error:
        damage = Damage(path=error.file, problem=error.problem, used_by=list(used_by))
        return [Finding(damage, repair)]
    return []


def setting_aside(consequence: str, *files: str) -> Callable[[Quarantine], str]:
    """Returns a repair that quarantines files which the next run rebuilds or does not need."""

    def repair(quarantine: Quarantine) -> str:
        quarantine.take(*files)
        return f"Set aside; {consequence}."

    return repair
