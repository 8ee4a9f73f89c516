"""The limit for sharding: scaled decoding and nothing else. python -m ... SOURCE THREADS"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simplejpeg


def decode(path: Path) -> int:
    return int(simplejpeg.decode_jpeg(path.read_bytes(), min_width=256, min_height=256).size)


if __name__ == "__main__":
    with ThreadPoolExecutor(int(sys.argv[2])) as pool:
        print(sum(pool.map(decode, Path(sys.argv[1]).glob("*/*.jpg"))))
