"""`shardline forget`."""

import os
import pty
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest
from PIL import Image

import shardline
from shardline import InputError
from shardline.erasing import eraser
from shardline.records import logs
from shardline.settings import Retention
from shardline.steps import forgetting, maintaining, promoting, scanning, sharding
from tests import helpers
from tests.erasing.conftest import SIZE, plant, use_everything
from tests.erasing.traces import NAME, Traces, planted
from tests.helpers import put
from tests.serving.server import serving


def forget(root, *paths, where=()):
    planned = forgetting.plan(str(root), list(map(str, paths)), where)
    eraser.erase(str(root), planned)
    assert maintaining.verify(str(root)).ok
    return planned.requested


def test_nothing_is_left_and_the_root_goes_on_working(used):
    root, traces = used.root, used.traces
    assert traces.areas("name") >= {"shards", "datasets", "scans", "runs", "review", "log", "cache"}
    assert traces.areas("pixels") == {"shards", "runs", "review"}
    assert traces.areas("features") == {"features"}
    older, champion = (
        entry.model for entry in reversed(list(logs.champions(str(root)).newest_first()))
    )
    helpers.cli("pin", older, "--root", root)
    helpers.cli("status", champion, "--root", root, "--csv", table := root.parent / "images.csv")
    source, stored = helpers.contents(used.source), helpers.contents(root)

    command = ["forget", *used.files, *used.served, "--root", root]
    planned = helpers.cli_json(*command, "--dry-run")
    assert helpers.contents(root) == stored
    done = helpers.cli(*command, "--json")
    assert f"Erasing wins over the pin on model {older}" in done.stderr
    assert planned == {**logs.erasures(str(root)).last().erased.model_dump(), "dry_run": True}
    assert (planned["forgotten"], planned["captures"], planned["champion"]) == (5, 3, champion)
    assert (set(planned["models"]), planned["exports"]) == ({older, champion}, [str(table)])
    assert traces.find() == set()
    assert helpers.contents(used.source) == source
    assert maintaining.verify(str(root)).ok

    assert promoting.rollback(str(root)).champion == older
    assert shardline.Classifier.load(root).predict([used.source / "red/0.png"])[0].label == "red"
    promoting.promote_by_hand(str(root), champion)
    ended = helpers.run(used.source, root, helpers.QUICK | {"train.warm_start": True})
    assert (ended["dataset"]["counts"]["found"], ended["dataset"]["decoded"]) == (126, 0)
    assert (ended["training"]["parent"], ended["training"]["reused"]) == (None, False)
    assert (
        "2 files are not read, because `shardline forget` erased them." in ended["dataset"]["notes"]
    )
    with serving("--root", root, "--capture") as client:
        (answer,) = client.post("/predict", content=planted("waiting")).json()["predictions"]
        assert (
            client.post("/feedback", json={"id": answer["id"], "label": "red"}).status_code == 404
        )
    assert {kind for kind, name in traces.find() if "cache/ids-" not in name} == set()


def test_only_the_files_that_held_the_image_change(used):
    holding = {
        used.root / name for _, name in Traces(used.root, [used.files[1].read_bytes()]).find()
    }
    before = helpers.contents(used.root)
    forget(used.root, f"red/{NAME}-2.png")
    after = helpers.contents(used.root)
    changed = {path for path in before if after.get(path) != before[path]}
    assert {path.name for path in changed - holding if path.suffix != ".json"} <= {"heads"}
    assert len([path for path in changed if path.suffix == ".tfrecord"]) <= 2
    assert used.traces.areas("name"), "the other planted images stay"


@pytest.mark.slow
def test_on_cloud_storage(gcs, tmp_path):
    files = plant(source := helpers.make_source(tmp_path / "source", **SIZE))
    served = use_everything(source, root := "gs://bucket/root", helpers.QUICK)
    traces = Traces(root, [*(file.read_bytes() for file in files), *served])
    assert traces.areas("pixels") == {"shards", "runs", "review"}
    forget(root, *files, *(f"{NAME}-served-{n}.png" for n in range(3)))
    assert traces.find() == set()


