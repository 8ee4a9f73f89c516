"""Labels each day's images and checks them for drift, as a pipeline that can be scheduled.

python examples/nightly_check.py IMAGE nightly.yaml
"""

import sys

from kfp import compiler, dsl

from shardline import components


def pipeline_on(image):
    @dsl.pipeline
    def nightly_check(root: str, images: str, table: str) -> bool:
        predict = components.on_image(components.predict, image)
        drift = components.on_image(components.drift, image)
        # KFP's cache would see neither new images nor a new champion.
        predict(root=root, source=images, table=table).set_caching_options(False)
        return drift(root=root, source=images).set_caching_options(False).outputs["Output"]

    return nightly_check


if __name__ == "__main__":
    compiler.Compiler().compile(pipeline_on(sys.argv[1]), sys.argv[2])
