"""A SavedModel's labels for some files, with TensorFlow alone: python -m ... SAVED_MODEL FILE..."""

import json
import sys
from pathlib import Path

import tensorflow as tf

loaded = tf.saved_model.load(sys.argv[1])
files, labels = [Path(name).read_bytes() for name in sys.argv[2:]], []
for start in range(0, len(files), 8):
    answer = loaded.signatures["serving_default"](image_bytes=tf.constant(files[start : start + 8]))
    labels += [label.decode() for label in answer["label"].numpy()]
print(json.dumps(labels))
