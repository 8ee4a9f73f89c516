import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def test_the_wheel_holds_every_source_file(tmp_path):
    mapped = {"src/shardline": "", "components": "components/", "pipelines": "pipelines/"}
    for folder in mapped:
        shutil.copytree(
            REPOSITORY / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, tmp_path)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)

    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    assert {name for name in names if ".dist-info/" not in name} == {
        f"shardline/{prefix}{file.relative_to(tmp_path / folder)}"
        for folder, prefix in mapped.items()
        for file in (tmp_path / folder).rglob("*")
        if file.is_file()
    }
