import collections
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import shardline
from shardline.datasets import dataset as datasets
from shardline.nn import crops
from shardline.training import feed as feeds
from shardline.training import streams
from shardline.training.streams import FileRange
from tests import helpers

MODES = ["pixels", "bytes", "disk", "none"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """JPEG and PNG records, larger and smaller than the model's input, from a sorted source."""
    folder = tmp_path_factory.mktemp("feed")
    helpers.make_source(folder / "source", each=50, size=(100, 80))
    helpers.make_source(folder / "source", each=10, start=50, size=(30, 40))
    helpers.shard(folder / "source", folder / "root", {"data.image_size": 64})
    return folder / "root"


def everything(batches):
    return [np.concatenate(part) for part in zip(*batches.as_numpy_iterator(), strict=True)]


@pytest.mark.parametrize("cache", MODES)
def test_training_passes_differ_in_order_and_pixels_and_validation_passes_do_not(root, cache):
    train = shardline.load(root, "train", batch_size=8, cache=cache)
    assert train.element_spec == (
        tf.TensorSpec((8, 64, 64, 3), tf.uint8),
        tf.TensorSpec(8, tf.int32),
    )
    (first, first_labels), (second, second_labels) = everything(train), everything(train)
    assert len(first) == len(train) * 8 == shardline.info(root)["splits"]["train"] // 8 * 8
    assert list(first_labels) != list(second_labels)
    assert len({x.tobytes() for x in first} & {x.tobytes() for x in second}) < len(first) / 4
    assert list(2 - first.mean((1, 2)).argmax(1)) == list(first_labels)  # Blue is class 0.

    validation = shardline.load(root, "validation", batch_size=8, cache=cache)
    np.testing.assert_array_equal(everything(validation)[0], everything(validation)[0])


def test_evaluation_gives_every_image_once_with_its_centre_crop(root):
    pixels, labels = everything(shardline.load(root, "test", batch_size=7, cache="none"))
    stored = helpers.records(root, "test")
    assert collections.Counter(labels) == collections.Counter(record.labels[0] for record in stored)
    for record in (record for record in stored if record.height > 64):
        top, left = (record.height - 64) // 2, (record.width - 64) // 2
        expected = helpers.decode(record.encoded)[top : top + 64, left : left + 64]
        assert np.abs(pixels - expected).mean((1, 2, 3)).min() < 1.5


@pytest.mark.parametrize("cache", MODES)
def test_early_batches_hold_every_class_though_the_source_is_sorted(root, cache):
    _, labels = next(iter(shardline.load(root, batch_size=24, cache=cache, seed=1)))
    assert set(labels.numpy()) == {0, 1, 2}


@pytest.mark.parametrize("cache", ["pixels", "none"])
def test_a_batch_depends_only_on_the_seed_and_its_number(root, cache):
    dataset = datasets.load(str(root))

    def batches(seed, first, count):
        feed = feeds.image_feed(dataset, dataset.shards("train"), feeds.Options(cache, "crop_flip"))
        return everything(feed.epochs(streams.Order(seed, range(4), 4, 7), 16, first).take(count))[
            0
        ]

    whole = batches(0, 0, 18)
    np.testing.assert_array_equal(batches(0, 9, 9), whole[9 * 16 :])
    assert not np.array_equal(whole[:112], whole[112:224])
    assert not np.array_equal(whole[:16], batches(1, 0, 1))


def test_hosts_get_disjoint_shares_and_equal_numbers_of_batches(root):
    def share(split, host, **options):
        context = tf.distribute.InputContext(3, host, 3)
        batches = shardline.load(root, split, 12, input_context=context, **options)
        return [image.tobytes() for image in everything(batches)[0]]

    counts = shardline.info(root)["splits"]
    tested = [image for host in range(3) for image in share("test", host)]
    assert len(set(tested)) == len(tested) == counts["test"]
    trained = [share("train", host, augment="none") for host in range(3)]
    assert [len(images) for images in trained] == [counts["train"] // 12 * 4] * 3
    assert len(set(itertools.chain(*trained))) == counts["train"] // 12 * 12


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 9))
def test_shares_cover_every_record_once_and_evenly(sizes, hosts):
    pieces = [FileRange(str(number), 0, size) for number, size in enumerate(sizes)]

    def spell(pieces):
        return [(piece.path, piece.skip + at) for piece in pieces for at in range(piece.take)]

    shares = [spell(streams.share_of_host(pieces, host, hosts)) for host in range(hosts)]
    assert list(itertools.chain(*shares)) == spell(pieces)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(st.integers(1, 400), st.integers(1, 400), st.integers(8, 300), st.integers(0, 2**32 - 1))
def test_a_random_window_lies_inside_the_image(height, width, size, draw):
    top, left, side = map(int, crops.window(height, width, size, tf.constant(draw, tf.int64)))
    assert 0 <= top <= height - side
    assert 0 <= left <= width - side
    assert 7 / 8 <= side / min(height, width, size) <= 1


@given(st.integers(8, 60), st.integers(8, 60), st.integers(0, 2**32 - 1))
def test_a_squeezed_picture_keeps_its_edges_and_augmenting_trims_at_most_a_sixteenth(
    height, width, draw
):
    ramps = np.broadcast_arrays(np.linspace(0, 255, height)[:, None], np.linspace(0, 255, width), 0)
    pixels = np.uint8(np.stack(ramps, -1))
    for bits, least in ((None, 255), (tf.constant(draw, tf.int64), 232)):
        square = crops.squeeze(pixels, 64, bits).numpy()
        assert np.ptp(square, axis=(0, 1))[:2].min() >= least


def test_bad_arguments_are_named(root, tmp_path):
    for options, message in [
        ({"split": "val"}, "`split` should be one of train, validation, test"),
        ({"cache": "yes"}, "`cache`"),
        ({"batch_size": 1000}, "too few for a batch of 1000"),
    ]:
        with pytest.raises(shardline.InputError, match=message):
            shardline.load(root, **options)
    with pytest.raises(shardline.InputError, match="no dataset"):
        shardline.info(tmp_path)


def test_the_keras_fit_example_learns(root):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/keras_fit.py"))
    assert example["main"](str(root), epochs=8) > 0.9
