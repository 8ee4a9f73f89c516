"""Without an extra, what needs it says which."""

import subprocess
import sys

import pytest

from tests import helpers

WITHOUT = """
import sys
for name in ("boto3", "google.cloud.aiplatform", "google_cloud_pipeline_components", "tf2onnx"):
    sys.modules[name] = None
from shardline.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("s3", "status --root s3://bucket/root"),
        ("onnx", "export -o model.onnx"),
        ("vertex", "run gs://bucket/photos --root gs://bucket/root --on vertex --dry-run"),
        ("vertex", "compile --on vertex -o pipeline.yaml"),
    ],
)
def test_the_message_names_the_extra(tmp_path, extra, command):
    flags = helpers.flags(helpers.CLOUD) if extra == "vertex" else []
    words = [sys.executable, "-c", WITHOUT, *command.split(), *flags]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    assert f"pip install '.[{extra}]'" in done.stderr
