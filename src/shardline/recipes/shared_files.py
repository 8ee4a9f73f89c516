"""Lets the roots on one machine share the bytes of published backbones, through hard links.

Each root has ordinary files, so it stands alone when it is copied, or when the cache is deleted.
"""

import contextlib
import filecmp
import os
import secrets
from pathlib import Path

from shardline import storage
from shardline.recipes import hub


def share(staged: Path) -> None:
    """Makes each file of a staging folder a link to this machine's one copy of those bytes.

    The file stays as it is where that cannot be done, as on another file system.
    """
    folder = hub.cache_folder("shared")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for unused in (file for file in folder.iterdir() if file.stat().st_nlink == 1):
            unused.unlink()
        for file in [file for file in staged.iterdir() if file.is_file()]:
            shared = folder / f"{file.stat().st_size}-{storage.crc32c(str(file)):08x}"
            is_usable = shared.exists() and filecmp.cmp(shared, file, shallow=False)
            source, target = (shared, file) if is_usable else (file, shared)
            os.link(source, link := target.with_name(f".staging-{secrets.token_hex(8)}"))
            os.replace(link, target)
