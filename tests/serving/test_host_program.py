"""A program that uses Shardline keeps its own settings of the image libraries."""

import json
import subprocess
import sys
from pathlib import Path

import shardline
from tests.helpers import COLOURS, picture, put

HOST = """
import json, os, sys, warnings
import cv2, pillow_heif
from PIL import Image

def settings():
    return {
        "limit": Image.MAX_IMAGE_PIXELS,
        "threads": cv2.getNumThreads(),
        "heif": [pillow_heif.options.THUMBNAILS, "HEIF" in Image.OPEN],
        "filters": [str(entry) for entry in warnings.filters if "PIL" in str(entry)],
        "umask": os.umask(0o022),
    }

Image.MAX_IMAGE_PIXELS = 100
cv2.setNumThreads(3)
os.umask(0o022)
before = settings()
import shardline
answers = shardline.Classifier.load(sys.argv[1]).predict(sys.argv[2:])
shardline.ImageDataset(sys.argv[1])[0]
print(json.dumps([before, settings(), [answer.model_dump() for answer in answers]]))
"""

COMMAND = """
import atexit, sys
from shardline.cli.main import main

def report():
    import cv2
    from PIL import Image
    print(cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS)

assert not {"cv2", "PIL.Image"} & sys.modules.keys()
atexit.register(report)
main()
"""


def python(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)


def test_a_host_keeps_its_settings_and_gets_the_same_answers(promoted, tmp_path):
    files = [
        put(tmp_path / format, picture(format, COLOURS["red"], (400, 300), format))
        for format in ("JPEG", "PNG", "HEIF")
    ]
    before, after, answers = json.loads(python(HOST, promoted, *files))
    assert after == before
    assert answers == [a.model_dump() for a in shardline.Classifier.load(promoted).predict(files)]


def test_a_command_sets_the_libraries_up_for_itself(promoted, photos):
    printed = python(COMMAND, "predict", photos[0], "--root", promoted)
    assert printed.splitlines()[-1] == "1 250000000"


ONLY_PINNED = """
import sys
from importlib import metadata
pinned = {line.partition("==")[0] for line in open(sys.argv.pop(1))} | {"shardline"}
absent = [
    module for module, packages in metadata.packages_distributions().items()
    if pinned.isdisjoint(name.lower().replace("_", "-") for name in packages)
]
from shardline.base import machine
with machine.hiding(*absent):
    import shardline.serving.server
    from shardline.cli.main import main
    main()
"""


def test_the_install_for_serving_has_all_that_predicting_and_the_server_import(promoted, photos):
    pins = Path(__file__).parents[2] / "requirements/serving.txt"
    assert "blue" in python(ONLY_PINNED, pins, "predict", *photos, "--root", promoted)
