import csv
import html
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from shardline.serving import heat_maps
from tests import helpers
from tests.fakes.server import Reply, Server

HOSTILE = '<b>&"é猫'
CHROMIUM = shutil.which("chromium")


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """A challenger that is kept out, so that every section of its report has something in it."""
    folder = tmp_path_factory.mktemp("reports")
    source = helpers.make_source(
        folder / "source", 40, {HOSTILE: (200, 40, 40), "plain": (40, 40, 200)}
    )
    helpers.run(source, folder / "root", helpers.QUICK)
    helpers.put(source / "plain/<img src=x onerror=alert(1)>.png", b"junk")
    helpers.make_source(source, 60, {"plain": (200, 40, 40)}, start=40)
    return helpers.run(
        source, folder / "root", {**helpers.LINEAR, "train.learning_rate": 1e-9, "train.seed": 2}
    )


class OnePage(Server):
    def __init__(self, page):
        super().__init__()
        self._page = page

    def answer(self, request):
        return Reply(200, self._page, {"Content-Type": "text/html"})


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not on the PATH")
@pytest.mark.parametrize("section", ["dataset", "evaluation"])
def test_a_browser_shows_labels_as_text_with_no_error_and_no_request(ended, section, tmp_path):
    with OnePage(Path(ended[section]["report"]).read_bytes()) as server:
        flags = [
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
            *("--enable-logging=stderr", f"--user-data-dir={tmp_path}"),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
        ]
        done = subprocess.run(
            [CHROMIUM, *flags, f"{server.url}/page"], capture_output=True, text=True, check=True
        )
    # The page's own policy turns any attempt to load something into a console error.
    assert "CONSOLE" not in done.stderr
    assert server.requests == [("GET", "/page")]
    assert f"<td>{html.escape(HOSTILE, quote=False)}</td>" in done.stdout
    assert '<img src="x"' not in done.stdout
    assert done.stdout.count('<img src="data:image/') > 0


def test_the_report_leads_with_the_verdict_and_the_csv_has_every_test_image(ended):
    evaluation = ended["evaluation"]
    page = html.unescape(Path(evaluation["report"]).read_text())
    parts = [
        *(
            ended["reason"],
            "<b>Weakest:</b>",
            "Champion against challenger",
            "Confusion matrix",
            "Classes",
            "Loss while",
        ),
        *(
            "Reliability",
            "Throughput",
            "Most confident mistakes",
            "champion got these right",
            "tensorflow 2.",
        ),
    ]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    rows = list(csv.DictReader(Path(evaluation["predictions"]).read_text().splitlines()))
    assert len({row["id"] for row in rows}) == len(rows) == evaluation["count"]
    assert sum(int(row["correct"]) for row in rows) / len(rows) == evaluation["accuracy"]
    assert {row["champion_predicted"] for row in rows} == {HOSTILE, "plain"}


@pytest.mark.slow
def test_with_a_thousand_classes_both_reports_stay_short(tmp_path, root):
    for split in ("train", "test"):
        helpers.make_source(
            tmp_path / "source" / split,
            1,
            {f"class {n}": (n % 256, n // 4, 99) for n in range(1000)},
        )
    ended = helpers.run(
        tmp_path / "source", root, {**helpers.LINEAR, "train.epochs": 1, "train.batch_size": 100}
    )
    assert len(ended["evaluation"]["per_class"]) == 1000
    for section in ("dataset", "evaluation"):
        assert Path(ended[section]["report"]).read_text().count("<tr") < 150
    wrong = round((1 - ended["evaluation"]["accuracy"]) * ended["evaluation"]["count"])
    assert f"These are 16 of {wrong:,}." in Path(ended["evaluation"]["report"]).read_text()


def test_reliability_is_a_curve_and_the_card_has_the_scores(ended):
    result = ended["evaluation"]
    page = Path(result["report"]).read_text()
    reliability = page.partition("<h2>Reliability")[2].partition("</section>")[0]
    assert reliability.count("<circle") >= 6
    card = html.unescape(Path(result["report"]).with_name("model-card.html").read_text())
    assert "It did not pass the gate" in card
    assert "no pretrained weights" in card
    assert f"<td>{HOSTILE}</td><td>{result['per_class'][HOSTILE]['count']}</td>" in card
    assert "data:image" not in card


def test_weak_heat_leaves_the_picture_as_it_is():
    pixels, heat = np.full((64, 64, 3), 99, np.uint8), np.full((64, 64), 0.3, np.float32)
    heat[:8, :8] = 1
    drawn = np.asarray(heat_maps.draw_on_image(pixels, heat))
    assert (drawn[32:] == 99).all()
    assert (drawn[6, 6] != 99).any()
