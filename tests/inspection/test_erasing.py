"""An erased good part leaves the memory of patches, and the model answers as before."""

import numpy as np
import pytest

from shardline import Classifier
from shardline.inference.out_of_distribution import DistanceModel
from shardline.registry import models
from shardline.steps import promoting
from shardline.table.examples import content_id
from tests import helpers
from tests.erasing.test_forget import forget
from tests.inspection.parts import SPOTS, add, held_up


def memory_of(root):
    file = models.load(str(root)).path(models.DISTANCE_MODEL_FILE)
    with open(file, "rb") as stream:
        return DistanceModel.decode(stream.read())


@pytest.mark.parametrize("model", ["frozen", pytest.param("converted", marks=pytest.mark.slow)])
def test_its_patches_are_replaced_by_those_of_other_parts(model, line, tmp_path):
    source, root, _ = line
    if model == "converted":  # Its memory is a part of head.tflite.
        add(source / "train/rust", "rust", range(30))
        root = tmp_path / "other"
        ended = helpers.run(source, root, helpers.TRAINED | {"data.image_size": 32})
        promoting.promote_by_hand(str(root), ended["training"]["model"])
    new = [f for kind in ("good", *SPOTS) for f in add(tmp_path / "new", kind, range(700, 708))]
    before, answers = memory_of(root), held_up(Classifier.load(root).predict(new))
    files = sorted(source.glob("train/good/*"))[:20]
    is_theirs = np.isin(
        before.memory_owners, [bytes.fromhex(content_id(f.read_bytes())) for f in files]
    )
    assert is_theirs.mean() > 0.1

    def has_a_patch():
        stored = b"".join(helpers.contents(root / "models").values())
        return any(
            square.tobytes() in stored for square in before.memory.half_squares[is_theirs][:20]
        )

    assert has_a_patch()
    forget(root, *files)
    assert not has_a_patch()
    assert memory_of(root).memory.points.shape == before.memory.points.shape
    assert np.mean(np.equal(held_up(Classifier.load(root).predict(new)), answers)) > 0.9
