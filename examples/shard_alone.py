"""The shard component in a pipeline of your own.

python examples/shard_alone.py photos/ shardline-root
"""

import os
import sys
import tempfile

from kfp import dsl, local
from kfp.dsl import Dataset, Input

from shardline import components


@dsl.component(base_image=components.DEFAULT_IMAGE, install_kfp_package=False)
def count_records(root: str, dataset: Input[Dataset]) -> int:
    """Stands for your own step, which needs only the manifest."""
    import json
    import pathlib

    manifest = json.loads(pathlib.Path(dataset.path, "manifest.json").read_text())
    print("Shards:", [f"{root}/{shard['path']}" for shard in manifest["shards"]])
    return sum(shard["records"] for shard in manifest["shards"])


@dsl.pipeline
def my_pipeline(source: str, root: str) -> int:
    shard = components.shard(source=source, root=root, settings={"data.image_size": 128})
    shard.set_caching_options(False)  # KFP's cache would not see new images behind the same path.
    return count_records(root=root, dataset=shard.outputs["dataset"]).output


if __name__ == "__main__":
    source, root = map(os.path.abspath, sys.argv[1:])
    with tempfile.TemporaryDirectory() as outputs:
        local.init(local.SubprocessRunner(use_venv=False), pipeline_root=outputs)
        print(f"{my_pipeline(source=source, root=root).output} records")
