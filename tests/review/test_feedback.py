"""`/feedback` through the real server: whose word counts, and who may send it."""

import json

import pytest

import shardline
from shardline.datasets.decision_log import Decisions
from shardline.records import logs
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import ImageDecision
from shardline.review.session import ReviewSession
from shardline.steps import auditing, maintaining, reviewing
from shardline.table.examples import content_id
from tests import helpers
from tests.helpers import COLOURS, picture, put, until
from tests.review.test_capture import STRANGE, ask, reds
from tests.review.test_decisions import apply
from tests.serving.server import serving


def tell(client, data, label, who="line 3"):
    feedback = {"id": ask(client, data)["id"], "label": label, "who": who}
    return client.post("/feedback", json=feedback).json()


def labels(source, root):
    """By image id, of the next dataset."""
    helpers.shard(source, root)
    return {i.id: i.label for i in helpers.index(root).values() if i.outcome == "written"}


def test_it_overrules_neither_a_person_nor_the_source_and_says_so(source, root, tmp_path):
    corrected, left_out, later = (picture(name, COLOURS["green"]) for name in "abc")
    for name, data in (("a", corrected), ("b", left_out), ("c", later)):
        put(tmp_path / f"{name}.png", data)
    relabelled, plain = ((source / f"blue/{n}.png").read_bytes() for n in ("wrong0", "0"))
    apply(root, tmp_path, "path,label\na.png,green\nb.png,(leave out)\nblue/wrong0.png,red\n")
    with serving("--root", root, "--capture") as client:
        for data in (corrected, left_out, relabelled, plain):
            reply = tell(client, data, "green" if data is plain else "blue")
            assert reply["saved"] is False
            assert "does not overrule" in reply["reason"]
        assert tell(client, later, "red")["saved"] is True
        apply(root, tmp_path, "path,label\nc.png,green\n")
        assert tell(client, later, "blue")["saved"] is False
    found = labels(source, root)
    expected = {corrected: "green", left_out: None, later: "green", relabelled: "red"}
    assert {data: found.get(content_id(data)) for data in expected} == expected
    assert found[content_id(plain)] == "blue"


def test_an_image_that_is_deleted_from_the_source_stays_deleted(source, root, tmp_path):
    always = (source / "red/0.png").read_bytes()
    by_client, by_person, never = (picture(name, COLOURS["red"]) for name in "abc")
    put(tmp_path / "b.png", by_person)
    apply(root, tmp_path, "path,label\nb.png,red\n")
    with serving("--root", root, "--capture") as client:
        for data in (always, by_client, never):
            tell(client, data, "red")
        copies = [put(source / f"red/new{n}.png", d) for n, d in enumerate([by_client, by_person])]
        labels(source, root)
        for file in (source / "red/0.png", *copies):
            file.unlink()
        for _ in range(2):
            found = labels(source, root)
            ids = map(content_id, (always, by_client, by_person, never))
            assert [id in found for id in ids] == [False, False, False, True]
            assert tell(client, always, "red")["saved"] is False
    apply(root, tmp_path, "path,label\nb.png,red\n")
    assert content_id(by_person) in labels(source, root)


def test_withdrawing_takes_back_one_sender_and_lets_earlier_labels_count_again(source, root):
    both, own, later = (picture(name, COLOURS["red"]) for name in "abc")
    with serving("--root", root, "--capture") as client:
        tell(client, both, "red", "good")
        for data in (both, own):
            tell(client, data, "blue", "-bad one")
        refusal = helpers.cli("review", "--root", root, "--withdraw", "bad", status=2)
        assert "'-bad one', 'good'" in refusal.stderr
        done = helpers.cli_json("review", "--root", root, "--withdraw=-bad one")
        assert done == {"who": "-bad one", "withdrawn": 2}
        tell(client, later, "red", "-bad one")
    found = labels(source, root)
    assert [found.get(content_id(data)) for data in (both, own, later)] == ["red", None, "red"]
    with pytest.raises(shardline.InputError, match="no decisions by 'nobody'"):
        reviewing.withdraw(str(root), "nobody")


def test_a_wrong_label_from_a_client_is_a_suspect_like_any_other(source, root, tiny_weights):
    with serving("--root", root, "--capture") as client:
        tell(client, data := picture("mislabelled", COLOURS["red"]), "green")
    helpers.run(source, root, tiny_weights)
    suspects = auditing.audit(helpers.start(root, "audit"), None, None).suspects
    assert any(content_id(data)[:8] in suspect.path for suspect in suspects)
    (session := ReviewSession(str(root))).fill()
    assert content_id(data) in [item.id for item in session.waiting("suspects")]


