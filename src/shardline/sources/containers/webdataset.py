"""WebDataset: tar files in which each image has its label in a member of the same name."""

import contextlib
import io
import itertools
import json
import posixpath
import tarfile

from shardline import storage
from shardline.sources import filenames
from shardline.sources.containers import archives, described
from shardline.sources.containers.class_names import ClassNames
from shardline.sources.containers.packs import Contents, Member
from shardline.sources.found import Found, Source

_ENDINGS = (".tar", ".tar.gz", ".tgz")
_SNIFFED_BYTES, _SNIFFED_FILES = 4 << 20, 4


def read(source: Source) -> Found | None:
    """Takes tar files whose first samples have a label beside them."""
    files = described.outnumbering_images(source, _ENDINGS)
    sample = files[:: max(1, len(files) // _SNIFFED_FILES)]
    if not any(_has_samples(storage.join(source.base, file.name)) for file in sample):
        return None
    names = ClassNames(source.base, ("classnames.txt", "classes.txt", "labels.txt"))

    def class_name(label: str, container: str) -> str:
        return names.name(label, container) if label.isdigit() else label

    return described.read(source, _ENDINGS, _contents, "WebDataset", class_name)


def _key(name: str) -> str:
    """A sample's members share their path up to the first dot of the name."""
    return posixpath.join(posixpath.dirname(name), posixpath.basename(name).partition(".")[0])


def _describes(name: str) -> bool:
    return name.lower().endswith((".cls", ".json"))


def _has_samples(path: str) -> bool:
    names, start = [], io.BytesIO(storage.read(path, 0, _SNIFFED_BYTES))
    with (
        contextlib.suppress(*archives.DAMAGE, OSError),
        tarfile.open(fileobj=start, mode="r|*") as tar,
    ):
        for member in itertools.islice(tar, 50):
            names.append(posixpath.normpath(member.name))
    images = {_key(name) for name in names if filenames.named_as_image(name)}
    # In class folders, JSON beside an image is a camera's or a tool's, and the folders are right.
    beside = (n for n in names if n.endswith(".cls") or (n.endswith(".json") and "/" not in n))
    return any(_key(name) in images for name in beside)


def _contents(path: str, file: storage.FileInfo) -> Contents:
    members = (
        m for m in archives.contents(path, file, _describes) if not filenames.is_hidden(m[0].name)
    )
    for key, sample in itertools.groupby(members, lambda pair: _key(pair[0].name)):
        cells: dict[str, object] = {}
        images, problem = [], ""
        for member, data in sample:
            if not _describes(member.name):
                images += [(member, data)] if data is not None or member.problem else []
                continue
            try:
                said = (data or b"").decode().strip()
                is_class = member.name.lower().endswith(".cls")
                cells |= (
                    {"label": None if said == "-1" else said}
                    if is_class
                    else dict(json.loads(said))
                )
            except (ValueError, TypeError):
                problem = f"{member.name} cannot be read"
        if images or cells:
            member, data = images[0] if images else (Member(key, problem="it has no image"), None)
            yield member._replace(problem=member.problem or problem, cells=json.dumps(cells)), data
