"""S3 and compatible stores as a storage back end, through boto3 and the usual AWS_* variables."""

import base64
import contextlib
import errno
import functools
import io
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import boto3
import botocore
import google_crc32c
from botocore import exceptions
from botocore.config import Config
from google.api_core.exceptions import RetryError
from google.api_core.retry import Retry

from shardline.base import machine
from shardline.base.errors import first_line
from shardline.storage import bucket
from shardline.storage.backend import FileInfo
from shardline.storage.bucket import Page, Span
from shardline.storage.local import LocalBackend

Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 409, 429, 500, 502, 503, 504)
"""The HTTP statuses to retry. 409 means that a conditional write raced another."""
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody")
_ONE_REQUEST_BYTES = 1 << 30
"""Larger files use a multipart upload. S3's own limit for one request is five times this."""
_UNSAFE = (
    "This store ignores If-None-Match, so two runs could both become champion. Upgrade it, or keep "
    "the root elsewhere"
)
_lock = threading.Lock()


def _is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        return _status(error) in _TRANSIENT_STATUSES or _code(error) in _TRANSIENT_CODES
    cuts = exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError
    return isinstance(error, cuts) and not isinstance(error, exceptions.SSLError)


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


# boto3's own retries would not repeat a download that is cut short.
_RETRY = bucket.patient(Retry(_is_transient))


