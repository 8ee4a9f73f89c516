"""Solves a head for generated features: python -m ... IMAGES CLASSES"""

import json
import sys
import time
import tracemalloc

import numpy as np

from benchmarks.contenders import generated
from shardline import tasks
from shardline.heads import linear
from shardline.heads.loss import Loss

count, classes = map(int, sys.argv[1:])
features, labels = generated.features(generated.ids(count), classes)
rows, started = np.arange(count), time.monotonic()
tracemalloc.start()
problem = linear.problem_for(features, rows, labels, rows, classes)
solved = linear.solve(problem, Loss(tasks.SINGLE_LABEL))
spent = {
    "seconds": round(time.monotonic() - started),
    "allocated_mb": round(tracemalloc.get_traced_memory()[1] / 1e6),
}
print(json.dumps(spent | solved.summary.model_dump()))
