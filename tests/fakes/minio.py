"""A real MinIO server on loopback, and a front for it that can be slow or fail."""

import base64
import contextlib
import http.client
import os
import socket
import subprocess
import time
import urllib.request

from tests.fakes.server import Reply, Server

KEYS = {"AWS_ACCESS_KEY_ID": "loopback", "AWS_SECRET_ACCESS_KEY": "loopback-only"}


def environment(url):
    nothing = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return KEYS | nothing | {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}


def client(url):
    import boto3

    return boto3.client("s3", endpoint_url=url, **{k.lower(): v for k, v in KEYS.items()})


@contextlib.contextmanager
def running(folder):
    """Yields its address. It has a key, so that objects can be encrypted."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    variables["MINIO_KMS_SECRET_KEY"] = f"key:{base64.b64encode(bytes(32)).decode()}"
    command = ["minio", "server", "--quiet", "--address", address, str(folder / "disk")]
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            while not _is_ready(address):
                assert process.poll() is None, "MinIO did not start"
                time.sleep(0.05)
            yield f"http://{address}"
        finally:
            process.kill()


def _is_ready(address):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(f"http://{address}/minio/health/cluster").status == 200


class Front(Server):
    """Passes requests on as they were signed. Like an old store, it can be deaf to conditions."""

    def __init__(self, url):
        super().__init__()
        self._address, self.latency, self.ignores_conditions = url.removeprefix("http://"), 0, False

    def answer(self, request):
        time.sleep(self.latency)
        if {"content-md5", "x-amz-checksum-crc32c"} <= request.headers.keys():  # As R2 does.
            return Reply(400, b"You can only specify one non-default checksum at a time.")
        with contextlib.closing(http.client.HTTPConnection(self._address)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            body = response.read()
        if response.status == 412 and self.ignores_conditions:
            return Reply()
        return Reply(response.status, body, dict(response.getheaders()))
