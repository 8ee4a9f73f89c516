"""The default model's backbone under each runtime: python -m ... ROOT SCRATCH PHOTO...

The last column is the mean change in the photos' pooled features from LiteRT's in float32, in
standard deviations of those features.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.quantization import quantize_dynamic

from shardline.base import machine
from shardline.exports import converting, onnx_file
from shardline.inference import eight_bits, litert_to_onnx
from shardline.nn import networks
from shardline.registry import models
from shardline.settings import Model

BATCH, SECONDS, CORES = 8, 2, machine.cores()
root, scratch = sys.argv[1], Path(sys.argv[2])
model = Model(name=models.load(root).card.recipe.model)
weights = [Path(path) for path in networks.fetch_weights(root, model)]
backbones = {
    policy: networks.build(model, weights, 224, 2, policy).backbone
    for policy in ("float32", "mixed_bfloat16")
}


def graph(batch):
    network = converting.freeze(backbones["float32"])
    return converting.graph(lambda x: {"features": network(x)}, "pixels", (batch, 224, 224, 3))


lite = {batch: converting.to_litert(graph(batch)) for batch in (1, BATCH)}
rounded = {batch: eight_bits.quantise_weights(content) for batch, content in lite.items()}
(scratch / "32.onnx").write_bytes(onnx_file.convert(graph(None)).SerializeToString())
quantize_dynamic(scratch / "32.onnx", scratch / "8.onnx", ["MatMul"], per_channel=True)
for batch, content in lite.items():
    (scratch / f"ours-{batch}.onnx").write_bytes(litert_to_onnx.translate(content))


def litert(contents):
    def started(batch, threads):
        interpreter = Interpreter(model_content=contents[batch], num_threads=threads)
        interpreter.allocate_tensors()

        def call(pixels):
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
            interpreter.invoke()
            return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

        return call

    return started


def onnx(name):
    def started(batch, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(scratch / name.format(batch=batch), options)
        return lambda pixels: session.run(None, {"pixels": pixels})[0]

    return started


def tensorflow(policy):
    """It has one pool of threads for the process."""
    function = tf.function(lambda pixels: backbones[policy](pixels, training=False))
    return lambda *_: function


def rate(start, batch, callers):
    pixels = np.float32(np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3)))
    calls = [start(batch, CORES // callers) for _ in range(callers)]
    for call in calls:
        call(pixels)

    def timed(call):
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SECONDS:
            call(pixels)
            count += batch
        return count / elapsed

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(timed, calls))


runtimes = {
    "LiteRT, float32": litert(lite),
    "LiteRT, 8 bits": litert(rounded),
    "ONNX Runtime, float32": onnx("32.onnx"),
    "ONNX Runtime, its own 8 bits": onnx("8.onnx"),
    "ONNX Runtime, Shardline's 8 bits": onnx("ours-{batch}.onnx"),
    "TensorFlow with oneDNN, float32": tensorflow("float32"),
    "TensorFlow with oneDNN, bfloat16": tensorflow("mixed_bfloat16"),
}
ways = [(1, CORES), (1, 1), (BATCH, 1)]
rounds = [[[rate(start, *way) for way in ways] for start in runtimes.values()] for _ in range(3)]
photos = [cv2.imread(file, cv2.IMREAD_COLOR_RGB) for file in sys.argv[3:]]
photos = np.float32([cv2.resize(p, (224, 224), interpolation=cv2.INTER_AREA) for p in photos])
calls, layout = (start(1, CORES) for start in runtimes.values()), models.load(root).card.layout
features = [layout.pooled(np.float32([call(p[None])[0] for p in photos])) for call in calls]
changes = [np.abs(rows - features[0]).mean() / features[0].std(0).mean() for rows in features]
print(f"| Images/s | An image to a core | All cores on one | Batches of {BATCH} | Change |")
print("|---|--:|--:|--:|--:|")
for name, rates, change in zip(runtimes, np.median(rounds, 0), changes, strict=True):
    print(f"| {name} | {' | '.join(f'{value:.1f}' for value in rates)} | {change:.2f} |")