def test_a_client_that_sends_only_corrections_does_not_measure_production(root):
    with serving("--root", root, "--capture") as client:
        tell(client, data := next(reds(True)), "blue")
        until(lambda: (root / f"review/captured/{content_id(data)}.json").exists())
    assert "production" not in helpers.cli_json("status", "--root", root)
    (session := ReviewSession(str(root))).take_in_captured()
    assert [item.id for item in session.waiting("sample")] == [content_id(data)]


def test_only_an_id_that_was_given_counts_also_after_a_restart(root):
    def status(id):
        return client.post("/feedback", json={"id": id, "label": "red"}).status_code

    with serving("--root", root, "--capture") as client:
        first, second = (ask(client, picture(0, STRANGE))["id"] for _ in range(2))
        image, other = first[:32], ask(client, picture(1, STRANGE))["id"]
        forged = [image, f"{image}-00000000", first[:41], image + other[32:], f"{first}0", "é"]
        assert list(map(status, forged)) == [404] * 6
        assert not Decisions(str(root)).standing
        assert status(first) == 200
        until(lambda: (root / f"review/captured/{image}.json").exists())
    with serving("--root", root, "--capture") as client:
        assert [status(second), status(first)] == [200, 200]


def test_a_web_page_can_add_neither_labels_nor_images(root):
    with serving("--root", root, "--capture") as client:
        body = json.dumps({"id": ask(client, picture(0, STRANGE))["id"], "label": "red"})
        rebound = {"Host": "rebound.example"}
        from_pages = [
            {"Origin": "http://elsewhere.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            rebound | {"Origin": "http://rebound.example"},
        ]
        for foreign in (*from_pages, rebound, {"Sec-Fetch-Site": "cross-site"}):
            headers = foreign | {"Content-Type": "text/plain"}
            for route in ("/feedback", "/v1/models/classifier:feedback"):
                assert client.post(route, content=body, headers=headers).status_code == 403
        for foreign in from_pages:
            assert client.post("/predict", content=picture(1), headers=foreign).status_code == 403
        assert client.post("/predict", content=picture(2), headers=rebound).status_code == 200
        assert not Decisions(str(root)).standing
        as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
        assert client.post("/feedback", content=body, headers=as_curl).json()["saved"]


def test_a_token_guards_every_route_and_a_public_server_that_captures_needs_one(root):
    with serving("--root", root, "--capture", env={"SHARDLINE_TOKEN": "s3cret"}) as client:
        for wrong in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Basic s3cret"}):
            for route in ("/predict", "/feedback", "/health", "/metrics", "/v2", "/nowhere"):
                assert client.post(route, headers=wrong).status_code == 401
        client.headers.update({"Authorization": "Bearer s3cret", "Host": "proxy.example"})
        assert client.get("/health").status_code == 200
        assert tell(client, picture(0, STRANGE), "red")["saved"]
    public = ("--capture", "--host", "0.0.0.0", "--port", 0)
    assert "SHARDLINE_TOKEN" in helpers.cli("serve", "--root", root, *public, status=2).stderr


def test_a_long_log_opens_from_its_snapshot_unless_that_is_damaged_or_stale(source, root):
    log = logs.decisions(str(root))

    def add(numbers, who):
        for number in numbers:
            decision = ImageDecision(image=f"{number:032x}", path="", labels=None, source=None)
            entry = DecisionEntry(who=who, is_feedback=number % 2 == 0, decisions=[decision])
            log.put(entry.replace(number=number))

    add(range(1, 501), "first")
    helpers.shard(source, root)
    add([501], "second")
    first = (root / log.file(1)).read_bytes()
    put(root / log.file(1), b"not read")
    assert len(Decisions(str(root)).standing) == 501
    assert len(Decisions(str(root), with_feedback=False).standing) == 251
    put(root / log.file(1), first)

    (root / log.file(500)).unlink()
    add([500], "from a backup")
    assert Decisions(str(root)).entries[500].who == "from a backup"
    put(root / "cache/decisions.parquet", b"junk")
    assert len(Decisions(str(root)).standing) == 501
    assert [d.path for d in maintaining.verify(str(root)).damaged] == ["cache/decisions.parquet"]
