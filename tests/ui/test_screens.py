"""Each screen of `shardline ui`, with the real server and a real browser."""

import csv
import re
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from shardline.datasets.decision_log import Decisions
from shardline.registry import captures, champion, journal, outcomes
from shardline.serving import capture
from shardline.steps import maintaining
from tests import helpers
from tests.backbones.test_class_names import SIGLIP
from tests.helpers import COLOURS, picture, put, until
from tests.review.test_capture import STRANGE, ask
from tests.review.test_page import HOSTILE, needs_browser, press, reviewing
from tests.review.test_page_targets import cards, ids, label, saved, says
from tests.serving.server import serving
from tests.ui.conftest import PHONE, SETTINGS, serious_faults, write_source

pytestmark = needs_browser


def runs_of(root):
    return [outcomes.summary(run) for run in journal.all_runs(str(root))]


def confirm(page, title, reason="because"):
    page.get_by_role("button", name=title).click()
    page.locator("#reason").fill(reason)
    press(page, "Enter")


def counts(page, count):
    expect(page.locator("#place")).to_contain_text(f" of {count:,}.")
    expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")


def every_page(root):
    run = f"runs/{runs_of(root)[-1].id}/"
    reports = (run + name for name in ("report.html", "data.html", "model-card.html"))
    return ["overview", "runs", run, *reports, "images", "review", "decisions"]


def check_pages(page, addresses):
    base = re.match(r"http://[^/]+/", page.url)[0]
    for address in addresses:
        assert page.goto(base + address).ok
        if address in ("images", "review"):
            expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")
        assert serious_faults(page) == [], address


@pytest.mark.parametrize("options", [{}, PHONE | {"color_scheme": "dark"}], ids=["desk", "phone"])
def test_every_screen_and_report_is_accessible_and_fits(visit, root, options):
    page = visit(root, "images", **options)
    counts(page, 198)
    press(page, "l")
    assert serious_faults(page) == []
    page.keyboard.type("green\n")
    says(page, "Saved 1")
    check_pages(page, every_page(root))


def test_the_overview_marks_each_event_and_a_person_rolls_back_and_promotes(visit, root):
    first, second, refused = (run.training.model for run in runs_of(root))
    page, stale = visit(root), visit(root, "runs")
    expect(page.locator("header")).to_contain_text(f"The champion is {second}")
    marks = page.locator("svg g:has(title)")
    assert marks.evaluate_all("all => all.map(g => g.className.baseVal)") == [
        *("promotion", "promotion", "refusal"),
    ]
    stale.get_by_role("button", name="Roll back").click()
    page.locator("#who").fill("ann")
    confirm(page, "Roll back", "")
    assert champion.current(str(root)).model == second, "a reason is required"
    page.locator("#reason").fill(HOSTILE)
    press(page, "Enter")
    expect(page.locator("svg .rollback")).to_have_count(1)
    entry = champion.history(str(root))[-1]
    assert (entry.model, entry.who) == (first, "ann")
    assert entry.reason.endswith(HOSTILE)
    stale.locator("#reason").fill("too")
    press(stale, "Enter")
    expect(stale.locator("#refusal")).to_contain_text("The champion has changed")

    page.locator("table a").first.press("Enter")
    confirm(page, "Promote this model")
    expect(page.locator("header")).to_contain_text(f"The champion is {refused}")
    assert f"The champion is model {refused}" in (root / "index.html").read_text()


@pytest.mark.slow
def test_a_run_is_started_a_change_accepted_and_the_run_outlives_the_server(visit, tmp_path):
    table, root = write_source(tmp_path / "source", 60), tmp_path / "own"
    helpers.run(table, root, SETTINGS)
    write_source(tmp_path / "source", 40)
    page = visit(root, "runs", **PHONE)
    confirm(page, "Start a run", "new images")
    expect(page.locator("header")).to_contain_text("changed suspiciously")
    expect(page.locator("header")).to_contain_text("new images")
    confirm(page, "Accept this change", "we deleted those")
    expect(page.locator("h1")).to_have_text("Under way")
    expect(page.locator(".steps")).to_contain_text("evaluate")
    visit.server.kill()
    until(lambda: runs_of(root)[-1].status == "promoted")
    assert [run.status for run in runs_of(root)] == ["promoted", "failed", "promoted"]
    until(lambda: (root / "index.html").read_text().count("report.html") == 2)
    assert maintaining.verify(str(root)).ok


