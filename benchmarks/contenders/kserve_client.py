"""A server's labels for some files, through KServe's own client: python -m ... URL FILE..."""

import asyncio
import base64
import json
import sys
from pathlib import Path

from kserve import InferenceRESTClient, RESTConfig


async def labels(url, files):
    client, found = InferenceRESTClient(RESTConfig(protocol="v1")), []
    assert await client.is_server_live(url)
    assert await client.is_model_ready(url, "classifier")
    for start in range(0, len(files), 16):
        encoded = (base64.b64encode(Path(file).read_bytes()) for file in files[start : start + 16])
        body = {"instances": [{"image_bytes": {"b64": text.decode()}} for text in encoded]}
        reply = await client.infer(url, body, model_name="classifier")
        found += [row["label"] for row in reply["predictions"]]
    return found


print(json.dumps(asyncio.run(labels(sys.argv[1], sys.argv[2:]))))
