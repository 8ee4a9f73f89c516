import os
import resource

import pytest

from shardline.storage import local

SIZE = 4096


def bytes_from_disk():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


@pytest.fixture
def cold_files(tmp_path):
    if not hasattr(os, "posix_fadvise"):
        pytest.skip("this system takes no advice on reading")
    files = [tmp_path / str(number) for number in range(601)]
    for file in files:
        file.write_bytes(b"x" * SIZE)
    os.sync()
    for file in files:
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = bytes_from_disk()
    files.pop().read_bytes()
    if bytes_from_disk() == before:
        pytest.skip("the temporary folder is not on a disk")
    return files


def test_a_cold_disk_is_asked_for_a_bounded_number_of_files_before_they_are_read(cold_files):
    files = local.reading_ahead(cold_files, str)
    for _ in range(256):
        next(files).read_bytes()
    before = bytes_from_disk()
    assert next(files) == cold_files[256]
    assert 256 <= (bytes_from_disk() - before) // SIZE < len(cold_files) - 256


def test_files_that_have_vanished_or_become_pipes_are_left_to_their_reader(cold_files):
    for file in cold_files[300:303]:
        file.unlink()
    os.mkfifo(cold_files[301])
    cold_files[302].mkdir()
    seen = []
    for file in local.reading_ahead(cold_files, str):
        seen.append(file)
        if file.is_file():
            file.read_bytes()
    assert seen == cold_files
