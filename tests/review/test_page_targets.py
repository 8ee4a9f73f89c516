"""In a real browser, a decision applies to the image that the person sees, and to no other."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect

from shardline.datasets.decision_log import Decisions
from shardline.registry import captures
from tests import helpers
from tests.helpers import picture, put, until
from tests.review.test_capture import STRANGE, ask
from tests.review.test_decisions import apply
from tests.review.test_page import browser, needs_browser, press, reviewing
from tests.serving.server import serving

pytestmark = needs_browser


@pytest.fixture(scope="module")
def opened():
    with browser() as function:
        yield function


@pytest.fixture
def page_on(opened, tmp_path):
    """Opens the queue of 12 unlabelled pictures as a reviewer. All pages share one server."""
    new = helpers.make_source(tmp_path / "new", 4)
    with contextlib.ExitStack() as stack:
        urls = {}

        def page_on(root, who="ann"):
            if root not in urls:
                urls[root] = stack.enter_context(reviewing("--root", root, new))[0]
            page = stack.enter_context(contextlib.closing(opened(urls[root])))
            page.locator("#who").fill(who)
            page.locator("#who").blur()
            expect(page.locator("#queues")).to_contain_text("Unlabelled 12")
            if who != "ann":
                open_queue(page, "Unlabelled", 0)
                expect(page.locator("#empty")).to_contain_text("ann has 12 images on the screen.")
                page.locator("#share").click()
                expect(cards(page)).to_have_count(12)
            else:
                open_queue(page, "Unlabelled", 12)
            return page

        yield page_on


def open_queue(page, title, count):
    expect(page.locator("#grid")).not_to_have_attribute("aria-busy", "true")
    page.locator("#queues").get_by_text(title).click()
    expect(cards(page)).to_have_count(count)


def cards(page):
    return page.locator("#grid figure:not(.done)")


def ids(pictures):
    return [source[-32:] for source in pictures.evaluate_all("all => all.map(one => one.src)")]


def previewed(page):
    return ids(page.locator("#large:visible, #chosen img:visible"))


def label(page, name):
    press(page, "l")
    page.keyboard.type(f"{name}\n")


def saved(root):
    return {id: decision.labels for id, decision in Decisions(str(root)).standing.items()}


def says(page, text):
    expect(page.locator("#status")).to_contain_text(text)


@contextlib.contextmanager
def holding(page, route):
    """The server's replies on this route are late: they arrive when the block ends."""
    page.evaluate(
        """route => {
            const [usual, { promise, resolve }] = [fetch, Promise.withResolvers()];
            window.fetch = async (to, body) => (to === route && (await promise), usual(to, body));
            window.release = resolve;
        }""",
        route,
    )
    yield
    page.evaluate("release()")


def test_the_label_goes_to_what_is_previewed_after_clicks_and_with_a_selection(page_on, root):
    page = page_on(root)
    first, second, third, *_ = ids(page.locator("#grid img"))
    for at in (0, 1):
        cards(page).nth(at).click()
    assert previewed(page) == [second]
    label(page, "olive")
    says(page, "Saved 1")
    assert saved(root) == {second: ["olive"]}

    cards(page).nth(0).click()
    press(page, " ", "ArrowRight", "ArrowRight", " ", "ArrowRight")
    assert previewed(page) == [first, third]
    press(page, "x")
    says(page, "Saved 2")
    assert saved(root) == {second: ["olive"], first: None, third: None}


def test_enter_presses_the_focused_button_and_a_double_click_decides_once(page_on, root):
    page = page_on(root)
    (first,) = previewed(page)
    page.get_by_role("button", name="Leave out").focus()
    press(page, "Enter")
    says(page, "Saved 1")
    assert saved(root) == {first: None}

    page.get_by_role("button", name="Accept").hover()
    for count in (1, 2):  # The second click comes when the next image is there.
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(cards(page)).to_have_count(10)
    page.locator("#queues").get_by_text("Suspect labels").focus()
    with page.expect_response("**/view"):  # The counts are drawn again.
        pass
    press(page, "Enter")
    expect(cards(page)).to_have_count(2)
    assert len(saved(root)) == 2


