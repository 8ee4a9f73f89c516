"""What docs/architecture.md says of the source is so."""

import re
import sys
import threading
import tomllib
from pathlib import Path

import shardline
from tests import helpers

CHECKOUT = Path(__file__).parents[1]
PAGE = (CHECKOUT / "docs/architecture.md").read_text()


def rows_below(heading):
    table = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [re.findall(r"`([^`]+)`", row) for row in table.splitlines() if row.startswith("| `")]


def test_an_image_goes_through_each_function_of_the_trace(source, root, tiny_weights):
    trace = {
        (file, function) for file, function, *_ in rows_below("One image, from file to answer")
    }
    entered = set()

    def note(frame, _event, _argument):
        if "/shardline/" in (file := frame.f_code.co_filename):
            names = frame.f_code.co_qualname.split(".")
            entered.update((file.rpartition("/shardline/")[2], name) for name in names)

    threading.settrace(note)
    sys.settrace(note)
    try:
        helpers.run(source, root, tiny_weights)
        shardline.Classifier.load(root).predict(source / "red/1.jpeg")
    finally:
        sys.settrace(None)
        threading.settrace(None)
    assert 10 < len(trace) < 15
    assert trace - entered == set()


def test_the_packages_are_listed_in_the_order_that_the_linter_holds_them_to():
    contracts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = " | ".join(next(c for c in contracts["contracts"] if "layers" in c)["layers"]).split(
        " | "
    )
    assert [names[0].rstrip("/") for names in rows_below("Packages")] == layers


def test_every_file_that_the_page_names_is_there():
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", PAGE))
    folders = CHECKOUT, CHECKOUT / "src/shardline"
    assert {name for name in named if not any((f / name).exists() for f in folders)} == set()
