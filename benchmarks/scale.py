"""How time and peak memory grow with the data: a table's rows, a stream's images, and a photo's pixels.

python benchmarks/scale.py [table] [shards] [photo]

Each case runs in a process of its own. A table's rows name the same 1,000 small photos, so decoding is left out.
"""

import io
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

CASES = {"table": (10**4, 5 * 10**4, 25 * 10**4, 10**6), "shards": (10**4, 4 * 10**4), "photo": (10**6, 5 * 10**7)}


def write(kind: str, size: int, root: Path) -> None:
    noise = np.random.default_rng(0)
    if kind == "photo":
        side = int(size**0.5)
        Image.fromarray(noise.integers(0, 256, (99, 99, 3), np.uint8)).resize((side, side)).save(root / "photo.jpg")
        return
    files = [io.BytesIO() for _ in range(1000)]
    for at, file in enumerate(files):
        Image.fromarray(noise.integers(0, 256, (64, 64, 3), np.uint8)).save(file, "BMP")
        (root / f"{at}.bmp").write_bytes(file.getvalue())
    if kind == "table":
        (root / "t.csv").write_text("image,label\n" + "".join(f"{at % 1000}.bmp,c{at % 10}\n" for at in range(size)))
        return
    shard = pyarrow.table({"image": [file.getvalue() for file in files], "label": [at % 10 for at in range(1000)]})
    for number in range(size // 1000):
        pyarrow.parquet.write_table(shard, root / f"{number}.parquet", row_group_size=250)


def measure(kind: str, root: Path) -> tuple[float, int]:
    import tnt

    sizes = {"depth": 1, "inner_dim": 4, "inner_heads": 1, "outer_dim": 8, "outer_heads": 1, "patch_size": 16}
    dense = {"task": "segment", "pool": "none", "dense_dim": 4, "img_size": 224, "num_classes": 3}
    model, began = tnt.TNT(tnt.TNTConfig(**sizes, **(dense if kind == "photo" else {"img_size": 16}))), time.monotonic()
    if kind == "photo":
        tnt.predict(model, root / "photo.jpg")
    elif kind == "table":
        tnt.train(root / "t.csv", root / "run", model=model, epochs=1, epoch_size=64, val_limit=64)
    else:
        tnt.train(str(root / "*.parquet"), root / "run", model=model, epochs=1, batch_size=256, crop_scale=1.0)
    return time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    for kind in sys.argv[1:] or CASES:
        for size in CASES[kind]:
            with (
                tempfile.TemporaryDirectory() as folder,
                multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
            ):
                pool.apply(write, (kind, size, Path(folder)))
                seconds, peak = pool.apply(measure, (kind, Path(folder)))
            print(f"| {kind} | {size:,} | {seconds:.1f} s | {peak} MiB |", flush=True)
