PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
COMPILE := $(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11
FOR_LINUX := $(COMPILE) --python-platform x86_64-manylinux_2_36 -c requirements/dev.txt
FOR_IMAGE := $(FOR_LINUX) --extra dicom --extra notify --extra s3 --extra vertex pyproject.toml requirements/image.in
ENGINE ?= docker
KINDS ?= cpu tpu jax dataflow serving
TAG ?= latest

.PHONY: help install demo test test-slow tpu-compiler mediapipe mlflow axe site lint bench format pins dist check-wheel check-lowest check-apple images push check-images

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-14s %s\n", $$1, $$2}' Makefile

install: $(READY) ## Create .venv with the pinned dependencies and this checkout

# Compiled bytecode makes every step's imports several times faster.
$(READY): requirements/dev.txt pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep -o '^uv==[^ ]*' requirements/dev.txt)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements/dev.txt -e .
	$(BIN)/python -m compileall -q src components pipelines
	touch $@

demo: $(READY) ## Run the whole pipeline on handwritten digits
	$(BIN)/shardline demo

test: $(READY) ## Run the tests; SHARDLINE_TEST_DATA adds those on real photos
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m "not slow" $(ARGS)

test-slow: $(READY) ## Run the slow proofs: whole pipelines, killed processes, replicas, real models
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m slow $(ARGS)

tpu-compiler: $(READY) ## Install the TPU compiler that preflight and its tests use
	$(BIN)/python -c 'from shardline.training import tpu_compiler as c; c.is_installed() or c.install()'

# It needs another protobuf and NumPy than we do. Its classifier needs few of its dependencies.
mediapipe: $(READY) ## Install MediaPipe and OpenCV 4, on which tests try the exports
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/mediapipe
	$(BIN)/uv pip install --quiet --python build/mediapipe --no-deps mediapipe==0.10.21 opencv-python-headless==4.14.0.94
	$(BIN)/uv pip install --quiet --python build/mediapipe \
	  absl-py attrs flatbuffers matplotlib 'numpy<2' 'protobuf<5'

mlflow: $(READY) ## Install MLflow's server, to which a test logs a run
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/mlflow
	$(BIN)/uv pip install --quiet --python build/mlflow mlflow==$$(sed -n 's/^mlflow-skinny==//p' requirements/dev.txt)

axe: ## Fetch axe-core, with which the browser tests check accessibility
	npm install --silent --prefix build/axe --no-package-lock --no-save --ignore-scripts axe-core@4.14.1

site: $(READY) ## Build the manual as a site in build/site; any broken link is an error
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/mkdocs
	$(BIN)/uv pip install --quiet --python build/mkdocs -r requirements/docs.txt
	rm -rf build/manual && mkdir -p build/manual/tests
	cp -R README.md CHANGELOG.md docs examples deploy build/manual/
	cp tests/test_toy_model.py build/manual/tests/
	NO_MKDOCS_2_WARNING=1 build/mkdocs/bin/mkdocs build

# mypy and import-linter cannot follow setup.py's mapping, so they get the package as installed.
lint: $(READY) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -Rp src/shardline build/lint/ && cp -Rp components pipelines build/lint/shardline/
	MYPYPATH=build/lint $(BIN)/mypy -p shardline
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache --no-logo

bench: $(READY) ## Run the benchmarks on SHARDLINE_TEST_DATA; ARGS picks sections
	$(BIN)/python -m benchmarks $(ARGS)

format: $(READY) ## Format the code and fix what ruff can
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

pins: ## Rewrite requirements/*.txt; ARGS=--upgrade moves to newer versions
	$(COMPILE) --universal $(addprefix --extra ,dicom jax mlflow notify onnx s3 vertex video) pyproject.toml requirements/dev.in -o requirements/dev.txt $(ARGS)
	$(COMPILE) --universal requirements/docs.in -o requirements/docs.txt $(ARGS)
	$(FOR_IMAGE) --extra mlflow requirements/cpu.in --override requirements/overrides.in -o requirements/cpu.txt
	$(FOR_LINUX) requirements/serving.in requirements/image.in -o requirements/serving.txt
	$(FOR_IMAGE) --extra gpu -o requirements/gpu.txt
	$(FOR_IMAGE) requirements/tpu.in --override requirements/overrides.in -o requirements/tpu.txt
	$(FOR_IMAGE) --extra tpu requirements/cpu.in --override requirements/overrides.in -o requirements/jax.txt

dist: $(READY) ## Build the source archive, and the wheel from that, into dist/
	rm -rf dist && $(BIN)/python -m build --installer uv --quiet

check-wheel: dist ## Install the wheel with the CPU image's pins, and run the demo outside the checkout
	work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && \
	$(BIN)/uv venv --quiet --python $(BIN)/python "$$work/venv" && \
	$(BIN)/uv pip install --quiet --python "$$work/venv" --no-deps -r requirements/cpu.txt dist/*.whl && \
	cd "$$work" && venv/bin/shardline demo > summary && cat summary && grep -q '^Promoted' summary

check-lowest: dist ## Run the demo with the lowest version that pyproject.toml allows of each dependency
	work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && \
	$(BIN)/uv venv --quiet --python $(BIN)/python "$$work/venv" && \
	$(BIN)/uv pip install --quiet --python "$$work/venv" --resolution lowest-direct -r pyproject.toml \
	  -r requirements/cpu.in --override requirements/overrides.in dist/*.whl && \
	cd "$$work" && venv/bin/shardline demo | grep '^Promoted'

check-apple: $(READY) ## Check that the dependencies and extras resolve for Apple silicon
	MACOSX_DEPLOYMENT_TARGET=14.0 $(COMPILE) --python-platform aarch64-apple-darwin pyproject.toml \
	  $(addprefix --extra ,dicom jax mlflow notify onnx s3 vertex video) > /dev/null

images: ## Build the images named in KINDS (cpu tpu jax gpu dataflow serving)
	for kind in $(KINDS); do \
	  $(ENGINE) build -f images/Dockerfile --target $$kind --build-arg KIND=$$(echo $$kind | sed s/dataflow/cpu/) $(BUILD_ARGS) \
	    -t $(if $(REGISTRY),$(REGISTRY)/)shardline-$$kind:$(TAG) . || exit; \
	done

push: ## Build the images and push them to REGISTRY, with TAG
	@test -n "$(REGISTRY)" || { echo "Set REGISTRY to your Artifact Registry repository."; exit 2; }
	$(MAKE) images BUILD_ARGS="--platform linux/amd64 $(BUILD_ARGS)"
	for kind in $(KINDS); do $(ENGINE) push $(REGISTRY)/shardline-$$kind:$(TAG) || exit; done
	@for kind in $(KINDS); do echo "images.$$kind: $(REGISTRY)/shardline-$$kind:$(TAG)"; done

check-images: $(READY) ## Build the CPU, TPU and serving images with podman, and run the product in them
	SHARDLINE=$(abspath $(BIN))/shardline images/check.sh
