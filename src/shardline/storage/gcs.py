"""Cloud Storage as a storage back end, through google-cloud-storage."""

import base64
import contextlib
import errno
import functools
import os
import secrets
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google.auth
import requests
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY

from shardline import machine
from shardline.storage.backend import FileInfo
from shardline.storage.local import LocalBackend

# Every write is safe to repeat: it is create-only, or stores the same bytes again.
_RETRY = DEFAULT_RETRY.with_delay(initial=0.2, maximum=20).with_timeout(
    float(os.environ.get("SHARDLINE_RETRY_SECONDS", "180"))
)
_FIELDS = "items(name,size,updated,generation,md5Hash,contentEncoding),prefixes,nextPageToken"
_lock = threading.Lock()


def backend() -> "_GcsBackend":
    """The process's one client, made on first use."""
    with _lock:
        return _backend(os.environ.get("STORAGE_EMULATOR_HOST"))


@functools.cache
def _backend(emulator: str | None) -> "_GcsBackend":
    credentials: Any = AnonymousCredentials()  # Enough for a public bucket.
    if not emulator:
        with contextlib.suppress(auth_exceptions.DefaultCredentialsError):
            credentials, _ = google.auth.default(scopes=Client.SCOPE)
    return _GcsBackend(credentials)


class _GcsBackend:
    def __init__(self, credentials: Any) -> None:
        self._anonymous = isinstance(credentials, AnonymousCredentials)
        self._client = Client(project=None, credentials=credentials)
        pool = requests.adapters.HTTPAdapter(pool_maxsize=2 * machine.REMOTE_THREADS)
        for scheme in ("http://", "https://"):  # The default pool of 10 would keep reconnecting.
            self._client._http.mount(scheme, pool)

    def _blob(self, path: str) -> Any:
        bucket, _, name = path.removeprefix("gs://").partition("/")
        return self._client.bucket(bucket).blob(name)

    @contextlib.contextmanager
    def _as_os_error(self, path: str) -> Iterator[None]:
        try:
            yield
        except exceptions.NotFound as error:
            raise FileNotFoundError(errno.ENOENT, "No such object or bucket", path) from error
        except exceptions.PreconditionFailed as error:
            raise FileExistsError(errno.EEXIST, "The object exists", path) from error
        except (
            exceptions.Forbidden,
            exceptions.Unauthorized,
            auth_exceptions.RefreshError,
        ) as error:
            hint = "run `gcloud auth application-default login`" if self._anonymous else str(error)
            raise PermissionError(errno.EACCES, f"Access denied ({hint[:300]})", path) from error
        except (
            exceptions.GoogleAPIError,
            auth_exceptions.TransportError,
            requests.RequestException,
            DataCorruption,
            InvalidResponse,
        ) as error:
            cause = str(getattr(error, "cause", None) or error).strip().splitlines()[0][:300]
            raise ConnectionError(errno.EIO, f"Cloud Storage failed ({cause})", path) from error

    def _list(self, folder: str, **options: Any) -> tuple[str, Any]:
        bucket, _, name = folder.removeprefix("gs://").partition("/")
        prefix = f"{name.rstrip('/')}/" if name else ""
        blobs = self._client.list_blobs(
            bucket, prefix=prefix, fields=_FIELDS, retry=_RETRY, **options
        )
        return prefix, blobs

    def _metadata(self, path: str) -> Any:
        blob = self._blob(path)
        with self._as_os_error(path):
            blob.reload(retry=_RETRY)
        return blob

    def read(self, path: str, offset: int, size: int | None) -> bytes:
        end = None if size is None else offset + size - 1
        start = offset if offset or size is not None else None
        with self._as_os_error(path), contextlib.suppress(exceptions.RequestRangeNotSatisfiable):
            return bytes(self._blob(path).download_as_bytes(start=start, end=end, retry=_RETRY))
        return b""

    def stat(self, path: str) -> FileInfo | None:
        if not path.removeprefix("gs://").partition("/")[2]:
            return None
        try:
            return _describe(path.rpartition("/")[2], self._metadata(path))
        except FileNotFoundError:
            return None

    def is_folder(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._as_os_error(path):
            return any(True for _ in self._list(path, max_results=1)[1])
        return False

    def files(self, folder: str) -> Iterator[FileInfo]:
        return self.walk(folder, "/")

    def walk(self, folder: str, delimiter: str | None = None) -> Iterator[FileInfo]:
        with self._as_os_error(folder):
            prefix, blobs = self._list(folder, delimiter=delimiter, page_size=1000)
            for blob in blobs:
                if not _is_marker(blob):
                    yield _describe(blob.name.removeprefix(prefix), blob)

    def walk_without_links(self, folder: str) -> Iterator[FileInfo]:
        return self.walk(folder)

    def children(self, folder: str) -> set[str]:
        with self._as_os_error(folder):
            prefix, blobs = self._list(folder, delimiter="/", page_size=1000)
            names = [blob.name for blob in blobs if not _is_marker(blob)]
        return {name.removeprefix(prefix).rstrip("/") for name in (*names, *blobs.prefixes)}

    def crc32c(self, path: str) -> int:
        return int.from_bytes(base64.b64decode(self._metadata(path).crc32c))

    def write(self, path: str, data: bytes, *, replace: bool) -> None:
        blob, writer = self._blob(path), secrets.token_hex(8)
        blob.metadata = None if replace else {"writer": writer}
        try:
            with self._as_os_error(path):
                blob.upload_from_string(
                    data,
                    _content_type(path),
                    if_generation_match=None if replace else 0,
                    checksum="crc32c",
                    retry=_RETRY,
                )
        except FileExistsError:
            # If the answer to our own upload was lost, the retry has collided with it.
            if (self._metadata(path).metadata or {}).get("writer") != writer:
                raise

    def publish(self, staged: Path, path: str) -> None:
        blob = self._blob(path)
        blob.chunk_size = 16 << 20
        # Sent with the object, so the service refuses a damaged upload and never shows it.
        blob.crc32c = base64.b64encode(LocalBackend().crc32c(str(staged)).to_bytes(4)).decode()
        with self._as_os_error(path):
            blob.upload_from_filename(staged, _content_type(path), checksum="crc32c", retry=_RETRY)
        staged.unlink()

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._as_os_error(path):
            self._blob(path).delete(retry=_RETRY)

    def move(self, path: str, target: str) -> None:
        with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
            self.publish(self.download(path, Path(scratch)), target)
        self.delete(path)

    def delete_if_empty(self, folder: str) -> None:
        """A bucket has no empty folders."""

    def download(self, path: str, scratch: Path) -> Path:
        """Copies a file or a folder into `scratch`."""

        def fetch(name: str) -> None:
            source = f"{path.rstrip('/')}/{name}" if name else path
            if ".." in name.split("/") or name.startswith("/"):
                raise OSError(errno.EINVAL, "The name leads out of its folder", source)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with self._as_os_error(source):
                self._blob(source).download_to_filename(str(target / name), retry=_RETRY)

        target = scratch / path.rstrip("/").rpartition("/")[2]
        names = [] if self.stat(path) else [file.name for file in self.walk(path)]
        list(machine.in_threads(fetch, names or [""], 8))
        return target


def _is_marker(blob: Any) -> bool:
    return not blob.size and blob.name.endswith(("/", "_$folder$"))


def _describe(name: str, blob: Any) -> FileInfo:
    # A composite object has no MD5, and a gzipped one has that of the compressed bytes.
    listed = blob.md5_hash and blob.content_encoding != "gzip"
    md5 = base64.b64decode(blob.md5_hash).hex() if listed else ""
    return FileInfo(name, blob.size, blob.updated.timestamp(), str(blob.generation), md5)


def _content_type(path: str) -> str:
    """So that the console and the pipeline viewers show reports instead of downloading them."""
    types = {"html": "text/html; charset=utf-8", "json": "application/json", "csv": "text/csv"}
    return types.get(path.rpartition(".")[2], "application/octet-stream")
