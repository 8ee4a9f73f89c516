# Build with --target KIND --build-arg KIND=KIND, where KIND is cpu, tpu, jax, gpu, dataflow or serving.
# The base needs Python 3.11 with venv, and glibc 2.36 or later.
ARG BASE_IMAGE=python:3.11.9-slim-bookworm
ARG BEAM_IMAGE=apache/beam_python3.11_sdk:2.78.0

FROM ${BASE_IMAGE} AS dependencies
ARG KIND=cpu
COPY requirements/${KIND}.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir "$(grep -o '^uv==[^ ]*' /opt/requirements.txt)" \
    && /opt/venv/bin/uv pip install --python /opt/venv --no-cache --no-deps --compile-bytecode \
        -r /opt/requirements.txt
# Users add their own model code to /opt/models.
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/opt/models PYTHONUNBUFFERED=1
# A cluster's launcher keeps artifacts below these folders, and may run as any user.
RUN useradd --uid 1000 --create-home shardline && install -d -m 1777 /minio /s3 /gcs
# `shardline doctor` compares this with its own.
LABEL org.opencontainers.image.version=0.3.0

FROM dependencies AS code
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY src src
COPY components components
COPY pipelines pipelines
RUN uv pip install --python /opt/venv --no-cache --no-deps --compile-bytecode --prefix /code .

FROM ${BEAM_IMAGE} AS beam

# A pipeline step replaces the entry point; a Dataflow worker uses it.
FROM dependencies AS cpu
COPY --from=beam /opt/apache/beam /opt/apache/beam
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
COPY --from=code /code /opt/venv
ENV SHARDLINE_UNPRIVILEGED_IMAGE=1
USER 1000:1000

# Built with KIND=cpu. Dataflow mounts folders that only the superuser can write to.
FROM cpu AS dataflow
USER 0:0

# Google's examples open the TPU's devices as the superuser.
FROM dependencies AS tpu
RUN ln -s /opt/venv/lib/python3.11/site-packages/libtpu/libtpu.so /lib/libtpu.so
ENV PJRT_DEVICE=TPU NEXT_PLUGGABLE_DEVICE_USE_C_API=true \
    TF_PLUGGABLE_DEVICE_LIBRARY_PATH=/lib/libtpu.so TPU_LIBRARY_PATH=/lib/libtpu.so
COPY --from=code /code /opt/venv

# JAX drives the TPU, with a libtpu that TensorFlow's TPU build could not load.
FROM dependencies AS jax
COPY --from=code /code /opt/venv

# CUDA comes from the wheels, and the driver from the host.
FROM dependencies AS gpu
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=code /code /opt/venv
USER 1000:1000

# `shardline serve`, with no TensorFlow. The installers stay behind.
FROM dependencies AS serving-packages
RUN /opt/venv/bin/pip uninstall --quiet --yes uv pip setuptools

FROM ${BASE_IMAGE} AS serving
COPY --from=serving-packages /opt/venv /opt/venv
COPY --from=code /code /opt/venv
COPY images/tensorflow_model_server /usr/bin/
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
USER 1000:1000
EXPOSE 8080
ENTRYPOINT ["shardline", "serve", "--host", "0.0.0.0"]
