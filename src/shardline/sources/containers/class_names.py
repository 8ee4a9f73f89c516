"""The text file that names the numbered classes of a container."""

import posixpath
import re
from dataclasses import dataclass, field

from shardline import storage
from shardline.errors import InputError
from shardline.sources import filenames, text


@dataclass
class ClassNames:
    """For the containers below `base`. It looks beside each, and then in `base`."""

    base: str
    file_names: tuple[str, ...]
    _by_folder: dict[str, tuple[str, dict[str, str]]] = field(default_factory=dict)

    def name(self, number: str, example: str) -> str:
        """The number itself if there is no such file. `example` starts with its file's path."""
        folder = posixpath.dirname(storage.join(self.base, example))
        file, names = self._in(folder) if self._in(folder)[1] else self._in(self.base)
        if names and number not in names:
            raise InputError(
                f"{example} has label {number}, and {file} names {len(names)} classes. "
                "If labels start at 1, write its lines as `1:name`."
            )
        return names.get(number, number)

    def _in(self, folder: str) -> tuple[str, dict[str, str]]:
        if folder not in self._by_folder:
            paths = (storage.join(folder, name) for name in self.file_names)
            path = next(filter(storage.exists, paths), "")
            self._by_folder[folder] = posixpath.basename(path), _read(path) if path else {}
        return self._by_folder[folder]


def _read(path: str) -> dict[str, str]:
    """From lines of `name`, counted from 0, or of `number:name`."""
    content, _ = text.decode(storage.read(path), path)
    lines = [filenames.class_name(line.strip()) for line in content.strip().splitlines()]
    numbered = [re.fullmatch(r"(\d+)\s*:\s*(.+)", line) for line in lines if line]
    if all(numbered):
        return {str(int(match[1])): match[2] for match in numbered if match}
    if "" in lines:
        raise InputError(f"{path} has an empty line between names, so their numbers are unclear.")
    return {str(number): line for number, line in enumerate(lines)}
