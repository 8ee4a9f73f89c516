# shardline run flowers/ --config examples/fine_tune.yaml
#
# Trains the head, then all of ResNet-18. This is the default on a GPU or TPU; on two CPU cores it
# takes minutes per thousand photos. docs/benchmarks.md compares it with the frozen backbone.
train:
  fine_tune: true
