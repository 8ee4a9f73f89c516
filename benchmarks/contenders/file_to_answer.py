"""Milliseconds from a file to an answer, one at a time.

Usage: python -m ... ROOT FOLDER MODEL...
"""

import statistics
import sys
import time
from pathlib import Path

from shardline import Classifier

root, folder, *ids = sys.argv[1:]
for id in ids:
    model, seconds = Classifier.load(root, id), []
    for file in sorted(Path(folder).iterdir())[:60]:
        started = time.perf_counter()
        model.predict(file)
        seconds.append(time.perf_counter() - started)
    print(f"{id}: {1000 * statistics.median(seconds):.1f} ms")
