"""Draws pictures of cells and fibres with their masks, learns them from scratch, and writes masks and a report.

python examples/segmentation.py [FOLDER] [MINUTES]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from tnt.cli import main as tnt


def write_scenes(folder: Path, count: int, seed: int) -> None:
    noise = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        mask = Image.new("L", (160, 128))
        pen = ImageDraw.Draw(mask)
        for x, y in noise.integers(0, 150, (6, 2)).tolist():
            pen.circle((x, y), noise.integers(5, 14), fill=1)
        for ends in noise.integers(0, 160, (3, 4)).tolist():
            pen.line(ends, fill=2, width=2)
        # Cells and fibres are equally bright, so only their shape tells them apart.
        shapes = np.asarray(mask.point(lambda value: 70 * (value > 0)).filter(ImageFilter.GaussianBlur(0.6)))
        photo = (shapes + noise.normal(noise.integers(60, 120), 14, shapes.shape)).clip(0, 255)
        Image.fromarray(photo.astype(np.uint8)).save(folder / "images" / f"{index}.png")
        mask.save(folder / "masks" / f"{index}.png")


if __name__ == "__main__":
    out, minutes = Path(sys.argv[1] if sys.argv[1:] else "runs/cells"), sys.argv[2] if sys.argv[2:] else "0.7"
    write_scenes(out / "data/train", 60, seed=0)
    write_scenes(out / "data/test", 8, seed=1)
    (out / "data/classes.txt").write_text("background\ncell\nfibre\n")
    training = ["--task", "segment", "--minutes", minutes, "--turns", "--overwrite"]
    for command in (
        ["train", out / "data", "--out", out / "run", *training],
        ["eval", out / "run", out / "data/test", "--report", out / "report.html"],
        ["predict", out / "run", out / "data/test/images", "--out", out / "masks", "--overlay"],
    ):
        if status := tnt([str(each) for each in command]):
            sys.exit(status)
