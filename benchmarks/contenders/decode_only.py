"""The limit for sharding: scaled decoding and nothing else. python -m ... SOURCE THREADS"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simplejpeg


def decode(path: Path) -> int:
    data = path.read_bytes()
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    scale = max(n for n in (1, 2, 4, 8) if n == 1 or min(height, width) >= 256 * n)
    return int(
        simplejpeg.decode_jpeg(data, min_width=width // scale, min_height=height // scale).size
    )


if __name__ == "__main__":
    with ThreadPoolExecutor(int(sys.argv[2])) as pool:
        print(sum(pool.map(decode, Path(sys.argv[1]).glob("*/*.jpg"))))
