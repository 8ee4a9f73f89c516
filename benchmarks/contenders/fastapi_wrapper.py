"""A SavedModel behind FastAPI, as people write it: python -m ... SAVED_MODEL --port PORT"""

import os
import sys

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

import tensorflow as tf
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

model, app = tf.saved_model.load(sys.argv[1]), FastAPI()


@app.post("/predict")
async def predict(request: Request):
    files = tf.constant([await request.body()])
    answer = await run_in_threadpool(model.signatures["serving_default"], image_bytes=files)
    return {
        "label": answer["label"].numpy()[0].decode(),
        "probabilities": answer["probabilities"].numpy()[0].tolist(),
    }


uvicorn.run(app, port=int(sys.argv[-1]), access_log=False)
