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
SHARED_FEATURES = "mkdir first-day && cp -r shardline-root/features first-day/"
"""It spares the second root the time to compute the same features."""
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
    script = script.replace("names=", f"{SHARED_FEATURES}\nnames=")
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
    printed = follow(tmp_path, [*sorted(flowers.glob("*/*.jpg"))[::16], flowers / "LICENSE.txt"])
    for (command, shown), output in zip(steps(), printed, strict=True):
        assert titles(shown) <= titles(output), (command, output)
    assert sum(len(titles(shown)) for _, shown in steps()) > 20

    def of(start):
        pairs = zip(steps(), printed, strict=True)
        return next(output for (command, _), output in pairs if command.startswith(start))

    before, answer, after = (json.loads(output) for output in printed if output.startswith("{"))
    assert answer["predictions"][0]["label"] == "tulips"
    assert before["model"] != after["model"] == of("shardline status").split()[1]
    assert sum("Decisions 1 added" in output for output in printed) == 1
    assert "tulips" in of("shardline predict tulip.jpg --classes")
    first_day = re.search(
        r"^Score +([\d.]+)%.*^Promoted", of("shardline run unsorted"), re.M | re.S
    )
    assert float(first_day[1]) > 85
