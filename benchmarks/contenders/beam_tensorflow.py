"""Sharding as the Beam and TensorFlow guides do it: python -m ... SOURCE OUTPUT MODE WORKERS"""

import sys
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions


def to_example(item: tuple[str, int]) -> bytes:
    import tensorflow as tf

    image = tf.io.decode_jpeg(tf.io.read_file(item[0]), channels=3)
    height, width = image.shape[:2]
    scale = 256 / min(height, width)
    if scale < 1:
        size = round(height * scale), round(width * scale)
        image = tf.saturate_cast(tf.image.resize(image, size, antialias=True), tf.uint8)
    features = {
        "image/encoded": {"bytes_list": {"value": [tf.io.encode_jpeg(image, quality=90).numpy()]}},
        "image/class/label": {"int64_list": {"value": [item[1]]}},
    }
    return bytes(tf.train.Example(features={"feature": features}).SerializeToString())


if __name__ == "__main__":
    source, output, mode, workers = sys.argv[1:]
    folders = enumerate(sorted(Path(source).iterdir()))
    items = [(str(file), label) for label, folder in folders for file in folder.iterdir()]
    flags = [
        "--runner=FnApiRunner",
        f"--direct_running_mode={mode}",
        f"--direct_num_workers={workers}",
    ]
    with beam.Pipeline(options=PipelineOptions(flags)) as pipeline:
        _ = (
            pipeline
            | beam.Create(items)
            | beam.Map(to_example)
            | beam.io.WriteToTFRecord(f"{output}/train")
        )
