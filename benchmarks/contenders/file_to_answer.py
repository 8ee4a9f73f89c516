"""Milliseconds from a file to an answer, one at a time.

Usage: python -m ... ROOT FOLDER auto|float32 MODEL...
"""

import statistics
import sys
import time
from pathlib import Path

from shardline import Classifier
from shardline.inference import eight_bits

root, folder, precision, *ids = sys.argv[1:]
if precision == "float32":  # As on a processor that has no quick 8 bits.
    eight_bits.fast_runtimes = list
for id in ids:
    model, seconds = Classifier.load(root, id), []
    for file in sorted(Path(folder).iterdir())[:60]:
        started = time.perf_counter()
        model.predict(file)
        seconds.append(time.perf_counter() - started)
    print(f"{id}, {precision}: {1000 * statistics.median(seconds):.1f} ms")
