# shardline run gs://BUCKET/photos --root gs://BUCKET/shardline --on vertex --config examples/vertex.yaml
#
# Fine-tunes DINOv2-small on four v5e chips. Add --dry-run to check it and send nothing.
vertex:
  project: my-project
  region: us-central1
  name: photos
images:  # As `make push` prints them.
  cpu: REGISTRY/shardline-cpu:v1
  tpu: REGISTRY/shardline-tpu:v1
  jax: REGISTRY/shardline-jax:v1  # For a v6e, or more than eight chips.
train:
  accelerator: v5e-4
data:
  min_changed: 50
