import shutil
import types

import pytest

from shardline.datasets import splits
from shardline.review import deciding
from shardline.review.session import ReviewSession
from shardline.steps import auditing, drifting
from shardline.table.examples import content_id
from tests import helpers
from tests.erasing.traces import NAME, Traces, planted
from tests.helpers import put, until
from tests.serving.server import serving
from tests.sharing import built_once

SIZE = {"size": (48, 40)}


def plant(source):
    """Adds an image for training and one for the test, which the model gets wrong."""
    pictures = sorted(map(planted, range(30)), key=lambda data: splits.position(content_id(data)))
    return [
        put(source / f"green/{NAME} O'Neil & co.png", pictures[0]),
        put(source / f"red/{NAME}-2.png", pictures[-1]),
    ]


def use_everything(source, root, settings):
    """Runs the pipeline twice, with captures, feedback, review, an audit and a drift check.

    Returns the files of the three planted images that were served.
    """
    assert helpers.run(source, root, settings)["status"] == "promoted"
    served = [planted(name) for name in ("left out", "feedback", "waiting")]
    with serving("--root", root, "--capture") as client:
        files = [("file", (f"{NAME}-served-{n}.png", data)) for n, data in enumerate(served)]
        answers = client.post("/predict", files=files).json()["predictions"]
        told = client.post("/feedback", json={"id": answers[1]["id"], "label": "red"})
        assert told.status_code == 200
    session = ReviewSession(str(root))
    until(lambda: session.take_in_captured() or len(session.items) == 3)
    session.embed_captured()
    deciding.save(session, "Ada", [(session.items[content_id(served[0])], None)])
    helpers.make_source(source, 42, **SIZE)
    helpers.run(source, root, settings)
    auditing.audit(helpers.start(root, "audit"))
    drifting.drift(helpers.start(root, "drift"), [str(source)], None, 0.01)
    return served


@pytest.fixture(scope="session")
def used_root(tmp_path_factory):
    def build(folder):
        files = plant(source := helpers.make_source(folder / "source", **SIZE))
        return folder, files, use_everything(source, folder / "root", helpers.QUICK)

    return built_once(tmp_path_factory, "erasing", build)


@pytest.fixture
def used(used_root, tmp_path):
    """A copy of that root, with its `source`, the planted `files` in it, and those `served`."""
    folder, files, served = used_root
    root = shutil.copytree(folder / "root", tmp_path / "root")
    traces = Traces(root, [*(file.read_bytes() for file in files), *served])
    names = [f"{NAME}-served-{n}.png" for n in range(3)]
    return types.SimpleNamespace(
        root=root, source=folder / "source", files=files, served=names, traces=traces
    )
