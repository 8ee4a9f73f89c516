"""A script that compiles a step for a TPU. Its Python environment has JAX, but not Shardline.

Reads StableHLO from stdin, compiles it for one core of the topology named in argv[1], and prints
one line of JSON.
"""

import json
import sys


def main() -> None:
    """Prints the memory and FLOPs, or the error."""
    import jax
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax.experimental import topologies
    from jaxlib import xla_client

    device = topologies.get_topology_desc(sys.argv[1], "tpu").devices[0]
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(sys.stdin.read())
    try:
        executable = device.client.compile(module, xla_client.DeviceList((device,)), options)
    except jax.errors.JaxRuntimeError as error:
        print(json.dumps({"error": str(error)[:4000]}))
        return
    memory = executable.get_compiled_memory_stats()
    parts = ("argument", "output", "temp", "generated_code")
    needed = sum(getattr(memory, f"{part}_size_in_bytes") for part in parts)
    print(json.dumps({"memory": needed, "flops": executable.cost_analysis()["flops"]}))


if __name__ == "__main__":
    main()
