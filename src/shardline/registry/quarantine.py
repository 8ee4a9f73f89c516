"""One piece of damage, and the place that damaged files are moved to."""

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
    """The folder `damaged/TIME`, in which files keep their paths. Nothing ever deletes from it."""

    root: str
    folder: str = field(default_factory=lambda: f"damaged/{journal.new_id()}")
    is_used: bool = False

    def take(self, *files: str) -> None:
        """Moves those of these files that are there."""
        for file in files:
            if storage.exists(path := storage.join(self.root, file)):
                target = storage.join(self.root, self.folder, file)
                while storage.exists(target):
                    target += ".again"
                storage.move(path, target)
                self.is_used = True
        layout.remove_empty_folders(self.root, files)

    def take_unit(self, folder: str) -> None:
        """Moves our files of a model, a dataset or a listing."""
        self.take(*(file.name for file in layout.own_files(self.root, folder, through_links=True)))

    def restore_from_backup(self, file: str, kind: type[Stored]) -> bool:
        """Sets a record aside for its spare copy, if that is whole and differs."""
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
    """Damage, and a function that repairs it and says in a sentence what it did."""

    damage: Damage
    repair: Callable[[Quarantine], str]


FROM_BACKUP = "Restored from its spare copy."


def check(
    read: Callable[[], object], repair: Callable[[Quarantine], str], used_by: Sequence[str] = ()
) -> Iterable[Finding]:
    """The finding, if `read` raises DamagedError."""
    try:
        read()
    except DamagedError as error:
        damage = Damage(path=error.file, problem=error.problem, used_by=list(used_by))
        return [Finding(damage, repair)]
    return []


def setting_aside(consequence: str, *files: str) -> Callable[[Quarantine], str]:
    """The repair for files that the next run makes again, or can do without."""

    def repair(quarantine: Quarantine) -> str:
        quarantine.take(*files)
        return f"Set aside; {consequence}."

    return repair