@pytest.mark.slow
def test_a_kill_at_any_point_damages_nothing_and_the_work_is_resumed(used, tmp_path):
    """Copies the root before each change to a file, which is what a kill there would leave."""
    copies, lock, is_erasing = [], threading.RLock(), [True]

    def copy_before_change(event, _):
        if is_erasing and event in ("os.rename", "os.remove", "os.link") and lock.acquire():
            copies.append(tmp_path / f"killed-{len(copies)}")
            subprocess.run(["cp", "-al", used.root, copies[-1]], check=False)
            lock.release()

    planned = forgetting.plan(str(used.root), [*map(str, used.files), *used.served], [])
    sys.addaudithook(copy_before_change)
    try:
        eraser.erase(str(used.root), planned)
    finally:
        is_erasing.clear()
    assert len(copies) > 80
    for root in copies:
        assert maintaining.verify(str(root)).damaged == []
    for root in copies[1::8]:
        eraser.resume(str(root))
        used.traces.root = str(root)
        assert used.traces.find() == set()
        assert maintaining.verify(str(root)).ok
        assert logs.erasures(str(root)).length() == 1
    again = helpers.cli_json("forget", *used.files, *used.served, "--root", copies[40])
    assert again == planned.requested.model_dump()


def test_by_a_column_with_near_duplicates_and_slices(tmp_path, root):
    source = helpers.make_source(tmp_path / "source", **SIZE)
    files = [put(source / f"red/{NAME}-{n}.png", planted(n, (96, 80))) for n in range(12)]
    Image.open(files[0]).resize((64, 53)).save(copy := source / "red/smaller.jpg", quality=90)
    rows = [
        f"{path.relative_to(source)},{path.parent.name},{NAME if path in files else f'c{n % 3}'}"
        for n, path in enumerate(sorted(source.glob("*/*")))
    ]
    table = put(source / "labels.csv", "\n".join(["path,label,shop", *rows]).encode())
    settings = helpers.QUICK | {"data.slices": ["shop"], "data.group_column": "none"}
    assert NAME in helpers.run(table, root, settings)["evaluation"]["slices"]["shop"]
    traces = Traces(root, [file.read_bytes() for file in (*files, copy)])
    for condition, message in (("shop", "expects"), ("city=Oslo", "'shop'"), ("shop=c9", "No im")):
        with pytest.raises(InputError, match=message):
            forget(root, where=[condition])
    erased = forget(root, where=[f"shop = {NAME}"])
    assert (erased.forgotten, erased.near_duplicates) == (13, 1)
    assert traces.find() == set()
    assert helpers.run(table, root, settings)["dataset"]["counts"]["written"] == 120
    assert {kind for kind, _ in traces.find()} <= {"id"}


@pytest.mark.parametrize("given", ["labels.csv", "."])
@pytest.mark.parametrize(
    ("column", "flags"), [("patient", []), ("buyer", ["--set=data.group_column=buyer"])]
)
def test_by_the_column_that_gives_the_groups(tmp_path, root, given, column, flags):
    source = helpers.make_source(tmp_path / "source", **SIZE)
    rows = [
        f"{path.relative_to(source)},{path.parent.name},P{n % 30}"
        for n, path in enumerate(sorted(source.glob("*/*")))
    ]
    put(source / "labels.csv", "\n".join([f"path,label,{column}", *rows]).encode())
    helpers.cli_json("shard", source / given, "--root", root, *flags)
    with pytest.raises(InputError, match=f"no column 'video'.*'{column}'.*--where group=P7"):
        forget(root, where=["video=P7"])
    for condition in (f"{column}=P7", "group=P8"):
        assert forget(root, where=[condition]).forgotten == 4


