"""Features for more images than there are photos at hand, in a file as a step holds them."""

import numpy as np

from shardline.registry.features import FeatureTable

WIDTH = 768
_AT_ONCE = 10_000


def features(ids, classes):
    """Vectors and labels. The variance falls from axis to axis, as a backbone's does.

    Of each hundred images, the first is a near-duplicate of the second.
    """
    rng, table = np.random.default_rng(0), FeatureTable(ids)
    turn = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    mixing = np.float32(np.arange(1, WIDTH + 1)[:, None] ** -0.5 * turn)
    labels = rng.integers(0, classes, len(ids))
    labels[::100] = labels[1::100]
    centres = np.float32(rng.normal(0, 0.2, (classes, WIDTH)))
    for start in range(0, len(ids), _AT_ONCE):
        span = slice(start, start + _AT_ONCE)
        rows = centres[labels[span]] + rng.standard_normal((_AT_ONCE, WIDTH), np.float32)
        rows[::100] = rows[1::100] + rng.normal(0, 0.3, rows[::100].shape)
        table.fill([(ids[span], rows @ mixing)])
    return table.vectors, labels


def ids(count):
    return np.sort(np.frombuffer(np.random.default_rng(1).bytes(16 * count), "S16"))
