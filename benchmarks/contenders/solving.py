"""Solves a head for generated features: python -m ... IMAGES CLASSES"""

import json
import sys
import time

import numpy as np
import tensorflow as tf

from shardline import tasks
from shardline.training import head as heads
from shardline.training.head import Problem
from shardline.training.loop import Objective

WIDTH = 768

count, classes = map(int, sys.argv[1:])
dice = np.random.default_rng(0)
labels, centres = dice.integers(0, classes, count), dice.normal(0, 0.15, (classes, WIDTH))
features = dice.standard_normal((count, WIDTH), np.float32)
for start in range(0, count, 10_000):
    features[start : start + 10_000] += centres[labels[start : start + 10_000]]
rows, objective = np.arange(count), Objective(tasks.SINGLE_LABEL, 1, 1, 0)
started = time.monotonic()
solved = heads.solve(
    Problem(features, rows, labels, rows % heads.fold_count(count), classes),
    objective,
    tf.distribute.get_strategy(),
)
print(json.dumps({"seconds": round(time.monotonic() - started), **solved.summary.model_dump()}))