def backend() -> "_S3Backend":
    """Returns the process's shared S3 back end, which is created on first use."""
    with _lock:
        return _backend(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.cache
def _backend(_variables: object) -> "_S3Backend":
    try:
        return _S3Backend(boto3.Session())
    except (exceptions.BotoCoreError, ValueError) as error:
        raise OSError(errno.EINVAL, f"The AWS settings cannot be used ({error})") from error


class _S3Backend(bucket.Bucket):
    def __init__(self, session: Any) -> None:
        self._anonymous = session.get_credentials() is None  # Enough for a public bucket.
        self._has_proved_create_only = False
        config = Config(
            signature_version=botocore.UNSIGNED if self._anonymous else None,
            max_pool_connections=2 * machine.REMOTE_THREADS,
            retries={"total_max_attempts": 1},
            # Many compatible stores refuse the trailing checksums that boto3 would add.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._client = session.client("s3", config=config)

    def _call(self, path: str, request: Callable[..., Result], **options: Any) -> Result:
        """Sends a request about `path`, retries transient errors, and raises others as OSError."""
        bucket_name, name = bucket.split(path)
        place = (
            {"Bucket": bucket_name} if "Prefix" in options else {"Bucket": bucket_name, "Key": name}
        )
        try:
            return _RETRY(request)(**place, **options)
        except exceptions.ClientError as error:
            raise self._as_os_error(error, path) from error
        except (RetryError, exceptions.BotoCoreError) as error:
            cause = first_line(getattr(error, "cause", None) or error)
            raise ConnectionError(errno.EIO, f"S3 failed ({cause})", path) from error

    def _as_os_error(self, error: Any, path: str) -> OSError:
        hint = (
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" if self._anonymous else _code(error)
        )
        known = {
            403: (errno.EACCES, f"Access denied ({hint})"),
            404: (errno.ENOENT, "No such object or bucket"),
            412: (errno.EEXIST, "The object exists"),
            416: (errno.ERANGE, "The object is shorter than that"),
        }
        if _status(error) in known:
            return OSError(*known[_status(error)], path)
        return ConnectionError(errno.EIO, f"S3 failed ({str(error)[:300]})", path)

    def read(self, path: str, offset: int, size: int | None) -> bytes:
        def whole(**request: Any) -> bytes:
            return bytes(self._client.get_object(**request)["Body"].read())

        end = "" if size is None else offset + size - 1
        span = {"Range": f"bytes={offset}-{end}"} if offset or size else {}
        try:
            return b"" if size == 0 else self._call(path, whole, **span)
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

    def fetch(self, path: str, target: Path) -> None:
        def whole(**request: Any) -> None:
            with target.open("wb") as file:
                shutil.copyfileobj(self._client.get_object(**request)["Body"], file, 1 << 20)

        self._call(path, whole)

    def stat(self, path: str) -> FileInfo | None:
        with contextlib.suppress(FileNotFoundError):
            if bucket.split(path)[1]:
                head = self._call(path, self._client.head_object)
                return _describe(path.rpartition("/")[2], head["ContentLength"], head)
        return None

    def _page(self, folder: str, **options: Any) -> Any:
        prefix = bucket.prefix_of(folder)
        return self._call(folder, self._client.list_objects_v2, Prefix=prefix, **options)

    def is_folder(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self._page(path, MaxKeys=1).get("Contents"))
        return False

    def pages(self, folder: str, is_deep: bool, span: Span) -> Iterator[Page]:
        prefix, options = bucket.prefix_of(folder), {} if is_deep else {"Delimiter": "/"}
        options |= {"StartAfter": prefix + span.after} if span.after else {}
        while True:
            page = self._page(folder, **options)
            files = [
                _describe(item["Key"].removeprefix(prefix), item["Size"], item)
                for item in page.get("Contents", ())
                if not bucket.is_marker(item["Key"], item["Size"])
            ]
            folders = [one["Prefix"].removeprefix(prefix) for one in page.get("CommonPrefixes", ())]
            yield Page(files, folders, not page["IsTruncated"])
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def crc32c(self, path: str) -> int:
        head = self._call(path, self._client.head_object, ChecksumMode="ENABLED")
        if "-" not in (stored := head.get("ChecksumCRC32C", "-")):  # A dash means multipart.
            return int.from_bytes(base64.b64decode(stored))
        with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
            return LocalBackend().crc32c(str(self.download(path, Path(scratch))))

    def _put(
        self, path: str, file: io.BytesIO | io.BufferedReader, crc32c: int, **options: Any
    ) -> None:
        """Uploads an object with its checksum, so that the store refuses a damaged upload.

        Only the CRC32C is sent, because Cloudflare R2 accepts just one checksum.
        """

        def send(**request: Any) -> None:
            file.seek(0)
            self._client.put_object(Body=file, **request)

        self._call(
            path,
            send,
            ContentType=bucket.content_type(path),
            ChecksumCRC32C=base64.b64encode(crc32c.to_bytes(4)).decode(),
            **options,
        )

    def write(self, path: str, data: bytes, *, replace: bool) -> None:
        def put(**options: Any) -> None:
            self._put(path, io.BytesIO(data), google_crc32c.value(data), **options)

        if replace:
            return put()
        ours = {"writer": secrets.token_hex(8)}
        try:
            put(IfNoneMatch="*", Metadata=ours)
        except FileExistsError:
            # If the response to our own upload was lost, the retry found our own object.
            theirs = self._call(path, self._client.head_object)["Metadata"]
            if ours["writer"] not in theirs.values():
                raise
        if not self._has_proved_create_only:
            with contextlib.suppress(FileExistsError):
                put(IfNoneMatch="*", Metadata=ours)
                raise OSError(errno.ENOTSUP, _UNSAFE, path)
            self._has_proved_create_only = True
        return None

    def publish(self, staged: Path, path: str) -> None:
        if staged.stat().st_size > _ONE_REQUEST_BYTES:
            self._call(path, self._upload_in_parts, file=staged)
        else:
            with staged.open("rb") as file:
                self._put(path, file, LocalBackend().crc32c(str(staged)))
        staged.unlink()

    def _upload_in_parts(self, file: Path, **place: str) -> None:
        with file.open("rb") as opened:
            self._client.upload_fileobj(opened, **place)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(path, self._client.delete_object)


def _describe(name: str, size: int, item: Any) -> FileInfo:
    # No MD5: an encrypted object's ETag only looks like one, and listings do not show encryption.
    return FileInfo(name, size, item["LastModified"].timestamp(), item["ETag"].replace(":", "."))
