"""The changed copies that a small model learns from, and how many there are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.datasets import shards
from shardline.imaging import resizing
from shardline.recipes import recipe as recipes
from shardline.records.models import Hardware, ResizeMode
from shardline.settings import parsing
from shardline.training import augmented_views, distillation
from tests import helpers


def _noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([(), (3,)]))
def test_views_keep_the_size_and_grey_stays_grey(height, width, bands):
    stored = helpers.encode(_noise(height, width, *bands), "PNG")
    for record in augmented_views.records([("ab" * 16, stored)], 2, "key"):
        pixels = resizing.decode(record.encoded)
        assert pixels.shape == (record.height, record.width, 3) == (height, width, 3)
        assert bands or not np.ptp(pixels, axis=2).any()


@pytest.mark.parametrize("shape", [(3, 70_000, 3), (70_000, 3, 3)])
def test_a_strip_that_is_too_long_to_warp_or_for_jpeg_has_views(shape):
    (record,) = augmented_views.records(
        [("ab" * 16, helpers.encode(_noise(*shape), "PNG"))], 1, "key"
    )
    assert resizing.decode(record.encoded).shape == (record.height, record.width, 3)


def test_every_host_makes_the_same_views_and_another_training_others():
    stored = [(digit * 32, helpers.encode(_noise(40, 50, 3), "PNG")) for digit in "12"]
    first, again, other = (list(augmented_views.records(stored, 3, key)) for key in ("a", "a", "b"))
    assert first == again
    assert len({r.id for r in first + other}) == len({r.encoded for r in first + other}) == 12


def test_an_attempt_keeps_its_views_when_another_ends(root):
    stored = [("ab" * 16, helpers.encode(_noise(40, 50, 3), "PNG"))]
    with augmented_views.temporary_shard(str(root), augmented_views.records(stored, 2, "key")) as (
        shard,
        ids,
    ):
        with augmented_views.temporary_shard(str(root), augmented_views.records(stored, 2, "key")):
            pass
        assert [record.id for record in shards.read(str(root), shard)] == ids
    assert not helpers.matching(root, "**/*.tfrecord")


@pytest.mark.parametrize(
    ("size", "images", "expected"),
    [
        (224, 100, (160, 500, 10)),
        (224, 1_000, (160, 5_000, 6)),
        (224, 100_000, (160, 5_000, 3)),
        (448, 1_000, (320, 1_250, 10)),
    ],
)
def test_the_teacher_s_work_on_views_is_bounded(size, images, expected):
    chosen = parsing.build({"model.size": "small", "data.image_size": size})
    full = recipes.resolve(chosen, Hardware(), images)
    distillation = recipes.for_student(full, chosen, Hardware(), images)
    assert (distillation.side, distillation.views, distillation.epochs) == expected


def test_on_an_accelerator_the_student_sees_an_image_as_it_will_when_served():
    pixels = _noise(56, 56, 3)
    served = resizing.model_input(helpers.encode(pixels, "PNG"), ResizeMode(view="whole", side=40))
    in_training = distillation.downscale(np.float32(pixels[None]), 40)[0]
    np.testing.assert_allclose(in_training, served, atol=0.51)
