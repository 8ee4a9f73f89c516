#!/usr/bin/env bash
# Builds the CPU, TPU and serving images with podman, and runs the product in them. Needs the superuser,
# podman and runc. With OFFLINE=1 no image is pulled: debootstrap makes the base, and an empty
# folder stands in for Beam's worker boot program.
set -euo pipefail
cd "$(dirname "$0")/.."
work="$(mktemp -d)"
trap 'kill "${service:-}" 2>/dev/null || true; rm -rf "$work"' EXIT

export CONTAINERS_CONF="$work/containers.conf" BUILDAH_ISOLATION=chroot
cat >"$CONTAINERS_CONF" <<EOF
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "none"
[engine]
runtime = "runc"
EOF

arguments="--network=host --layers"
if [ -n "${OFFLINE:-}" ]; then
  if ! podman image exists shardline-base; then
    debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm "$work/base" >/dev/null
    mkdir -p "$work/base/opt/apache/beam"
    certificates=/etc/ssl/certs/ca-certificates.crt
    cp "$certificates" "$work/base$certificates"
    tar -C "$work/base" -c . | podman import --change "ENV SSL_CERT_FILE=$certificates" \
      --change "ENV PIP_CERT=$certificates" --change "ENV PATH=/usr/sbin:/usr/bin" - shardline-base
  fi
  for name in BASE BEAM; do arguments+=" --build-arg ${name}_IMAGE=shardline-base"; done
fi
make images ENGINE=podman KINDS="cpu dataflow tpu serving" TAG=check BUILD_ARGS="$arguments"

echo "== The CPU image is not the superuser's, and a cluster's launcher can keep artifacts in it"
podman run --rm --network=none --entrypoint sh shardline-cpu:check \
  -c 'test "$(id -u)" = 1000 && mkdir /minio/a /s3/a /gcs/a ~/a && shardline --version'

echo "== TensorFlow imports in the TPU image, the model builds, and a missing TPU is an error"
podman run --rm -i --network=none -e TPU_SKIP_MDS_QUERY=1 -e TF_CPP_MIN_LOG_LEVEL=2 \
  shardline-tpu:check python - <<'EOF'
from importlib import metadata

from shardline import InputError
from shardline.settings import Model
from shardline.settings import Train
from shardline.recipes import hardware

settings = Train(accelerator="v5e-4")
hardware.prepare_environment(settings)
from shardline.nn import networks
from shardline.training import engines

assert "tensorflow" not in {package.name for package in metadata.distributions()}
try:
    engines.connect(settings)
except InputError as error:
    print(error)
else:
    raise SystemExit("A TPU was found where there is none.")
parameters = networks.build(Model(name="resnet18"), (), 224, 5, "mixed_bfloat16").whole.count_params()
print(f"resnet18 has {parameters:,} parameters under libtpu {metadata.version('libtpu')}")
EOF

echo "== The pipeline runs in the CPU image, with the user's model code added to it"
podman build --quiet --network=host --build-arg IMAGE=shardline-cpu:check -t shardline-own:check examples/own_model
export DOCKER_HOST="unix://$work/podman.sock"
podman system service --time=0 "$DOCKER_HOST" &
service=$!
until [ -S "$work/podman.sock" ]; do sleep 0.2; done
"$(dirname "$SHARDLINE")/python" -c 'import sys; from shardline.cli import pipeline; pipeline.write_digits(sys.argv[1])' "$work/my digits"
"$SHARDLINE" run "$work/my digits" --root "$work/root" --on docker --set images.cpu=localhost/shardline-own:check \
  --set model.name=my_models:small --set data.image_size=8 --set train.augment=none | tee "$work/summary"
grep -q '^Promoted' "$work/summary"

echo "== The serving image has no TensorFlow, and answers from a root and as Vertex AI starts it"
"$SHARDLINE" export --root "$work/root"
chmod -R a+rX "$work"
ask='
import importlib.util, json, subprocess, sys, time, urllib.request
assert not importlib.util.find_spec("tensorflow")
server = subprocess.Popen(sys.argv[1:])
for _ in range(100):
    try:
        reply = urllib.request.urlopen("http://127.0.0.1:8080/predict", open("/digits/7/0007.png", "rb").read())
        break
    except OSError:
        time.sleep(0.2)
assert json.load(reply)["predictions"][0]["label"] == "7"
server.terminate()'
answers() {
  podman run --rm --network=none -v "$work/root:/model:ro" -v "$work/my digits:/digits:ro" \
    --entrypoint python shardline-serving:check -c "$ask" "$@"
}
answers shardline serve --root /model
answers tensorflow_model_server --model_name=classifier --rest_api_port=8080 \
  "--model_base_path=/model/models/$(ls "$work/root/models")/saved_model"
podman images --format '{{.Repository}} {{.Size}}' shardline-serving:check
