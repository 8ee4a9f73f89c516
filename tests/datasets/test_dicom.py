"""DICOM files: their pictures, their patients, and that no tag reaches the root."""

import io
import shutil

import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from shardline import Classifier, InputError
from shardline.imaging import decoding
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from tests import helpers
from tests.helpers import put
from tests.review.test_capture import ask
from tests.serving.server import serving

NAME, PATIENT = "Marked^Person", "MARKED-{}"


def scan(values, kind="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(np.asarray(values, np.uint16), kind, 12)
    file.update({"PatientName": NAME} | tags)
    file.save_as(data := io.BytesIO(), enforce_file_format=True)
    return data.getvalue()


def shown(data):
    prepared = decoding.prepare(data, Preprocessing.from_settings(Data()))
    return helpers.decode(prepared.encoded)[..., 0]


RAMP = [[0, 1000, 1100, 1200, 4000]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 64, 70, 77, 255]),
        ({"WindowCenter": 1100, "WindowWidth": 200}, [0, 0, 128, 255, 255]),
        ({"WindowCenter": [1100, 9], "WindowWidth": [200, 9]}, [0, 0, 128, 255, 255]),
        (
            {"WindowCenter": 100, "WindowWidth": 200, "RescaleSlope": 1, "RescaleIntercept": -1000},
            [0, 0, 128, 255, 255],
        ),
        ({"kind": "MONOCHROME1", "WindowCenter": 1100, "WindowWidth": 200}, [255, 255, 127, 0, 0]),
    ],
)
def test_the_picture_is_what_a_viewer_shows(options, expected):
    assert shown(scan(RAMP, **options)).tolist() == [expected]


@pytest.mark.parametrize("name", ["CT_small.dcm", "MR_small_RLE.dcm", "MR_small_jp2klossless.dcm"])
def test_scanners_files_are_read(name):
    with open(get_testdata_file(name, download=False), "rb") as file:
        assert shown(file.read()).std() > 20


def test_a_file_that_is_cut_short_is_unreadable():
    with pytest.raises(decoding.UnreadableImage, match="a DICOM file that cannot be read"):
        shown(scan(np.ones((40, 40)))[:-900])


@pytest.fixture
def scans(folder):
    rng = np.random.default_rng(0)
    for n in range(120):
        values = rng.integers(0, 500, (24, 24)) + 2000 * (n % 2)
        tags = {"PatientID": PATIENT.format(n // 4), "WindowCenter": 1500, "WindowWidth": 3000}
        name = f"{('dark', 'light')[n % 2]}/{n}{('.dcm', '')[n % 3 == 0]}"
        put(folder / name, scan(values, **tags))
    return folder


def test_a_patient_stays_in_one_split_and_no_tag_reaches_the_root(scans, root):
    assert helpers.run(scans, root, helpers.QUICK)["status"] == "promoted"
    index = helpers.index(root)
    assert [entry.outcome for entry in index.values()] == ["written"] * 120
    pairs = {(int(p.split("/")[1].removesuffix(".dcm")) // 4, e.split) for p, e in index.items()}
    assert len(pairs) == 30
    assert Classifier.load(root).predict(scans / "light/1.dcm")[0].label == "light"

    new = scan(np.full((24, 24), 2200), PatientID=PATIENT.format("new"))
    with serving("--root", root, "--capture") as client:
        feedback = {"id": ask(client, new)["id"], "label": "light"}
        assert client.post("/feedback", json=feedback).json()["saved"]
    assert not any(entry.group.startswith("MARKED") for entry in index.values())
    stored = helpers.contents(root).items()
    assert [path for path, data in stored if b"MARKED" in data or NAME.encode() in data] == []


def test_an_archive_of_them_is_not_unpacked_into_the_root(scans, root):
    with pytest.raises(InputError, match="Extract it first"):
        helpers.shard(shutil.make_archive(scans, "zip", scans), root)
