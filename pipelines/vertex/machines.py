"""The Vertex AI machine for each accelerator, and where it is offered."""

from shardline.errors import InputError
from shardline.settings import Settings
from shardline.training import hardware

# One host only: TensorFlow on several needs a base image whose Python is too old for Keras 3.
_TPUS: dict[str, dict[str, str | int]] = {
    "v5e-1": {"machine_type": "ct5lp-hightpu-1t", "tpu_topology": "1x1"},
    "v5e-4": {"machine_type": "ct5lp-hightpu-4t", "tpu_topology": "2x2"},
    "v5e-8": {"machine_type": "ct5lp-hightpu-8t", "tpu_topology": "2x4"},
    "v2-8": {"machine_type": "cloud-tpu", "accelerator_type": "TPU_V2", "accelerator_count": 8},
    "v3-8": {"machine_type": "cloud-tpu", "accelerator_type": "TPU_V3", "accelerator_count": 8},
}
_TPU_REGIONS = {
    "v2": ("us-central1", "europe-west4", "asia-east1"),
    "v3": ("us-central1", "europe-west4"),
    "v5e": ("us-central1", "us-east1", "us-west1", "us-west4"),
}
_GPU_MACHINES = {
    "NVIDIA_L4": {
        1: "g2-standard-12",
        2: "g2-standard-24",
        4: "g2-standard-48",
        8: "g2-standard-96",
    },
    "NVIDIA_TESLA_T4": {1: "n1-standard-8", 2: "n1-standard-16", 4: "n1-standard-32"},
    "NVIDIA_TESLA_A100": {count: f"a2-highgpu-{count}g" for count in (1, 2, 4, 8)},
}
_CPU_MACHINE = "n1-standard-8"


def for_training(settings: Settings) -> dict[str, str | int]:
    """The `machineSpec` of the train step."""
    vertex, wanted = settings.vertex, hardware.requested(settings.train)
    if wanted.kind == "cpu":
        return {"machine_type": vertex.machine_type or _CPU_MACHINE}
    if wanted.kind == "gpu":
        machine = vertex.machine_type or _GPU_MACHINES.get(vertex.gpu_type, {}).get(wanted.replicas)
        if not machine:
            known = "; ".join(f"{name} × {list(counts)}" for name, counts in _GPU_MACHINES.items())
            raise InputError(
                f"No machine is known for {wanted.replicas} × {vertex.gpu_type}. Set "
                f"vertex.machine_type, or choose from {known}."
            )
        return {
            "machine_type": machine,
            "accelerator_type": vertex.gpu_type,
            "accelerator_count": wanted.replicas,
        }

    name = settings.train.accelerator
    if name not in _TPUS:
        raise InputError(
            f"On Vertex AI a TPU is one of {', '.join(_TPUS)}; got train.accelerator={name}."
        )
    if vertex.machine_type not in ("", _TPUS[name]["machine_type"]):
        raise InputError(f"A {name} is a {_TPUS[name]['machine_type']}; unset vertex.machine_type.")
    regions = _TPU_REGIONS[name.partition("-")[0]]
    if vertex.region not in regions:
        raise InputError(
            f"Vertex AI does not train on a {name} in {vertex.region}. Set vertex.region to one of "
            f"{', '.join(regions)}."
        )
    return _TPUS[name]