def test_images_are_filtered_corrected_in_place_and_undone_later(visit, root):
    page = visit(root, "images")
    counts(page, 198)
    page.get_by_label("Class", exact=True).select_option("blue")
    counts(page, 73)
    page.get_by_label("Slice").select_option(label="north")
    counts(page, 40)
    page.get_by_label("File name").fill("IMG/2-")
    press(page, "Enter")
    counts(page, 7)
    page.locator("#who").fill("ann")
    cards(page).first.click()
    press(page, "a", "l")
    expect(page.locator("#choosing")).to_contain_text("Label 7 images asNow: blue (7)")
    page.keyboard.type("green\n")
    says(page, "Saved 7")
    cards(page).first.click()
    label(page, "olive")
    says(page, "Saved 1")
    assert sorted(saved(root).values()) == [["green"]] * 6 + [["olive"]]
    page.reload()
    expect(page.locator("#empty")).to_contain_text("No image matches")

    page.get_by_role("link", name="Decisions").click()
    page.get_by_label("Person").select_option("ann")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".entry").last).to_contain_text("greenwas blue")
    page.get_by_role("button", name="Undo").nth(1).click()
    page.locator("#confirm").click()
    expect(page.get_by_role("status")).to_contain_text("Undone for 6 only")
    assert list(saved(root).values()) == [["olive"]]
    page.get_by_role("link", name="1 image").click()
    expect(cards(page)).to_have_text(["✓ oliveby ann"])


def test_a_cell_opens_its_images_and_likeness_works_when_the_source_has_moved(visit, tmp_path):
    root = tmp_path / "own"
    ended = helpers.run(write_source(tmp_path / "source", 60), root, SETTINGS)
    shutil.rmtree(tmp_path / "source")
    rows = csv.DictReader(Path(ended["evaluation"]["predictions"]).read_text().splitlines())
    wrong = {row["id"] for row in rows if (row["label"], row["predicted"]) == ("blue", "green")}
    page = visit(root, f"runs/{ended['id']}/")
    page.get_by_title("blue, predicted as green").click()
    counts(page, len(wrong))
    assert set(ids(page.locator("#grid img"))) == wrong
    until(lambda: page.evaluate("large.naturalWidth"))

    page.get_by_role("button", name="Search").click()
    counts(page, 180)
    page.locator('#grid figure[title^="img/0-"]').first.click()
    press(page, "s")
    says(page, "Esc goes back")
    assert set(page.locator("#grid figcaption b").all_inner_texts()) == {HOSTILE}


