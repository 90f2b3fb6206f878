"""Trains tnt_mini for half a minute on scikit-learn's handwritten digits, reloads it, and draws its predictions.

python examples/demo.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tnt


def main(out: Path) -> None:
    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    pictures = [Image.fromarray(digit).resize((32, 32)) for digit in pixels]  # 8x8 is too coarse to crop
    pairs = list(zip(pictures, digits.target, strict=True))
    # The trainer holds its own validation images out of `seen`, so `unseen` plays no part in the run.
    seen, unseen = train_test_split(pairs, test_size=0.2, stratify=digits.target, random_state=0)

    tnt.train(seen, out, minutes=0.5, flip=False, overwrite=True)

    model = tnt.load(out)
    top1 = tnt.evaluate(model, unseen)["top1"]
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    figure.suptitle(f"tnt_mini on held-out digits: {top1:.1%} correct")
    for axes, (picture, label) in zip(figure.subplots(4, 8).flat, unseen, strict=False):
        [best] = tnt.predict(model, picture, top_k=1)
        axes.imshow(picture, cmap="gray_r")
        axes.set_title(f"{best.label} ({best.probability:.0%})", color="k" if best.label == str(label) else "r")
        axes.axis("off")
    figure.savefig(out / "predictions.png")
    print(f"Top-1 on {len(unseen)} held-out digits: {top1:.1%}. See {out / 'predictions.png'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo"))
