"""Cloud Storage as a storage back end, through google-cloud-storage."""

import base64
import binascii
import contextlib
import errno
import functools
import os
import secrets
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import google.auth
import requests
from google.api_core import exceptions
from google.auth import compute_engine
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY
from google.oauth2 import service_account
from google.oauth2.credentials import Credentials as UserCredentials

from shardline.base import machine
from shardline.base.errors import first_line
from shardline.storage import bucket
from shardline.storage.backend import FileInfo
from shardline.storage.bucket import Page, Span
from shardline.storage.local import LocalBackend

_RETRY = bucket.patient(DEFAULT_RETRY)
_FIELDS = "items(name,size,updated,generation,md5Hash,contentEncoding),prefixes,nextPageToken"
_KNOWN_TO_TENSORFLOW = (
    AnonymousCredentials,
    compute_engine.Credentials,
    service_account.Credentials,
    UserCredentials,
)
"""The credentials that TensorFlow's `gs://` client supports: no federated or impersonated ones."""
_BILLED_VARIABLE = "GOOGLE_CLOUD_QUOTA_PROJECT"
"""Google's variable for the project that is billed, here for a requester-pays bucket."""
_lock = threading.Lock()


def backend() -> "_GcsBackend":
    """Returns the process's shared Cloud Storage back end, which is created on first use."""
    with _lock:
        return _backend(os.environ.get("STORAGE_EMULATOR_HOST"))


@functools.cache
def _backend(emulator: str | None) -> "_GcsBackend":
    credentials: Any = AnonymousCredentials()  # Enough for a public bucket.
    if not emulator:
        with contextlib.suppress(auth_exceptions.DefaultCredentialsError):
            credentials, _ = google.auth.default(scopes=Client.SCOPE)
    return _GcsBackend(credentials)


class _GcsBackend(bucket.Bucket):
    def __init__(self, credentials: Any) -> None:
        self._anonymous = isinstance(credentials, AnonymousCredentials)
        self.suits_tensorflow = isinstance(credentials, _KNOWN_TO_TENSORFLOW)
        self._client = Client(project=None, credentials=credentials)
        pool = requests.adapters.HTTPAdapter(pool_maxsize=2 * machine.REMOTE_THREADS)
        for scheme in ("http://", "https://"):  # The default pool of 10 would keep reconnecting.
            self._client._http.mount(scheme, pool)

    def _blob(self, path: str) -> Any:
        bucket_name, name = bucket.split(path)
        return self._bucket(bucket_name).blob(name)

    def _bucket(self, name: str) -> Any:
        return self._client.bucket(name, user_project=os.environ.get(_BILLED_VARIABLE) or None)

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
            if "requester pays" in str(error).lower():
                advice = f"Its reader pays: set {_BILLED_VARIABLE} to the project to bill"
                raise PermissionError(errno.EACCES, advice, path) from error
            cause = first_line(getattr(error, "cause", None) or error)
            raise ConnectionError(errno.EIO, f"Cloud Storage failed ({cause})", path) from error

    def _list(self, folder: str, **options: Any) -> Any:
        bucket_name, prefix = bucket.split(folder)[0], bucket.prefix_of(folder)
        return self._client.list_blobs(
            self._bucket(bucket_name), prefix=prefix, fields=_FIELDS, retry=_RETRY, **options
        )

    def _metadata(self, path: str) -> Any:
        blob = self._blob(path)
        with self._as_os_error(path):
            blob.reload(retry=_RETRY)
        return blob

    def read(self, path: str, offset: int, size: int | None) -> bytes:
        if size == 0:  # HTTP has no empty range.
            return b""
        end = None if size is None else offset + size - 1
        start = offset if offset or size is not None else None
        with self._as_os_error(path), contextlib.suppress(exceptions.RequestRangeNotSatisfiable):
            return bytes(self._blob(path).download_as_bytes(start=start, end=end, retry=_RETRY))
        return b""

    def stat(self, path: str) -> FileInfo | None:
        if not bucket.split(path)[1]:
            return None
        try:
            return _describe(path.rpartition("/")[2], self._metadata(path)._properties)
        except FileNotFoundError:
            return None

    def is_folder(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._as_os_error(path):
            return any(True for _ in self._list(path, max_results=1))
        return False

    def pages(self, folder: str, is_deep: bool, span: Span) -> Iterator[Page]:
        prefix = bucket.prefix_of(folder)
        with self._as_os_error(folder):
            listed = self._list(
                folder,
                delimiter=None if is_deep else "/",
                page_size=1000,
                start_offset=prefix + span.after if span.after else None,
                end_offset=f"{prefix}{span.until}!" if span.until else None,  # It is exclusive.
            )
            listed.item_to_value = lambda _, item: item  # A `Blob` takes ten times as long to make.
            for page in listed.pages:
                files = [
                    _describe(item["name"].removeprefix(prefix), item)
                    for item in page
                    if not bucket.is_marker(item["name"], int(item["size"]))
                ]
                folders = [name.removeprefix(prefix) for name in page.prefixes]
                yield Page(files, folders, not listed.next_page_token)

    def crc32c(self, path: str) -> int:
        return int.from_bytes(base64.b64decode(self._metadata(path).crc32c))

    def write(self, path: str, data: bytes, *, replace: bool) -> None:
        blob, writer = self._blob(path), secrets.token_hex(8)
        blob.metadata = None if replace else {"writer": writer}
        try:
            with self._as_os_error(path):
                blob.upload_from_string(
                    data,
                    bucket.content_type(path),
                    if_generation_match=None if replace else 0,
                    checksum="crc32c",
                    retry=_RETRY,
                )
        except FileExistsError:
            # If the response to our own upload was lost, the retry found our own object.
            if (self._metadata(path).metadata or {}).get("writer") != writer:
                raise

    def publish(self, staged: Path, path: str) -> None:
        blob = self._blob(path)
        blob.chunk_size = 16 << 20
        # Sent with the object, so the service refuses a damaged upload and never shows it.
        blob.crc32c = base64.b64encode(LocalBackend().crc32c(str(staged)).to_bytes(4)).decode()
        with self._as_os_error(path):
            blob.upload_from_filename(
                staged, bucket.content_type(path), checksum="crc32c", retry=_RETRY
            )
        staged.unlink()

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._as_os_error(path):
            self._blob(path).delete(retry=_RETRY)

    def fetch(self, path: str, target: Path) -> None:
        with self._as_os_error(path):
            self._blob(path).download_to_filename(str(target), retry=_RETRY)


def _describe(name: str, item: dict[str, Any]) -> FileInfo:
    # A composite object has no MD5, and a gzipped one has that of the compressed bytes.
    is_listed = item.get("md5Hash") and item.get("contentEncoding") != "gzip"
    md5 = binascii.a2b_base64(item["md5Hash"]).hex() if is_listed else ""
    modified = datetime.fromisoformat(item["updated"]).timestamp()
    return FileInfo(name, int(item["size"]), modified, str(item["generation"]), md5)
