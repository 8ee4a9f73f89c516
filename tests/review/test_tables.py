"""Tables of labels that are filled in over days, and the root's only copies of their images."""

import csv
import io
import os

import pytest

import shardline
from shardline.datasets.decision_log import Decisions
from shardline.registry import captures
from shardline.review import deciding
from shardline.review.session import ReviewSession
from shardline.steps import maintaining, reviewing
from shardline.table.examples import content_id
from tests import helpers
from tests.helpers import COLOURS, picture, put, until
from tests.review.test_capture import STRANGE, ask
from tests.review.test_decisions import apply
from tests.serving.server import serving


def exported(root, tmp_path, queue, label):
    """An export in which this queue's rows have been given this label."""
    reviewing.export(ReviewSession(str(root)), str(tmp_path / "export.csv"))
    rows = list(csv.DictReader((tmp_path / "export.csv").read_text().splitlines()))
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(row | {"label": label} if row["queue"] == queue else row for row in rows)
    return text.getvalue()


def capturing(client, root, numbers):
    ids = [ask(client, picture(n, STRANGE))["id"][:32] for n in numbers]
    until(lambda: captures.find(str(root), ids[-1]))
    return ids


def test_captures_outlast_their_eviction_while_their_table_is_filled_in(root, tmp_path):
    with serving("--root", root, "--capture", "--capture-mb", 0.02) as client:
        ids = capturing(client, root, range(4))
        table = exported(root, tmp_path, "captured", "yellow")
        capturing(client, root, range(4, 30))
    assert not any(captures.find(str(root), id) for id in ids)
    (root / f"review/exported/{ids[0]}.png").unlink()
    result = apply(root, tmp_path, table)
    assert Decisions(str(root)).standing.keys() == set(ids[1:])
    assert "1 rows were not applied" in result.notes[0]
    assert apply(root, tmp_path, table).decisions == 0
    assert {id for id, _ in captures.own_files(str(root), "review/exported")} == {ids[0]}


def test_a_stale_export_overwrites_no_other_reviewer_but_its_author_can_mend_it(root, tmp_path):
    table = exported(root, tmp_path, "suspects", "green")
    (session := ReviewSession(str(root))).fill()
    theirs, ours = session.waiting("suspects")
    deciding.save(session, "bob", [(theirs, ["red"])])
    assert "'bob' decided otherwise after the export" in apply(root, tmp_path, table).notes[0]
    apply(root, tmp_path, table.replace(",green,", ",blue,"))
    labels = {id: decision.labels for id, decision in Decisions(str(root)).standing.items()}
    assert labels == {theirs.id: ["red"], ours.id: ["blue"]}


@pytest.mark.parametrize("damage", ["is missing", "fails its checksum"])
def test_a_lost_copy_is_found_and_the_same_table_or_a_repair_restores_it(
    source, root, tmp_path, damage
):
    original = put(tmp_path / "new.png", data := picture("new", COLOURS["red"]))
    table, file = "path,label\nnew.png,red\n", f"review/images/{content_id(data)}.png"
    apply(root, tmp_path, table)

    def spoil():
        (root / file).unlink() if damage == "is missing" else put(root / file, picture("other"))
        (found,) = maintaining.verify(str(root)).damaged
        assert (found.path, found.problem) == (file, damage)

    for restore in (lambda: apply(root, tmp_path, table), lambda: maintaining.repair(str(root))):
        spoil()
        restore()
        assert (root / file).read_bytes() == data

    spoil()
    original.unlink()
    repaired = maintaining.repair(str(root))
    assert repaired.ok
    assert "No other copy" in repaired.repaired[0].action
    assert helpers.shard(source, root)["counts"]["rejected"] == 0
    put(original, data)
    assert apply(root, tmp_path, table).decisions == 1
    assert helpers.shard(source, root)["decisions"]["added"] == 1


def test_an_image_that_could_not_be_trained_on_is_refused_without_being_read_whole(root, tmp_path):
    data = picture("cut", size=(200, 200))
    put(tmp_path / "cut.png", data[: len(data) // 2])
    for name in ("huge.png", "huge.csv"):
        os.truncate(put(tmp_path / name, data), 6 << 30)
    os.mkfifo(tmp_path / "pipe.png")
    causes = {"cut": "cannot be decoded", "huge": "over the limit", "pipe": "not a regular file"}
    for name, cause in causes.items():
        with pytest.raises(shardline.InputError, match=f"row 2: .*{name}.png .*{cause}"):
            apply(root, tmp_path, f"path,label\n{name}.png,red\n")
    with pytest.raises(shardline.InputError, match="over the limit"):
        reviewing.apply(str(root), str(tmp_path / "huge.csv"), "")
    assert not Decisions(str(root)).standing
