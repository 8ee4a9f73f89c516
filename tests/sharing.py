"""Fixtures that are built once for all of pytest's workers."""

import os
import pickle
import shutil

from filelock import FileLock


def built_once(tmp_path_factory, name, build):
    """Returns `build(folder)` for an empty folder, which the first worker to ask for it runs.

    Tests share that folder, so they must copy whatever they change.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    result = folder.with_suffix(".pickle")
    with FileLock(folder.with_suffix(".lock")):
        if not result.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            result.write_bytes(pickle.dumps(build(folder)))
    return pickle.loads(result.read_bytes())
