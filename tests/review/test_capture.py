"""`serve --capture`, through the real server."""

import itertools
import json

from shardline.datasets import splits
from shardline.datasets.decision_log import Decisions
from shardline.registry import captures
from shardline.serving import capture
from shardline.table.examples import content_id
from tests import helpers
from tests.helpers import COLOURS, picture, put, until
from tests.serving.server import serving

STRANGE = (250, 250, 0)


def reds(are_sampled):
    pictures = (picture(("served", n), COLOURS["red"]) for n in itertools.count())
    is_drawn = lambda data: splits.position(f"sample {content_id(data)}") < capture.SAMPLED  # noqa: E731
    return (data for data in pictures if is_drawn(data) == are_sampled)


def ask(client, data):
    return client.post("/predict", content=data).json()["predictions"][0]


def test_it_keeps_the_doubtful_and_a_sample_and_takes_true_labels(source, root):
    with serving("--root", root, "--capture") as client:
        usual = next(answer for data in reds(False) if not (answer := ask(client, data))["reason"])
        sampled = [ask(client, data) for data in itertools.islice(reds(True), 12)]
        strange = ask(client, data := picture("strange", STRANGE))
        record = until(lambda: captures.find(str(root), content_id(data)))
        assert (record.request, record.model) == (strange["id"], strange["model"])
        assert (record.answer, record.reason) == ([strange["label"]], "unlike the training images")
        assert (root / record.file).read_bytes() == data
        kept = {id for id, _ in captures.own_files(str(root))}
        assert kept >= {answer["id"][:32] for answer in sampled}
        assert usual["id"][:32] not in kept

        def tell(id, label):
            return client.post("/feedback", json={"id": id, "label": label, "who": "line 3"})

        for answer, label in zip([usual, *sampled], ["blue", "green", *["red"] * 11], strict=True):
            assert tell(answer["id"], label).status_code == 200
        assert tell(strange["id"], "yellow").status_code == 400
        assert tell("../../log/champion/00000001", "red").status_code == 404
        assert client.post("/feedback", content=b"[1]").status_code == 400
    assert Decisions(str(root)).entry_of[usual["id"][:32]].who == "line 3"
    production = helpers.cli_json("status", "--root", root)["production"]
    assert (production["right"], production["count"]) == (11, 12)

    helpers.shard(source, root, {"data.test": 0.6})
    split_of = {image.id: image.split for image in helpers.index(root).values()}
    assert split_of[usual["id"][:32]] == "train"
    assert "test" in {split_of[answer["id"][:32]] for answer in sampled}


def test_the_oldest_make_room_and_a_user_s_file_stays(root):
    own = put(root / "review/captured/notes.txt", b"mine" * 9000)
    with serving("--root", root, "--capture", "--capture-mb", 0.02) as client:
        ids = [ask(client, picture(n, STRANGE))["id"][:32] for n in range(30)]
        until(lambda: captures.find(str(root), ids[-1]))
    files = list(captures.own_files(str(root)))
    kept = {id for id, _ in files}
    assert sum(file.size for _, file in files) <= 20_000
    assert kept == set(ids[-len(kept) :])
    assert len(kept) > 3
    assert own.exists()


def test_a_root_that_cannot_be_written_fails_no_answer(root):
    put(root / "review", b"a file in the way")
    with serving("--root", root, "--capture") as client:
        assert ask(client, picture(0, STRANGE))["needs_review"]
        until(lambda: "shardline_captures_dropped 1.0" in client.get("/metrics").text)
        assert ask(client, picture(1, STRANGE))["id"]


def test_it_is_off_unless_asked_for(root):
    with serving("--root", root) as client:
        assert "id" not in ask(client, picture(0, STRANGE))
        refusal = client.post("/feedback", content=json.dumps({"id": "0", "label": "red"}))
    assert "--capture" in refusal.json()["error"]
    assert not (root / "review").exists()
