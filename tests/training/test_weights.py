"""Weights come from the hub once, from one commit, and whole or not at all."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardline.recipes import weights
from shardline.settings import Model
from tests import helpers
from tests.fakes.hub import Hub

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "preprocessor_config.json": b"{}"}
FETCH = """
import json, sys
from pathlib import Path
from huggingface_hub.utils import _http
from shardline import ShardlineError
from shardline.recipes import weights
from shardline.settings import Model
_http.time.sleep = lambda _: None
try:
    folder = weights.fetch_without_keras(sys.argv[1], Model(name=sys.argv[2]))
    print(json.dumps(sorted(file.name for file in Path(folder).iterdir())))
except ShardlineError as error:
    print(error.exit_status)
"""


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    with Hub(FILES) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        command = [sys.executable, "-c", FETCH, root]
        hub.fetch = lambda name: json.loads(
            subprocess.check_output([*command, name]).splitlines()[-1]
        )
        yield hub


@pytest.mark.parametrize(
    ("name", "is_pinned"), [("dinov2_small", True), ("hf://mirrored/mine", False)]
)
def test_all_files_are_of_one_commit_and_a_later_run_needs_no_hub(hub, name, is_pinned):
    assert hub.fetch(name) == sorted(FILES)
    asked = set(re.findall(r"/resolve/(\w+)/", str(hub.requests)))
    assert len(asked - {"main"}) == 1
    assert ("main" in asked) != is_pinned
    hub.requests.clear()
    assert hub.fetch(name) == sorted(FILES)
    assert hub.requests == []


def test_a_gated_model_asks_for_a_token_and_vertex_ai_gets_its_weights_without_one(
    hub, gcs, vertex, monkeypatch
):
    def without_token(request):
        return None if "secret" in str(request.headers.get("authorization")) else 401

    hub.fault = without_token
    words = [
        "run",
        "gs://bucket/photos",
        "--root",
        "gs://bucket/root",
        "--on",
        "vertex",
        "--no-wait",
    ]
    words += helpers.flags(helpers.CLOUD | {"model.name": "hf://someone/gated"})
    refused = helpers.cli(*words, env={"HF_TOKEN": "wrong"}, status=2, python=sys.executable)
    assert "get access on its page, and set HF_TOKEN" in refused.stderr
    helpers.cli(*words, env={"HF_TOKEN": "secret"}, python=sys.executable)
    assert weights.cached_path("gs://bucket/root", Model(name="hf://someone/gated"))
    assert "secret" not in str(vertex.jobs)


def test_an_outage_halfway_keeps_nothing_and_may_be_retried(hub, root):
    hub.fault = lambda request: 503 if "preprocessor" in request.path else None
    assert hub.fetch("dinov2_small") == 1
    assert [file for file in root.rglob("*") if file.is_file()] == []
    hub.fault = lambda request: None
    assert hub.fetch("dinov2_small") == sorted(FILES)
    assert hub.fetch("hf://nobody/nothing") == 2


@pytest.mark.slow
def test_a_second_run_runs_to_its_end_with_the_hub_down(hub, source, root, tiny_dinov2, tmp_path):
    hub.files = {
        file.name: file.read_bytes() for file in Path(tiny_dinov2["model.weights"]).iterdir()
    }
    command = ["run", source, "--root", root, "--set=model.name=dinov2_small"]
    command += ["--set=data.image_size=28", "--set=data.test=0.25"]
    assert helpers.cli_json(*command, env={"HF_ENDPOINT": hub.url})["status"] == "promoted"
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    hub.fault = lambda request: 503
    helpers.make_source(source, 3, start=40)
    ended = helpers.cli_json(*command, env={"HF_ENDPOINT": hub.url})
    assert ended["status"] == "promoted"
    assert ended["training"]["embedded"] > 0
    assert hub.requests == []


@pytest.mark.parametrize("name", ["dinov2_small", "hf://mirrored/mine"])
def test_weights_in_the_hub_s_cache_serve_a_new_root_offline(hub, root, monkeypatch, name):
    assert hub.fetch(name) == sorted(FILES)
    shutil.rmtree(root)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert hub.fetch(name) == sorted(FILES)
    assert hub.requests == []