def test_keys_that_are_pressed_during_a_search_or_a_save_do_nothing(page_on, root):
    page = page_on(root)
    with holding(page, "/view"):
        press(page, "s")
        says(page, "Searching")
        press(page, "Enter", "x", "a", "Enter")
        label(page, "fox")
        says(page, "Not saved")
    says(page, "Esc goes back")
    (first,) = previewed(page)
    with holding(page, "/decide"):
        press(page, "x", "x", "Enter")
    says(page, "Saved 1")
    press(page, "Escape")
    expect(page.locator("#grid h2")).to_have_count(3)
    assert saved(root) == {first: None}


def test_with_several_labels_saving_one_image_keeps_the_edits_on_others(
    page_on, source, tmp_path, tiny_weights
):
    rows = (f"source/{f.parent.name}/{f.name},{f.parent.name};any\n" for f in source.glob("*/*"))
    table = put(tmp_path / "all.csv", ("path,labels\n" + "".join(rows)).encode())
    helpers.run(table, root := tmp_path / "several", tiny_weights)
    page = page_on(root)
    first, second, *_ = ids(page.locator("#grid img"))
    for at, name in enumerate(["dent", "rust"]):
        cards(page).nth(at).click()
        label(page, name)
        expect(cards(page).nth(at)).to_contain_text(name)
    press(page, "Enter")
    says(page, "Saved 1")
    cards(page).filter(has=page.locator(f"img[src$='{first}']")).click()
    press(page, "Enter")
    expect(cards(page)).to_have_count(10)
    assert "dent" in saved(root)[first]
    assert "rust" in saved(root)[second]


def test_a_stale_grid_overwrites_nobody_and_undo_says_what_it_did(page_on, root, tmp_path):
    ann, bob = page_on(root), page_on(root, "bob")
    (first,), path = previewed(ann), cards(ann).first.get_attribute("title")
    with holding(bob, "/view"):
        label(ann, "olive")
        says(ann, "Saved 1")
        press(bob, "Shift+ArrowRight", "x")
        says(bob, "Saved 1: left out. Not saved 1: ann was first, with “olive”.")
    assert saved(root)[first] == ["olive"]

    result = apply(root, tmp_path, f"path,label\nnew/{path},teal\n")
    assert "replace earlier ones by 'ann'" in result.notes[0]
    press(ann, "u")
    says(ann, "Nothing changed: a later decision by")
    assert saved(root)[first] == ["teal"]
    press(bob, "u")
    says(bob, "Undone.")
    assert list(saved(root)) == [first]


def test_captures_that_could_not_be_read_appear_later_and_an_evicted_one_blocks_no_other(
    opened, root, tmp_path
):
    with serving("--root", root, "--capture") as client:
        images = [ask(client, picture(n, STRANGE))["id"][:32] for n in range(3)]
        records = [until(lambda id=id: captures.find(str(root), id)) for id in images]
    late = root / f"review/captured/{images[0]}.json"
    whole = shutil.copy(late, tmp_path)
    late.write_bytes(b"{")
    with reviewing("--root", root) as (url, _), contextlib.closing(opened(url)) as page:
        expect(page.locator("#queues")).to_contain_text("Captured 2")
        shutil.copy(whole, late)
        expect(page.locator("#queues")).to_contain_text("Captured 3")
        open_queue(page, "Captured", 3)
        (root / records[1].file).unlink()
        press(page, "Shift+ArrowRight", "Shift+ArrowRight", "Enter")
        says(page, "Not saved 1: its file cannot be read")
    assert saved(root).keys() == {images[0], images[2]}


def test_cards_keep_their_places_and_an_undo_outlasts_a_reload(page_on, root):
    ann, bob = page_on(root), page_on(root, "bob")
    figures = ann.locator("#grid figure")
    places = [figure.bounding_box() for figure in figures.all()]
    press(ann, "Enter")
    says(ann, "Saved 1")
    cards(bob).last.click()
    label(bob, "olive")
    expect(figures.last).to_have_text("✓ oliveby bob")
    assert [figure.bounding_box() for figure in figures.all()] == places
    ann.reload()
    expect(ann.locator("#queues")).to_contain_text("Unlabelled 10")
    expect(ann.locator("#grid")).to_have_attribute("aria-busy", "false")
    press(ann, "u")
    says(ann, "Undone.")
    assert list(saved(root).values()) == [["olive"]]
