"""Sources, identity and splits, images, records and the Beam job. Never imports TensorFlow."""
