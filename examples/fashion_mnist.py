"""Writes Fashion-MNIST (Zalando Research, MIT licence) as PNG class folders, train/ and test/.

apt-get install dataset-fashion-mnist
python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist fashion
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = read(source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        for index, label in enumerate(read(source / f"{prefix}-labels-idx1-ubyte.gz", 8)):
            (out / split / NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[index]).save(out / split / NAMES[label] / f"{index}.png")
