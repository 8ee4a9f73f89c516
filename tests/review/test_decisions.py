"""Decisions, from a review session or a table into the next dataset."""

import csv
import io
import threading

import pytest

import shardline
from shardline.records import logs
from shardline.review import deciding
from shardline.review.session import ReviewSession
from shardline.steps import auditing, maintaining, reviewing
from tests import helpers
from tests.helpers import COLOURS, picture, put


def apply(root, tmp_path, text):
    return reviewing.apply(str(root), str(put(tmp_path / "labels.csv", text.encode())), "")


def counts(result):
    return {kind: count for kind, count in result["decisions"].items() if count}


def test_the_next_run_applies_them_and_the_source_is_untouched(
    source, root, tmp_path, tiny_weights
):
    new = helpers.make_source(tmp_path / "new", 20, {"red": COLOURS["red"]})
    before = helpers.contents(source)
    assert helpers.run(source, root, tiny_weights)["status"] == "unchanged"
    rows = "".join(f"new/red/{file.name},red\n" for file in (new / "red").iterdir())
    fixes = f"blue/wrong0.png,red\n{source}/blue/wrong1.png,(Leave out)\ngreen/0.png,green\n"
    assert apply(root, tmp_path, f"path,label\n{fixes}{rows}red/0.png,\n").decisions == 23
    for file in (new / "red").iterdir():
        file.unlink()

    ended = helpers.run(source, root, tiny_weights)
    assert ended["status"] == "promoted"
    assert counts(ended["dataset"]) == {"added": 20, "relabelled": 1, "confirmed": 1, "left_out": 1}
    index = helpers.index(root)
    assert index["blue/wrong0.png"].label == "red"
    assert index["blue/wrong1.png"].reason == "left out in review"
    added = [image for path, image in index.items() if path.startswith("review/")]
    assert [(image.split, image.outcome) for image in added] == [("train", "written")] * 20
    assert helpers.contents(source) == before
    assert helpers.run(source, root, tiny_weights)["status"] == "unchanged"
    assert maintaining.verify(str(root)).ok


def test_a_later_change_in_the_source_wins_and_a_new_decision_then_holds(source, root, tmp_path):
    apply(root, tmp_path, "path,label\nblue/wrong0.png,red\n")
    (source / "blue/wrong0.png").rename(source / "green/wrong0.png")
    result = helpers.shard(source, root)
    assert counts(result) == {"overruled": 1}
    assert any(
        "wrong0.png" in note and "changed after their review" in note for note in result["notes"]
    )
    assert helpers.index(root)["green/wrong0.png"].label == "green"
    for label in ("red", "blue"):
        apply(root, tmp_path, f"path,label\ngreen/wrong0.png,{label}\n")
        helpers.shard(source, root)
        assert helpers.index(root)["green/wrong0.png"].label == label


def test_many_relabels_by_a_person_are_not_suspicious_and_neither_is_undoing_them(
    source, root, tmp_path
):
    rows = "".join(
        f"green/{file.name},olive\n" for file in sorted((source / "green").iterdir())[:30]
    )
    assert apply(root, tmp_path, f"path,label\n{rows}").new_classes == ["olive"]
    assert "olive" in helpers.shard(source, root)["classes"]
    deciding.undo(ReviewSession(str(root)), "ann", 1)
    assert helpers.shard(source, root)["classes"] == list(COLOURS)


def test_a_confirmed_label_is_not_suggested_again(root, tmp_path):
    def suspects():
        return {
            one.path for one in auditing.audit(helpers.start(root, "audit"), None, None).suspects
        }

    assert suspects() == {"blue/wrong0.png", "blue/wrong1.png"}
    apply(root, tmp_path, "path,label\nblue/wrong0.png,blue\n")
    assert suspects() == {"blue/wrong1.png"}


