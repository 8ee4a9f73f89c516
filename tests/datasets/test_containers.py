"""Parquet and WebDataset as sources."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardline import InputError
from tests import helpers
from tests.datasets.downloads import (
    HALVES,
    Read,
    pet,
)
from tests.helpers import picture, put


def test_hugging_face_s_parquet_has_its_class_names_splits_and_other_columns(folder):
    features = {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}
    (folder / "data").mkdir(parents=True)
    for split, count in (("train", 30), ("validation", 10), ("test", 5)):
        rows = [
            {
                "img": {"bytes": picture((split, n)), "path": f"{n}.png"},
                "label": -1 if split == "test" else n % 2,
                "farm": "north",
            }
            for n in range(count)
        ]
        described = {"huggingface": json.dumps({"info": {"features": features}})}
        file = folder / f"data/{split}-00000-of-00001.parquet"
        pq.write_table(pa.Table.from_pylist(rows, metadata=described), file)
    read = Read(folder)
    assert read.classes == HALVES
    assert read.columns == ["farm"]
    assert read.overview.left_out == {"no label": 5}
    first = read.images["data/validation-00000-of-00001.parquet/1/0.png"]
    assert first.label == "dog"
    assert first.split == "validation"
    assert helpers.shard(folder, folder.parent / "root")["counts"]["written"] == 40
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="is not a whole Parquet file"):
        Read(folder)


@pytest.mark.parametrize(
    ("extension", "said"),
    [("cls", lambda n: str(n % 2)), ("json", lambda n: json.dumps({"label": pet(n)}))],
)
def test_webdataset(folder, extension, said):
    put(folder / "classnames.txt", b"cat\ndog\n")
    for name, numbers in (("train-000.tar", range(30)), ("test-000.tar", range(30, 40))):
        with tarfile.open(folder / name, "w") as tar:
            for n in numbers:
                for suffix, data in (("png", picture(n)), (extension, said(n).encode())):
                    (info := tarfile.TarInfo(f"{n:05}.{suffix}")).size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.splits["test"] == 10
    assert read.images["train-000.tar/00001.png"].label == "dog"
    assert Read(folder / "train-000.tar").classes == {"cat": 15, "dog": 15}
