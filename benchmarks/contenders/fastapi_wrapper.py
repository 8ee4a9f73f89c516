"""The script's model behind FastAPI, as people write it: python -m ... --port PORT

It runs in the environment of peers/pytorch.txt. Its head is random, which takes the same time.
"""

import io
import sys

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from benchmarks.contenders.transformers_script import embed

app, head = FastAPI(), torch.nn.LazyLinear(10)


def answer(data):
    with torch.no_grad():
        probabilities = head(torch.from_numpy(embed([Image.open(io.BytesIO(data))]))).softmax(1)[0]
    return {"label": int(probabilities.argmax()), "probabilities": probabilities.tolist()}


@app.post("/predict")
async def predict(request: Request):
    return await run_in_threadpool(answer, await request.body())


uvicorn.run(app, port=int(sys.argv[-1]), access_log=False)