def test_by_touch_a_dialog_is_cancelled_and_a_file_gets_its_answer(visit, root):
    page = visit(root, "images", **PHONE)
    counts(page, 198)
    for cancel in (
        page.get_by_role("button", name="Cancel").tap,
        lambda: page.touchscreen.tap(5, 790),
    ):
        page.get_by_role("button", name="Label").tap()
        expect(page.locator("#choosing")).to_be_visible()
        cancel()
        expect(page.locator("#choosing")).to_be_hidden()
    assert saved(root) == {}

    drop = """([bytes, name]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(drop, [list(b"junk"), "a.png"])
    expect(page.locator("#answer")).to_contain_text("cannot be read")
    page.evaluate(drop, [list(picture("new", COLOURS["red"])), HOSTILE])
    expect(page.locator("#answer")).to_have_text(HOSTILE)
    expect(page.locator("#answerPictures img")).to_have_count(2)
    assert serious_faults(page) == []


def test_review_follows_captures_and_a_new_champion_and_two_servers_share_the_work(visit, root):
    ann = visit(root, "review")
    expect(ann.locator("#queues")).to_contain_text("Captured 0")
    with serving("--root", root, "--capture") as client:
        images = [ask(client, picture(n, STRANGE))["id"][:32] for n in range(60)]
        until(lambda: captures.find(str(root), images[-1]))
    waiting = {id for id in images if not captures.find(str(root), id).is_sample}
    expect(ann.locator("#queues")).to_contain_text(f"Captured {len(waiting)}")
    ann.get_by_role("button", name="Captured").click()
    counts(ann, len(waiting))
    hers = set(ids(ann.locator("#grid img")))
    with reviewing("--root", root) as (url, _), httpx.Client(base_url=url, trust_env=False) as bob:

        def view(**asked):
            return bob.post("/view", json={"browser": "bob", "queue": "captured", **asked}).json()

        until(lambda: {item["id"] for item in view()["items"]} == waiting - hers)
        until(
            lambda: (
                view(like=[min(waiting)], shares=True, only=None, shown=[]).get("count", 0) >= 60
            )
        )

    refused = runs_of(root)[-1].training.model
    helpers.cli("promote", refused, "--root", root)
    says(ann, f"now come from model {refused}")
    assert set(ids(ann.locator("#grid img"))) == hers
    label(ann, "yellow")
    says(ann, "Saved 1")
    ann.get_by_role("link", name="Overview").click()
    expect(ann.locator(".tiles")).to_contain_text("wait for review")


def test_correcting_an_image_that_review_added_keeps_it_in_its_split(visit, root):
    with serving("--root", root, "--capture") as client:
        images = (ask(client, picture(n, COLOURS["blue"]))["id"][:32] for n in range(500))
        sampled = next(id for id in images if capture.splits.position(f"sample {id}") < 0.02)
        until(lambda: captures.find(str(root), sampled))
    page = visit(root, "review")
    page.get_by_role("button", name="Random sample 1").click()
    counts(page, 1)
    press(page, "Enter")
    says(page, "Saved 1")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".tiles")).to_contain_text("100.0%right in production")
    expect(page.locator(".tiles")).to_contain_text("need review in production")

    shutil.rmtree(root / "review/captured")
    later = visit(shutil.copytree(root, root.with_name("later")), "images?decision=1")
    counts(later, 1)
    label(later, "green")
    says(later, "Saved 1")
    decision = Decisions(str(root.with_name("later"))).standing[sampled]
    assert (decision.labels, decision.sampled_answer) == (["green"], ["blue"])


def test_with_several_labels_confused_classes_open_and_a_label_is_removed(visit, tmp_path):
    rows = ["path,labels"]
    for n in range(240):
        name = list(COLOURS)[n % 3]
        put(tmp_path / f"source/{n}.png", picture(n, COLOURS[name]))
        rows.append(f"{n}.png,{'blue' if name == 'green' and n % 5 == 0 else name};any")
    root, table = tmp_path / "own", put(tmp_path / "source/all.csv", "\n".join(rows).encode())
    ended = helpers.run(table, root, helpers.QUICK)
    report = Path(ended["evaluation"]["report"]).read_text()
    assert "<tr><td>blue</td><td>green</td>" in report
    assert "The heat map is of green" in report
    assert "The heat map is of any" not in report
    page = visit(root, f"runs/{ended['id']}/")
    page.get_by_title("blue, predicted as green").click()
    expect(cards(page).first).to_contain_text("any, blue")
    expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")
    label(page, "blue")
    says(page, "Enter saves")
    press(page, "Enter")
    says(page, "Saved 1: any.")
    check_pages(page, ["overview", f"runs/{ended['id']}/report.html", "decisions"])


@pytest.mark.slow
def test_two_hundred_classes_on_a_phone_and_in_a_bucket(visit, tmp_path, gcs):
    colours = {f"a long name of class {n}": (n, 7 * n % 256, 31 * n % 256) for n in range(200)}
    for split, start in (("train", 0), ("test", 2)):
        helpers.make_source(tmp_path / "source" / split, 2 - start // 2, colours, start)
    helpers.run(tmp_path / "source", local := tmp_path / "own", helpers.QUICK)
    page = visit(root := gcs.upload(local, "root"), "images", **PHONE)
    counts(page, 600)
    label(page, "class 199")
    says(page, "Saved 1: a long name of class 199.")
    assert list(saved(root).values()) == [["a long name of class 199"]]
    check_pages(page, every_page(local))
    page.goto(page.url.replace("decisions", every_page(local)[3]))
    assert page.locator("td", has_text="a long name").first.bounding_box()["width"] > 100


def test_a_root_with_no_model_opens_and_a_user_s_index_is_left_alone(visit, tmp_path):
    root, table = tmp_path / "own", write_source(tmp_path / "source", 20)
    helpers.shard(table, root, SETTINGS)
    page = visit(root)
    expect(page.locator("h1")).to_have_text("There is no champion yet")
    page.get_by_role("link", name="Images", exact=True).click()
    counts(page, 60)
    assert page.goto(page.url.replace("images", "runs/nothing/")).status == 404
    put(root / "index.html", b"mine")
    model = helpers.train(root, SETTINGS)["model"]
    helpers.cli("promote", model, "--root", root)
    assert (root / "index.html").read_text() == "mine"


@pytest.mark.parametrize(
    "backbone", [SIGLIP | {"model.name": "auto"}, helpers.QUICK], ids=["its own", "a second one"]
)
def test_words_rank_the_images_as_the_command_does(tmp_path, backbone):
    source, root = helpers.make_source(tmp_path / "source", 20), tmp_path / "own"
    helpers.run(source, root, backbone)
    flags = "--root", root, *helpers.flags(SIGLIP)
    with (
        reviewing(*flags, command="ui") as (url, _),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):

        def found():
            view = client.post("/view", json={"filters": {"words": "a red bolt"}}).json()
            return view["count"] == 60 and [str(source / item["path"]) for item in view["items"]]

        ranked = until(found)
    listed = helpers.cli_json("similar", "--text", "a red bolt", "--in", source, *flags)
    assert ranked[:10] == [one["source"] for one in listed[:10]]
