"""The quickest backbone: its features are the picture's own pixels, at 8 × 8."""

from shardline.settings.catalog import INCLUDED, Backbone

PIXELS = Backbone(name="pixels", builder=f"{__name__}:build", weights=INCLUDED)


def build(_description, _weights, images):
    from keras import layers  # A root that has the converted graph needs no TensorFlow.

    from shardline.nn.pooling import Outputs

    small = layers.AveragePooling2D(images.shape[1] // 8)(layers.Rescaling(1 / 127.5, -1)(images))
    return Outputs({"pooled": layers.Flatten()(small)})
