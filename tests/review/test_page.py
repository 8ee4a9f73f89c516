"""The review page, with the real server and a real browser."""

import contextlib
import os
import re
import shutil
import subprocess

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from shardline.datasets.decision_log import Decisions
from shardline.registry import captures
from tests import helpers
from tests.helpers import picture, put, until
from tests.review.test_capture import STRANGE, ask
from tests.serving.server import serving

CHROMIUM = shutil.which("chromium")
HOSTILE = "<img src=x onerror=alert(1)>"

needs_browser = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="chromium is not on the PATH"
)


@contextlib.contextmanager
def reviewing(*arguments, command="review"):
    """The application's address, and its server's process."""
    command = helpers.command_line(command, "--port", "0", *map(str, arguments))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while " at http://" not in (line := process.stderr.readline()):
                assert line, "The page's server did not start"
                print(line, end="")
            yield line.split()[-1], process
        finally:
            process.kill()


@contextlib.contextmanager
def browser():
    """A function that opens a page. No page may fail, raise a dialog, or ask anybody else."""
    mishaps = []
    with sync_playwright() as playwright:
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=[only_here])

        def opened(url, **options):
            page = chromium.new_page(**options)
            page.on("pageerror", mishaps.append)
            page.on("dialog", mishaps.append)
            page.on("request", lambda asked: asked.url.startswith(url) or mishaps.append(asked.url))
            page.goto(url)
            return page

        expect.set_options(timeout=120_000)
        yield opened
    assert mishaps == []


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@needs_browser
@pytest.mark.slow
def test_what_is_served_is_labelled_by_keyboard_and_learnt(source, root, tiny_weights):
    yellows = [picture(n, STRANGE) for n in range(20)]
    with serving("--root", root, "--capture") as client, browser() as opened:
        answers = [
            client.post("/predict", files={"file": (f"{HOSTILE}.png", data)}) for data in yellows
        ]
        first = answers[-1].json()["predictions"][0]
        until(lambda: captures.find(str(root), first["id"][:32]))
        with reviewing("--root", root) as (url, process):
            ann = opened(url)
            expect(ann.locator("#queues")).to_contain_text(re.compile("Captured [1-9]"))
            ann.get_by_role("button", name="Captured").click()
            expect(ann.locator("#about")).to_contain_text(HOSTILE)
            bob = opened(url)
            expect(ann.locator("#queues")).to_contain_text("Suspect labels 2")
            for page, name in ((ann, "ann"), (bob, "bob")):
                page.locator("#who").fill(name)
                page.locator("#who").blur()
            bob.get_by_text("Suspect labels").click()
            expect(bob.locator("#grid figure")).to_have_count(2)
            press(bob, "x")
            expect(bob.locator("#grid figure:not(.done)")).to_have_count(1)
            press(bob, "u")
            expect(bob.locator("#status")).to_have_text("Undone.")
            press(bob, "a", "Enter")
            expect(bob.locator("#status")).to_have_text("Saved 2: red.")

            expect(ann.locator("#about")).to_contain_text(f"{HOSTILE}.png")
            press(ann, "h")
            expect(ann.locator("#nearest figure")).to_have_count(6)
            until(lambda: ann.evaluate("large.src.includes('/heat/') && large.naturalWidth"))
            count = ann.locator("#grid figure").count()
            press(ann, *["Shift+ArrowRight"] * count, "l")
            ann.keyboard.type(f"{HOSTILE}\n")
            expect(ann.locator("#status")).to_have_text(f"Saved {count}: {HOSTILE}.")
            process.kill()

        log = Decisions(str(root))
        assert sorted(entry.who for entry in log.entry_of.values()) == ["ann"] * count + ["bob"] * 2
        assert count > 15
        ended = helpers.run(source, root, tiny_weights)
        assert ended["status"] == "promoted"
        assert (
            ended["dataset"]["decisions"]["added"],
            ended["dataset"]["decisions"]["relabelled"],
        ) == (count, 2)
        until(lambda: client.get("/health").json()["model"] != first["model"])
        assert ask(client, picture("later", STRANGE))["label"] == HOSTILE


@needs_browser
@pytest.mark.slow
def test_a_folder_is_searched_by_likeness_and_a_failed_save_says_so(root, tmp_path):
    new = helpers.make_source(tmp_path / "new", 20)
    with reviewing("--root", root, new) as (url, process), browser() as opened:
        page = opened(url, viewport={"width": 390, "height": 800})
        page.get_by_text("Unlabelled 60").click()
        expect(page.locator("#place")).to_contain_text("1 to 48 of 60")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        press(page, "c")
        page.keyboard.type("gre\n")
        expect(page.locator("#grid h2")).to_have_text(["green"])
        press(page, "s")
        expect(page.locator("#grid h2")).to_have_text(["The most alike first"])
        assert set(page.locator("#grid figcaption b").all_inner_texts()[:10]) == {"green"}
        process.kill()
        press(page, "Enter")
        expect(page.locator("#status")).not_to_contain_text("Saved")
        expect(page.locator("#status")).to_contain_text("does not answer")


def test_it_answers_only_its_own_page(root, tmp_path):
    put(tmp_path / "new/a.png", picture("a"))
    with (
        reviewing("--root", root, tmp_path / "new") as (url, _),
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        assert "default-src 'self'" in client.get("/review").headers["content-security-policy"]
        (item,) = until(lambda: client.post("/view", json={"queue": "unlabelled"}).json()["items"])
        body, image = {"labels": {item["id"]: ["red"]}}, f"/picture/small/{item['id']}"
        for foreign in (
            {"Host": "rebound.example"},
            {"Origin": "http://elsewhere.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert client.post("/decide", json=body, headers=foreign).status_code == 403
            assert client.get(image, headers=foreign).status_code == 403
            assert client.post("/act", json={}, headers=foreign).status_code == 403
            assert client.get("/images?words=a", headers=foreign).status_code == 403
        assert client.get(image).headers["content-type"] == "image/png"
        assert client.get("/picture/small/nonsense").status_code == 404
        assert not Decisions(str(root)).standing
        assert client.post("/decide", json=body, headers={"Origin": url[:-1]}).json()["entry"] == 1
