import contextlib
import shutil
from pathlib import Path

import pytest

from tests import helpers
from tests.helpers import COLOURS, picture, put
from tests.review.test_page import HOSTILE, browser, reviewing
from tests.sharing import built_once

AXE = Path(__file__).parents[2] / "build/axe/node_modules/axe-core/axe.min.js"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
SETTINGS = helpers.QUICK | {"data.slices": ["site"]}
CLASSES = {HOSTILE: COLOURS["red"], "blue": COLOURS["blue"], "green": COLOURS["green"]}


def write_source(folder, count):
    """A label file, in which every tenth green picture is called blue."""
    rows = ["path,label,site"]
    for at, (name, colour) in enumerate(CLASSES.items()):
        for n in range(count):
            put(folder / f"img/{at}-{n}.png", picture((at, n), colour))
            label = "blue" if name == "green" and n % 10 == 0 else name
            rows.append(f"img/{at}-{n}.png,{label},{('north', 'south')[n % 2]}")
    return put(folder / "labels.csv", "\n".join(rows).encode())


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A root with two promotions and then a refusal, beside its source. Do not change them."""

    def build(folder):
        for count, more in ((60, {}), (64, {}), (66, {"gate.min_accuracy": 1})):
            ended = helpers.run(
                write_source(folder / "source", count), folder / "root", SETTINGS | more
            )
            assert ended["status"] == ("kept" if more else "promoted")
        return folder

    return built_once(tmp_path_factory, "project", build)


@pytest.fixture
def root(project, tmp_path):
    return shutil.copytree(project / "root", tmp_path / "root")


@pytest.fixture(scope="module")
def opened():
    with browser() as function:
        yield function


@pytest.fixture
def visit(opened):
    """Opens a screen of a root's application, in a browser of its own."""
    with contextlib.ExitStack() as stack:
        urls = {}

        def visit(root, screen="", **options):
            if root not in urls:
                urls[root], visit.server = stack.enter_context(
                    reviewing("--root", root, command="ui")
                )
            page = stack.enter_context(contextlib.closing(opened(urls[root], **options)))
            page.goto(urls[root] + screen)
            return page

        yield visit


def serious_faults(page):
    """Returns what axe-core finds, and whether the page is wider than the window."""
    if not AXE.exists():
        pytest.skip("axe-core is not installed; run `make axe`")
    page.evaluate(AXE.read_text() + "; null")
    found = page.evaluate("axe.run()")["violations"]
    faults = [
        (f["id"], f["nodes"][0]["html"]) for f in found if f["impact"] in ("serious", "critical")
    ]
    is_too_wide = page.evaluate("document.documentElement.scrollWidth > innerWidth")
    return faults + [("too wide", page.url)] * is_too_wide
