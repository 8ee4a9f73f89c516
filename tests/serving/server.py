"""`shardline serve` in a process of its own, on a free port of loopback."""

import base64
import contextlib
import os
import subprocess

import httpx

from tests import forked, helpers

WITHOUT_TENSORFLOW = """
import sys
assert "tensorflow" not in sys.modules
sys.modules["tensorflow"] = sys.modules["keras"] = None
from shardline.cli.main import main
main()
"""
PREDICT = "/v1/models/classifier:predict"


@contextlib.contextmanager
def serving(*arguments, env=None, with_tensorflow=False):
    """A client, whose `process` is the server."""
    command = helpers.command_line("serve", *arguments)
    if not with_tensorflow:
        command[:3] = forked.python("python3-for-serving"), "-c", WITHOUT_TENSORFLOW
    variables = os.environ | {"AIP_HTTP_PORT": "0"} | (env or {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            while not (line := process.stderr.readline()).startswith("Serving"):
                assert line, "The server did not start"
                print(line, end="")
            url = line.split()[-1].partition("/v1/")[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.process = process
                yield client
        finally:
            process.terminate()


def instance(data):
    return {"image_bytes": {"b64": base64.b64encode(data).decode()}}