def test_a_value_matches_however_its_accents_are_encoded(tmp_path, root):
    source = helpers.make_source(tmp_path / "source", **SIZE)
    names = ["M\u00fcller", "Mu\u0308ller", "Muller", "Meier"]
    rows = [
        f"{path.relative_to(source)},{path.parent.name},{names[n % 4]}"
        for n, path in enumerate(sorted(source.glob("*/*")))
    ]
    table = put(source / "labels.csv", "\n".join(["path,label,shop", *rows]).encode())
    helpers.cli_json("shard", table, "--root", root)
    planned = forgetting.plan(str(root), [], [f"shop={names[0]}"])
    assert planned.requested.forgotten == 60
    assert set(names) & set(planned.marks.words) == set(names[:2])


def test_a_resized_copy_finds_the_original_and_its_capture(tmp_path, root):
    file = plant(source := helpers.make_source(tmp_path / "source", **SIZE))[1]
    helpers.run(source, root, helpers.QUICK | {"data.image_size": 40})
    with serving("--root", root, "--capture") as client:
        client.post("/predict", content=helpers.encode(Image.open(file), "JPEG", quality=95))
    Image.open(file).resize((96, 80)).save(mine := tmp_path / "mine.png")
    erased = forget(root, mine)
    assert (erased.forgotten, erased.near_duplicates, erased.captures) == (3, 2, 1)
    assert f"red/{NAME}-2.png" not in helpers.index(root)


def test_an_archive_and_its_label_file(tmp_path, root):
    def write(count):
        with zipfile.ZipFile(archive, "w") as file:
            names = {f"{n}.png": name for n, name in enumerate([*helpers.COLOURS] * count)}
            for path, name in names.items():
                file.writestr(f"images/{path}", helpers.picture(path, helpers.COLOURS[name]))
            file.writestr(f"images/{NAME}.png", planted(0))
            rows = [
                f"images/{path},{name}" for path, name in {f"{NAME}.png": "red", **names}.items()
            ]
            file.writestr("labels.csv", "\r\n".join(["path,label", *rows]))

    archive = tmp_path / "photos.zip"
    write(20)
    helpers.shard(archive, root)
    traces = Traces(root, [planted(0)])
    assert "unpacked" in traces.areas("pixels") & traces.areas("name")
    forget(root, archive / "images" / f"{NAME}.png")
    for count in (20, 21):
        assert traces.find() == set()
        if count == 21:
            write(count)
        counts = helpers.shard(archive, root)["counts"]
        assert (counts["written"], counts["rejected"]) == (3 * count, 0)
    assert traces.find() == set()
    assert maintaining.verify(str(root)).ok


def test_a_run_that_overlaps_it_does_not_bring_the_image_back(used):
    run = helpers.start(used.root, "shard", used.source)
    listing = scanning.scan(run).listing
    saved = shutil.copytree(used.root / "scans" / listing, used.root.parent / "in memory")
    forget(used.root, *used.files, *used.served)
    shutil.copytree(saved, used.root / "scans" / listing)
    sharding.shard(run)
    assert "shards" in used.traces.areas("name")
    maintaining.prune(str(used.root), Retention())
    assert used.traces.find() == set()


def test_what_a_repair_has_set_aside_is_erased_too(used):
    shard = used.root / helpers.index(used.root)[f"red/{NAME}-2.png"].shard
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(shardline.ShardlineError, match="Nothing was erased, because"):
        forget(used.root, used.files[1])
    assert maintaining.repair(str(used.root)).ok
    own = put(used.root / "damaged/notes.txt", b"mine")
    assert "damaged" in used.traces.areas("pixels")
    forget(used.root, *used.files, *used.served)
    assert used.traces.find() == set()
    assert own.exists()


def test_a_terminal_is_asked_first_and_a_wrong_path_erases_nothing(used):
    before = helpers.contents(used.root)
    failed = helpers.cli("forget", used.files[0], "red/nobody.png", "--root", used.root, status=2)
    assert "There is no image at red/nobody.png" in failed.stderr
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    command = helpers.command_line(
        "forget", used.files[0], "--root", used.root, python=sys.executable
    )
    assert (
        subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, check=False).returncode
        == 2
    )
    assert b"Erase? [y/N]" in os.read(ours, 10_000)
    assert helpers.contents(used.root) == before