def test_an_export_lists_what_waits_and_only_its_edits_count(source, root, tmp_path):
    put(source / "green/twice.png", (source / "red/0.png").read_bytes())
    helpers.shard(source, root, {"data.accept_change": ""})
    put(tmp_path / "new/=1+1.png", picture("new", COLOURS["green"]))
    put(tmp_path / "new/bad.png", b"no image")

    def export(name):
        result = reviewing.export(
            ReviewSession(str(root), [str(tmp_path / "new")]), str(tmp_path / name)
        )
        assert "bad.png" in result.notes[0]
        return list(csv.DictReader(io.StringIO((tmp_path / name).read_text())))

    rows = export("first.csv")
    assert [row["queue"] for row in rows] == ["copies", "suspects", "suspects", "unlabelled"]
    assert [row["suggestion"] for row in rows[1:]] == ["red", "red", "green"]
    assert {row["label"] for row in rows} == {""}
    filled = "".join(
        f"{row['path']};{label}\r\n"
        for row, label in zip(rows, ["red"] * 3 + ["green"], strict=True)
    )
    assert apply(root, tmp_path, f"\ufeffPath;Label\r\n{filled}").decisions == 4
    assert helpers.shard(source, root)["counts"]["rejected"] == 0

    assert [row["label"] for row in export("second.csv")] == ["red", "red", "red", "green"]
    apply(root, tmp_path, "path,label\nblue/wrong0.png,green\n")
    assert reviewing.apply(str(root), str(tmp_path / "second.csv"), "").decisions == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("red/2.png,Red", "Did you mean 'red'"),
        ("nowhere.png,red", "no image at nowhere.png"),
        ("red/0.png,green", "An earlier row"),
    ],
)
def test_a_table_with_a_bad_row_changes_nothing(root, tmp_path, row, message):
    with pytest.raises(shardline.InputError, match=f"row 3: .*{message}"):
        apply(root, tmp_path, f"path,label\nred/0.png,blue\n{row}\n")
    assert logs.decisions(str(root)).length() == 0


def test_two_sessions_at_once_lose_nothing_and_a_damaged_entry_is_restored(root, tmp_path):
    new = helpers.make_source(tmp_path / "new", 8)
    sessions = [ReviewSession(str(root), [str(new)]) for _ in range(2)]
    for session in sessions:
        session.fill()

    def decide(session, items):
        for item in items:
            deciding.save(session, "somebody", [(item, item.suggested)])

    items = sessions[0].waiting("unlabelled")
    threads = [threading.Thread(target=decide, args=(sessions[n], items[n::2])) for n in range(2)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert [session.waiting("unlabelled") for session in sessions] == [[], []]

    put(root / "log/decisions/00000003.json", b"{")
    assert not maintaining.verify(str(root)).ok
    assert maintaining.repair(str(root)).ok
    assert len(ReviewSession(str(root)).log.standing) == 24


def test_several_labels_go_out_and_in_and_keep_the_user_s_columns(source, tmp_path, tiny_weights):
    rows = (
        f"source/{f.parent.name}/{f.name},{f.parent.name};any,c{len(f.name)}\n"
        for f in source.glob("*/*")
    )
    table, root = (
        put(tmp_path / "all.csv", ("path,labels,camera\n" + "".join(rows)).encode()),
        tmp_path / "several",
    )
    helpers.run(table, root, tiny_weights)
    put(tmp_path / "new.png", picture("new"))
    apply(root, tmp_path, 'path,label\nnew.png,"[""red"", ""blue""]"\nsource/red/0.png,[]\n')
    helpers.shard(table, root)
    index = {path.rpartition("-")[2]: image for path, image in helpers.index(root).items()}
    assert (index["new.png"].label, index["new.png"].user_values) == ('["blue", "red"]', ("",))
    assert (index["source/red/0.png"].label, index["source/red/0.png"].user_values) == (
        "[]",
        ("c5",),
    )


def test_an_image_that_is_left_out_does_not_come_back_without_its_label(source, root, tmp_path):
    more = helpers.make_source(tmp_path / "more", 2, {"new": (9, 99, 99)})
    put(more / "again.png", (source / "blue/wrong1.png").read_bytes())
    apply(root, tmp_path, "path,label\nblue/wrong1.png,(Leave out)\n")
    counted = helpers.shard(source, root, {"data.unlabelled": str(more)})["unlabelled"]
    assert (counted["written"], counted["ignored"]) == (2, 1)
