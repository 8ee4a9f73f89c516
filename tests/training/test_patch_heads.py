"""The heads that see single patches, on generated features."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from shardline import tasks
from shardline.heads import choosing, linear, patches
from shardline.heads import head as heads
from shardline.heads.head import Head
from shardline.heads.loss import Loss
from shardline.heads.memory import Memory
from shardline.records.models import FeatureLayout
from shardline.settings import Model
from shardline.training import losses, networks, pooling

LAYOUT = FeatureLayout(blocks=3, channels=8, patches=6)


def random_head(dice):
    blank = heads.untrained(0, 3, LAYOUT)
    arrays = [np.array(dice.normal(0, 0.3, a.shape), np.float32) for a in blank.arrays()]
    return Head.from_arrays(arrays, LAYOUT)


@pytest.mark.parametrize("seed", range(3))
def test_a_head_answers_alike_in_keras_from_its_file_and_as_a_sum(seed):
    dice = np.random.default_rng(seed)
    head, other = random_head(dice), random_head(dice)
    vectors = np.float32(dice.normal(size=(5, LAYOUT.width)))
    layers, expected = pooling.head_layers(head, LAYOUT.width), head.logits(vectors)
    np.testing.assert_allclose(layers(vectors), expected, atol=1e-4)
    stored = Head.decode(pooling.head_in(layers, LAYOUT).encode(), LAYOUT)
    np.testing.assert_array_equal(stored.logits(vectors), expected)
    both = (head + other).scaled(0.5, 1.0).logits(vectors)
    np.testing.assert_allclose(both, (expected + other.logits(vectors)) / 2 + 1, atol=1e-4)


@pytest.mark.parametrize("name", ["single_label", "multi_label"])
@pytest.mark.parametrize("kind", [0, 1])
def test_the_gradients_are_tensorflow_s(name, kind):
    dice, task = np.random.default_rng(kind), tasks.named(name)
    whole, vectors = random_head(dice), np.float32(dice.normal(size=(5, LAYOUT.width)))
    network = whole.networks[kind]
    labels = dice.integers(0, 2, (5, 3) if task.has_thresholds else 5)
    layers = pooling.head_layers(
        Head(0 * whole.kernel, whole.bias, (network,), LAYOUT), LAYOUT.width
    )
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(losses.per_image(task, layers(vectors), np.int32(labels), 0, ()))
    for variable, slope in zip(layers.weights, tape.gradient(loss, layers.weights), strict=True):
        variable.assign(slope)
    expected = pooling.head_in(layers, LAYOUT)
    *ours, by_offsets = patches.gradients(
        network, whole.bias, heads.patches_of(vectors, LAYOUT), 1, labels, Loss(task)
    )
    np.testing.assert_allclose(by_offsets, expected.bias, atol=1e-4)
    for slope, theirs in list(zip(ours, expected.networks[0], strict=True))[: 4 - kind]:
        np.testing.assert_allclose(slope, theirs, atol=1e-4)


def chosen(count, signal_in, loss=None, shares=(0.5, 0.5)):
    """The best head where the label shows in the summary or in one patch, and its recall."""
    dice = np.random.default_rng(0)
    labels = dice.choice(2, count + 2000, p=shares)
    vectors = np.float32(dice.normal(size=(len(labels), LAYOUT.width)))
    if signal_in == "summary":
        vectors[:, :4] += labels[:, None]
    else:
        places = np.arange(len(labels)), dice.integers(LAYOUT.patches, size=len(labels))
        heads.patches_of(vectors, LAYOUT)[places] += 2 * labels[:, None]
    rows = np.arange(count)
    problem = linear.problem_for(vectors[:, : LAYOUT.summary], rows, labels[rows], rows, 2)
    solved = choosing.best(problem, LAYOUT, vectors.__getitem__, loss or Loss(tasks.SINGLE_LABEL))
    is_right = solved.head.logits(vectors[count:]).argmax(1) == labels[count:]
    assert solved.summary.held_out_accuracy == pytest.approx(is_right.mean(), abs=0.06)
    used = {head.name for head in solved.summary.tried if head.is_used}
    return used, is_right[labels[count:] == 1].mean()


def test_the_linear_head_stays_unless_another_is_better():
    assert chosen(300, "summary")[0] == {"linear"}
    used, recall = chosen(300, "patch")
    assert used & {"attention", "peak"}
    assert recall > 0.95


@pytest.fixture(scope="module")
def last_night():
    """420 images, of which the first 400 were learnt from, and the memory of that."""
    dice = np.random.default_rng(0)
    labels, vectors = np.arange(420) % 2, np.float32(dice.normal(size=(420, LAYOUT.width)))
    heads.patches_of(vectors, LAYOUT)[:, 0] += 1.8 * labels[:, None]
    memory = tonight(vectors, labels, np.arange(400), None)[0].memory
    return vectors, labels, Memory.decode(memory.encode(), LAYOUT)


def tonight(vectors, labels, rows, earlier, lots=None):
    """The best head, and the most images whose details were read at once."""
    problem = linear.problem_for(
        vectors[:, : LAYOUT.summary], rows, labels[rows], rows if lots is None else lots, 2
    )
    read = []

    def details(some):
        read.append(len(some))
        return vectors[some]

    return choosing.best(problem, LAYOUT, details, Loss(tasks.SINGLE_LABEL), 0, earlier), max(read)


def test_a_few_ordinary_images_keep_the_heads_and_are_judged_by_those_that_never_saw_them(
    last_night,
):
    vectors, labels, earlier = last_night
    solved, read = tonight(vectors, labels, np.arange(404), earlier)
    assert read == 4
    members, logits = solved.memory.candidates["peak"]
    expected = [members[row % 5].logits(vectors[[row]])[0] for row in solved.held_out.rows]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert tonight(vectors, labels, np.arange(404), solved.memory)[1] == 0


def test_the_penalty_is_chosen_again_only_with_the_heads(last_night):
    vectors, labels = last_night[0].copy(), last_night[1]
    vectors[:, : LAYOUT.summary] += 0.4 * labels[:, None]
    earlier = replace(
        tonight(vectors, labels, np.arange(400), None)[0].memory, inverse_penalty=1e-3
    )
    for learnt, is_kept in ((earlier.learnt, True), (earlier.learnt[:380], False)):
        solved, _ = tonight(vectors, labels, np.arange(404), replace(earlier, learnt=learnt))
        assert (solved.summary.inverse_penalty == 1e-3) == is_kept


@pytest.mark.parametrize("change", ["gone", "relabelled", "regrouped", "hard", "many"])
def test_any_other_change_fits_them_again_as_if_there_had_been_no_last_night(last_night, change):
    (vectors, labels, earlier), rows = last_night, np.arange(404)
    labels, lots = labels.copy(), rows.copy()
    if change == "gone":
        rows = lots = rows[1:]
    elif change == "regrouped":
        lots[0] += 1
    elif change == "many":
        earlier = replace(earlier, learnt=earlier.learnt[:380])
    else:
        labels[0 if change == "relabelled" else slice(400, None)] ^= 1
    (ours, _), (afresh, _) = (tonight(vectors, labels, rows, m, lots) for m in (earlier, None))
    for name in ("blocks", "attention", "peak"):
        logits = (solved.memory.candidates[name].held_out for solved in (ours, afresh))
        np.testing.assert_array_equal(*logits)


def test_no_wrong_answer_among_the_held_out_leaves_a_doubtful_image_doubtful():
    dice, labels, rows = np.random.default_rng(0), np.arange(100) % 2, np.arange(100)
    vectors = np.float32(dice.normal(size=(100, LAYOUT.width)) + 6 * labels[:, None])
    problem = linear.problem_for(vectors[:, : LAYOUT.summary], rows, labels, rows, 2)
    head = choosing.best(problem, LAYOUT, vectors.__getitem__, Loss(tasks.SINGLE_LABEL)).head
    between = np.full((1, LAYOUT.width), 3.3, np.float32)
    assert tasks.SINGLE_LABEL.probabilities(head.logits(between)).max() < 0.95


def test_among_many_images_the_sample_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(choosing, "_MOST_BYTES", 300 * 4 * LAYOUT.width)
    loss = Loss(tasks.SINGLE_LABEL, (0.5, 50.0), is_halfway=True)
    assert chosen(11_000, "patch", loss, (0.99, 0.01))[1] > 0.9


def test_tiles_give_each_part_of_a_large_picture_its_own_patches(tiny_dinov2):
    model = Model(name="dinov2_small", weights=tiny_dinov2["model.weights"])
    large, small = (networks.build(model, model.weights, n, 2, "float32") for n in (672, 224))

    def grid(network, pixels):
        outputs = pooling.inner_outputs(network.backbone)[pooling.GRID]
        return np.asarray(keras.Model(network.backbone.input, outputs)(pixels))

    pixels = np.float32(np.random.default_rng(0).integers(0, 256, (1, 672, 672, 3)))
    expected = grid(small, pixels[:, 448:, 224:448])
    np.testing.assert_allclose(grid(large, pixels)[:, 32:, 16:32], expected, atol=1e-4)
    assert pooling.layout_of(large.backbone).patches == 72
