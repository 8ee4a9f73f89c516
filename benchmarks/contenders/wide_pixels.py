"""A backbone with as many features as DINOv2's pooled embedding: an image's 16 × 16 pixels."""

from shardline.settings.catalog import INCLUDED, Backbone

PIXELS = Backbone(name="pixels", builder=f"{__name__}:build", weights=INCLUDED)


def build(_description, _weights, images):
    from keras import layers

    from shardline.nn.pooling import Outputs

    return Outputs({"pooled": layers.Flatten()(layers.Rescaling(1 / 127.5, -1)(images))})
