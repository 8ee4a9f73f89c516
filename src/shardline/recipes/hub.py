"""Downloads a model's files from the Hugging Face hub into this machine's cache.

A model for images and text keeps both towers in one file, of which the text tower is the larger
part. So each tower is fetched by its byte ranges, and only when a job needs it.
"""

import contextlib
import itertools
import json
import os
import shutil
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from shardline import storage
from shardline.base import progress
from shardline.recipes import transformers
from shardline.settings import catalog

Tower = Literal["vision", "text"]
Read = Callable[[int, int], Iterator[bytes]]
"""Yields, in chunks, the bytes of a file from one offset up to another."""

_WEIGHTS = "model.safetensors"
_CHUNK = 1 << 20

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The client reads it when it is imported.


def cache_folder(*names: str) -> Path:
    """Returns a folder for Shardline's own files in the hub's cache, which `HF_HOME` places."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "shardline", *names)


def download(
    repository: str, tower: Tower = "vision", revision: str | None = None
) -> tuple[str, list[Path]]:
    """Returns a commit, and its files that this tower needs, which all lie in one folder.

    The commit is `revision`, or the one that the catalogue pins, or else the newest. Only files
    that this kind of model has are asked for, since offline the hub's cache cannot tell an absent
    file from one that was never fetched.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    built_in = catalog.published_at(f"hf://{repository}")
    revision = revision or (built_in.revision if built_in else None)
    files = [Path(hf_hub_download(repository, "config.json", revision=revision))]
    commit, config = files[0].parent.name, json.loads(files[0].read_bytes())
    required, optional = _WEIGHTS, ["preprocessor_config.json"]
    if tower == "text":
        is_first_siglip = config.get("text_config", {}).get("vocab_size", 32_000) == 32_000
        optional = ["spiece.model" if is_first_siglip else "tokenizer.model"]
    elif "registered_name" in config:
        required, optional = "model.weights.h5", ["image_converter.json", "metadata.json"]
    elif "pretrained_cfg" in config:  # A timm config includes the preprocessing.
        optional = []
    for name in optional:
        try:
            files.append(Path(hf_hub_download(repository, name, revision=commit)))
        except errors.EntryNotFoundError as error:  # It is also raised offline, and in an outage.
            is_known_absent = try_to_load_from_cache(repository, name, revision=commit) is not None
            # A built-in model's preprocessing is built in too, so offline it can do without.
            can_do_without = http_status(error) is None and built_in is not None
            if tower == "text" or not (
                http_status(error) == 404 or is_known_absent or can_do_without
            ):
                raise
    if not ("vision_config" in config and transformers.image_tower(config)):
        return commit, [*files, Path(hf_hub_download(repository, required, revision=commit))]
    folder = cache_folder(repository.replace("/", "--"), commit, tower)
    if not (folder / _WEIGHTS).exists():
        with storage.staging(str(folder)) as scratch:
            _download_tower(repository, commit, tower, scratch / _WEIGHTS)
            storage.publish(scratch / _WEIGHTS, str(folder / _WEIGHTS))
    for file in files:
        if not (folder / file.name).exists():
            storage.write(str(folder / file.name), file.read_bytes())
    return commit, [folder / name for name in (_WEIGHTS, *(file.name for file in files))]


class _NoRanges(Exception):
    """The server, such as a simple mirror, sends whole files only."""


def _download_tower(repository: str, commit: str, tower: Tower, target: Path) -> None:
    from huggingface_hub import hf_hub_download, hf_hub_url, try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(repository, _WEIGHTS, revision=commit), str):
        with contextlib.suppress(_NoRanges):
            url = hf_hub_url(repository, _WEIGHTS, revision=commit)
            return _copy_tensors(partial(_read_url, url), f"{tower}_model.", target)
    whole = hf_hub_download(repository, _WEIGHTS, revision=commit)
    return _copy_tensors(partial(_read_file, whole), f"{tower}_model.", target)


def _read_url(url: str, start: int, end: int) -> Iterator[bytes]:
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_stream_backoff,
    )

    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    with http_stream_backoff("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        if response.status_code != 206:
            raise _NoRanges
        yield from response.iter_bytes(_CHUNK)


def _read_file(path: str, start: int, end: int) -> Iterator[bytes]:
    return (storage.read(path, at, min(_CHUNK, end - at)) for at in range(start, end, _CHUNK))


def _copy_tensors(read: Read, prefix: str, target: Path) -> None:
    """Writes a safetensors file with those of another's tensors whose names have this prefix."""
    (length,) = struct.unpack("<Q", b"".join(read(0, 8)))
    listed = json.loads(b"".join(read(8, 8 + length))).items()
    wanted = sorted((info["data_offsets"], n, info) for n, info in listed if n.startswith(prefix))
    header: dict[str, Any] = {}
    spans: list[list[int]] = []
    size = 0
    for (start, end), name, info in wanted:
        header[name] = info | {"data_offsets": [size, size := size + end - start]}
        if spans and spans[-1][1] == start:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # The format aligns the data.
    chunks = (read(8 + length + start, 8 + length + end) for start, end in spans)
    with open(target, "wb") as file, progress.Bar("Download", size // _CHUNK, "MB") as bar:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for chunk in itertools.chain.from_iterable(chunks):
            file.write(chunk)
            bar.advance(len(chunk) // _CHUNK)
        if file.tell() != 8 + len(encoded) + size:
            raise OSError("the download was cut short")


def copy_to(folder: Path, repository: str, revision: str | None) -> str:
    """Copies the files of a model's image tower into a folder, and returns their commit."""
    commit, files = download(repository, revision=revision)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    return commit


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status of the response that caused an error, if there was one."""
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)
