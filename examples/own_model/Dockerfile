# Adds your model code to one of Shardline's images. Do it for the CPU image, where scan hashes
# the code, and for the image that trains.
#   docker build --build-arg IMAGE=shardline-cpu:latest -t my-cpu examples/own_model
ARG IMAGE=shardline-cpu:latest
FROM ${IMAGE}
COPY my_models.py /opt/models/
