# Builds and pushes the images with no local Docker:
#   gcloud builds submit --config images/cloudbuild.yaml --substitutions _REGISTRY=...,_TAG=v1
steps:
  - name: gcr.io/cloud-builders/docker
    env: [DOCKER_BUILDKIT=1]
    automapSubstitutions: true
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      for kind in $_KINDS; do
        image="$_REGISTRY/shardline-$kind:$_TAG"
        docker build -f images/Dockerfile --target "$kind" --build-arg "KIND=${kind/dataflow/cpu}" -t "$image" .
        docker push "$image"
      done
substitutions:
  _KINDS: cpu tpu jax dataflow serving
  _TAG: latest
options:
  substitutionOption: ALLOW_LOOSE
timeout: 3600s
