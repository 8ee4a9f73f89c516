"""The tutorial's commands, typed into one shell, on some of the photos that it downloads."""

import json
import os
import re
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
BREAK = "-- next command --"
DEPENDS_ON_THE_PHOTOS = {"Weakest", "Confused", "Try", "Note", "Left"}
UNTIL_RELOADED = """champion=$(shardline status | awk 'NR == 1 {print $2}')
for _ in $(seq 600); do
  curl -s localhost:8080/health | grep -q $champion && break; sleep 0.1
done"""


def steps():
    """Each command of the `console` blocks, with the output that the page shows for it."""
    blocks = re.findall(r"^```console\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    typed = re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)[1:]
    return [step.partition("\n")[::2] for step in typed]


def follow(folder, photos):
    """What each command prints. The download is a local file, and the port a free one."""
    with tarfile.open(archive := folder / "flower_photos.tgz", "w:gz") as tar:
        for file in photos:
            is_photo = file.suffix == ".jpg"
            tar.add(file, Path("flower_photos", *file.parts[-1 - is_photo :]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = f"\necho '{BREAK}'\n".join(command for command, _ in steps())
    script = script.replace("sleep 3", UNTIL_RELOADED)
    script = re.sub(r"https://\S+", archive.as_uri(), script).replace(":8080", f":{port}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    (empty := folder / "my flowers").mkdir()
    done = subprocess.run(
        ["bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"],
        cwd=empty,
        env=os.environ | {"PATH": path, "AIP_HTTP_PORT": str(port), "no_proxy": "localhost"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout.split(f"{BREAK}\n")


def titles(output):
    return set(re.findall(r"^([A-Z][a-z]+) +\S", output, re.MULTILINE)) - DEPENDS_ON_THE_PHOTOS


@pytest.mark.slow
@pytest.mark.downloads
def test_the_tutorial_ends_with_the_second_run_s_model_being_served(real_data, tmp_path):
    flowers = real_data / "flowers"
    printed = follow(tmp_path, [*sorted(flowers.glob("*/*.jpg"))[::8], flowers / "LICENSE.txt"])
    for (command, shown), output in zip(steps(), printed, strict=True):
        assert titles(shown) <= titles(output), (command, output)
    assert sum(len(titles(shown)) for _, shown in steps()) > 20

    before, answer, after = (json.loads(output) for output in printed if output.startswith("{"))
    assert answer["predictions"][0]["label"] == "tulips"
    assert before["model"] != after["model"] == printed[-7].split()[1]
    assert "Decisions 1 added" in printed[-2]
