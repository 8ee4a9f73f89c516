"""The heads that see single patches, on generated features."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from shardline import tasks
from shardline.heads import choosing, ensemble, linear, patches
from shardline.heads.ensemble import Ensemble
from shardline.heads.loss import Loss
from shardline.heads.warm_start import WarmStart
from shardline.nn import head_layers, losses, networks, pooling
from shardline.records.features import FeatureLayout
from shardline.settings import Model

LAYOUT = FeatureLayout(shapes={"pooled": (16,), "earlier_blocks": (32,), "patches": (6, 16)})


def patches_of(vectors):
    return LAYOUT.split(vectors)["patches"]


def random_ensemble(rng):
    def like(array):
        return np.float32(rng.normal(0, 0.3, array.shape))

    blank = ensemble.untrained(LAYOUT.width, 3, LAYOUT)
    heads = tuple(
        replace(head, layers={name: tuple(map(like, parts)) for name, parts in head.layers.items()})
        for head in blank.heads
    )
    return Ensemble(like(blank.kernel), like(blank.bias), heads, LAYOUT)


@pytest.mark.parametrize("seed", range(3))
def test_a_head_answers_alike_in_keras_from_its_file_and_as_a_sum(seed):
    rng = np.random.default_rng(seed)
    head, other = random_ensemble(rng), random_ensemble(rng)
    vectors = np.float32(rng.normal(size=(5, LAYOUT.width)))
    layers, expected = head_layers.build(head, LAYOUT.width), head.logits(vectors)
    np.testing.assert_allclose(layers(vectors), expected, atol=1e-4)
    stored = Ensemble.decode(head_layers.read(layers, head).encode(), LAYOUT)
    np.testing.assert_array_equal(stored.logits(vectors), expected)
    both = (head + other).scaled(0.5, 1.0).logits(vectors)
    np.testing.assert_allclose(both, (expected + other.logits(vectors)) / 2 + 1, atol=1e-4)


@pytest.mark.parametrize("name", ["single_label", "multi_label"])
@pytest.mark.parametrize("kind", [0, 1])
def test_the_gradients_are_tensorflow_s(name, kind):
    rng, task = np.random.default_rng(kind), tasks.named(name)
    whole, vectors = random_ensemble(rng), np.float32(rng.normal(size=(5, LAYOUT.width)))
    head = whole.heads[kind]
    labels = rng.integers(0, 2, (5, 3) if task.is_multi_label else 5)
    alone = Ensemble(0 * whole.kernel, whole.bias, (head,), LAYOUT)
    layers = head_layers.build(alone, LAYOUT.width)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(losses.per_image(task, layers(vectors), np.int32(labels), 0, ()))
    for variable, gradient in zip(layers.weights, tape.gradient(loss, layers.weights), strict=True):
        variable.assign(gradient)
    expected = head_layers.read(layers, alone)
    *ours, by_bias = head.gradients(whole.bias, patches_of(vectors), 1, labels, Loss(task))
    np.testing.assert_allclose(by_bias, expected.bias, atol=1e-4)
    theirs = [array for layer in expected.heads[0].layers.values() for array in layer]
    for pair in list(zip(ours, theirs, strict=True))[: 4 - kind]:
        np.testing.assert_allclose(*pair, atol=1e-4)


def chosen(count, signal_in, loss=None, shares=(0.5, 0.5)):
    """The chosen heads and their recall, with the label in the pooled embedding or one patch."""
    rng = np.random.default_rng(0)
    labels = rng.choice(2, count + 2000, p=shares)
    vectors = np.float32(rng.normal(size=(len(labels), LAYOUT.width)))
    if signal_in == "pooled":
        vectors[:, :4] += labels[:, None]
    else:
        places = np.arange(len(labels)), rng.integers(6, size=len(labels))
        patches_of(vectors)[places] += 2 * labels[:, None]
    rows = np.arange(count)
    problem = linear.problem_for(LAYOUT.pooled(vectors), rows, labels[rows], rows, 2)
    solved = choosing.choose_heads(
        problem, LAYOUT, vectors.__getitem__, loss or Loss(tasks.SINGLE_LABEL)
    )
    is_right = solved.head.logits(vectors[count:]).argmax(1) == labels[count:]
    assert solved.summary.held_out_accuracy == pytest.approx(is_right.mean(), abs=0.06)
    used = {head.name for head in solved.summary.tried if head.is_used}
    return used, is_right[labels[count:] == 1].mean()


def test_the_linear_head_stays_unless_another_is_better():
    assert chosen(300, "pooled")[0] == {"linear"}
    used, recall = chosen(300, "patch")
    assert used & {"attention", "peak"}
    assert recall > 0.95


@pytest.fixture(scope="module")
def last_run():
    """420 images, of which the first 400 were learnt from, and the warm_start of that."""
    rng = np.random.default_rng(0)
    labels, vectors = np.arange(420) % 2, np.float32(rng.normal(size=(420, LAYOUT.width)))
    patches_of(vectors)[:, 0] += 1.8 * labels[:, None]
    warm_start = next_run(vectors, labels, np.arange(400), None)[0].warm_start
    return vectors, labels, WarmStart.decode(warm_start.encode(), LAYOUT)


def next_run(vectors, labels, rows, earlier, fold_hashes=None):
    """The best head, and the most images whose patches were read at once."""
    problem = linear.problem_for(
        LAYOUT.pooled(vectors),
        rows,
        labels[rows],
        rows if fold_hashes is None else fold_hashes,
        2,
    )
    read = []

    def all_features(some):
        read.append(len(some))
        return vectors[some]

    return choosing.choose_heads(
        problem, LAYOUT, all_features, Loss(tasks.SINGLE_LABEL), 0, earlier
    ), max(read)


def test_a_few_ordinary_images_keep_the_heads_and_are_judged_by_those_that_never_saw_them(
    last_run,
):
    vectors, labels, earlier = last_run
    solved, read = next_run(vectors, labels, np.arange(404), earlier)
    assert read == 4
    members, logits = solved.warm_start.candidates["peak"]
    expected = [members[row % 5].logits(vectors[[row]])[0] for row in solved.held_out.rows]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert next_run(vectors, labels, np.arange(404), solved.warm_start)[1] == 0


def test_the_penalty_is_chosen_again_only_with_the_heads(last_run):
    vectors, labels = last_run[0].copy(), last_run[1]
    LAYOUT.pooled(vectors)[:] += 0.4 * labels[:, None]
    earlier = replace(
        next_run(vectors, labels, np.arange(400), None)[0].warm_start, inverse_penalty=1e-3
    )
    for learnt, is_kept in ((earlier.learnt, True), (earlier.learnt[:380], False)):
        solved, _ = next_run(vectors, labels, np.arange(404), replace(earlier, learnt=learnt))
        assert (solved.summary.inverse_penalty == 1e-3) == is_kept


@pytest.mark.parametrize("change", ["gone", "relabelled", "regrouped", "hard", "many"])
def test_any_other_change_fits_them_again_as_if_there_had_been_no_last_run(
    last_run, change, monkeypatch
):
    monkeypatch.setattr(patches, "_MOST_EPOCHS", 1)  # How well they learn does not matter here.
    (vectors, labels, earlier), rows = last_run, np.arange(404)
    labels, fold_hashes = labels.copy(), rows.copy()
    if change == "gone":
        rows = fold_hashes = rows[1:]
    elif change == "regrouped":
        fold_hashes[0] += 1
    elif change == "many":
        earlier = replace(earlier, learnt=earlier.learnt[:380])
    else:
        labels[0 if change == "relabelled" else slice(400, None)] ^= 1
    (ours, _), (afresh, _) = (
        next_run(vectors, labels, rows, m, fold_hashes) for m in (earlier, None)
    )
    for name in ("blocks", "attention", "peak"):
        logits = (solved.warm_start.candidates[name].held_out for solved in (ours, afresh))
        np.testing.assert_array_equal(*logits)


def test_no_wrong_answer_among_the_held_out_leaves_a_doubtful_image_doubtful():
    rng, labels, rows = np.random.default_rng(0), np.arange(100) % 2, np.arange(100)
    vectors = np.float32(rng.normal(size=(100, LAYOUT.width)) + 6 * labels[:, None])
    problem = linear.problem_for(LAYOUT.pooled(vectors), rows, labels, rows, 2)
    head = choosing.choose_heads(
        problem, LAYOUT, vectors.__getitem__, Loss(tasks.SINGLE_LABEL)
    ).head
    between = np.full((1, LAYOUT.width), 3.3, np.float32)
    assert tasks.SINGLE_LABEL.probabilities(head.logits(between)).max() < 0.95


def test_among_many_images_the_sample_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(choosing, "_MOST_BYTES", 300 * 4 * LAYOUT.width)
    loss = Loss(tasks.SINGLE_LABEL, (0.5, 50.0), is_halfway=True)
    assert chosen(11_000, "patch", loss, (0.99, 0.01))[1] > 0.9


def test_tiles_give_each_part_of_a_large_picture_its_own_patches(tiny_dinov2):
    model = Model(name="dinov2_small", weights=tiny_dinov2["model.weights"])
    large, small = (networks.build(model, [model.weights], n, 2, "float32") for n in (672, 224))

    def grid(network, pixels):
        outputs = pooling.heat_map_outputs(network.backbone)[pooling.GRID]
        return np.asarray(keras.Model(network.backbone.input, outputs)(pixels))

    pixels = np.float32(np.random.default_rng(0).integers(0, 256, (1, 672, 672, 3)))
    expected = grid(small, pixels[:, 448:, 224:448])
    np.testing.assert_allclose(grid(large, pixels)[:, 32:, 16:32], expected, atol=1e-4)
    assert large.layout.shapes["patches"][0] == 72
