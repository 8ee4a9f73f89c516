# shardline run flowers/ --config examples/fine_tune.yaml
#
# Solves the head, then trains the whole backbone, and keeps that if it does better on validation.
# This is the default on a GPU or TPU; on a CPU it takes many times as long as the head alone.
train:
  fine_tune: true
