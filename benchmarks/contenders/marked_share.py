"""The share of some features that a SavedModel marks for review."""

import sys

import numpy as np
import tensorflow as tf

model = tf.saved_model.load(sys.argv[1])
answers = model.signatures["from_features"](features=tf.constant(np.load(sys.argv[2])))
print(answers["needs_review"].numpy().mean())
