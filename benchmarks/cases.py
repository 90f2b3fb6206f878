"""The data sets of docs/results.md: how each is trained and scored, and which images are held out."""

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

VIT = {"from_vit": "facebook/dinov2-small"}
FOLDS, USUAL_FOLD = 4, 2  # without a test split, a group's fold is its number modulo FOLDS
TILE_FOLDS = (0, 1, 2)  # tiles.csv lists no tile of the fourth


class Case(NamedTuple):
    minutes: float
    score: str
    flags: dict  # for tnt.train
    folds: Sequence[int] = (USUAL_FOLD,)  # each is the test side in turn
    zoom: int = 1  # enlarged photos give a ViT without words smaller patches

    def score_in(self, scores: dict) -> float:
        return scores[self.score] if self.score in scores else scores["per_class"][self.score]["iou"]


CASES = {
    "tiles": Case(5, "balanced", {**VIT, "label": "label", "group": "tile", "fit": "stretch"}, TILE_FOLDS),
    "solar": Case(5, "r2", {**VIT, "task": "regress", "label": "label"}),
    "cracks": Case(5, "foreground", {**VIT, "task": "segment"}),
    # Validating on the enlarged photos would take most of a short run, so this case does without it.
    "cracks-x2": Case(5, "foreground", {**VIT, "task": "segment", "val_limit": 1, "calibrate": False}, zoom=2),
    "camvid": Case(8, "miou", {**VIT, "task": "segment"}),
    "tile-masks": Case(5, "foreground", {**VIT, "task": "segment", "label": "mask", "group": "tile"}, TILE_FOLDS),
    "cifar10": Case(5, "top1", {}),
    "fashion": Case(5, "top1", {}),
}
TEST_FOLDERS = {"camvid": "val", "cifar10": "val", "fashion": "test"}


def divided(name: str, data: Path, out: Path, fold: int = USUAL_FOLD, tuning: bool = False) -> tuple[Path, Path]:
    """The training data and the scored data. For `tuning`, both are parts of the training side."""
    if name in TEST_FOLDERS:
        train = data / name / "train"
        return _tuning_folders(train, out / f"{name}-tuning") if tuning else (train, data / name / TEST_FOLDERS[name])
    rows, groups = _table(name, data)
    if (zoom := CASES[name].zoom) > 1:
        rows = [_enlarged(row, zoom, out / name) for row in rows]
    scored, dropped = (0 if fold else 1, fold) if tuning else (fold, None)
    stem = name + ("" if fold == USUAL_FOLD else f"-fold{fold}") + "-tuning" * tuning
    paths = out / f"{stem}-train.csv", out / f"{stem}-test.csv"
    for path, folds in zip(paths, (set(range(FOLDS)) - {scored, dropped}, {scored}), strict=True):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row for row, group in zip(rows, groups, strict=True) if group % FOLDS in folds)
    return paths


def _table(name: str, data: Path) -> tuple[list[dict], Sequence[int]]:
    """The rows, and for each the number of its group. A group is never cut."""
    if name == "solar":  # 60 neighbouring cells are about one module
        lines = [line.split() for line in (data / "solar/labels.csv").read_text().splitlines()]
        rows = [{"image": data / "solar" / path, "label": value} for path, value, _ in lines]
        return rows, [at // 60 for at in range(len(rows))]
    if name.startswith("cracks"):
        photos = sorted((data / "cracks/images").iterdir())
        rows = [{"image": path, "mask": data / "cracks/masks" / f"{path.stem}.png"} for path in photos]
        return rows, range(len(rows))
    rows = list(csv.DictReader((data / "tiles.csv").read_text().splitlines()))
    rows = [{**row, "image": data / row["image"], "mask": (data / row["image"]).with_suffix(".png")} for row in rows]
    return rows, [int(row["tile"].rpartition("-")[2]) for row in rows]


def _enlarged(row: dict, zoom: int, out: Path) -> dict:
    """The row for larger copies of its photo and mask."""
    copies = {}
    for column, resample in (("image", Image.Resampling.BICUBIC), ("mask", Image.Resampling.NEAREST)):
        copies[column] = (out / column / f"{row[column].stem}.png").absolute()
        copies[column].parent.mkdir(parents=True, exist_ok=True)
        with Image.open(row[column]) as image:
            image.resize((image.width * zoom, image.height * zoom), resample).save(copies[column], compress_level=1)
    return copies


def _tuning_folders(train: Path, out: Path) -> tuple[Path, Path]:
    """Copies of the files. Every eighth run of 15 is scored, since neighbours may be frames of one video."""
    for folder in train.iterdir():
        for at, path in enumerate(sorted(folder.iterdir())):
            copy = out / ("test" if at // 15 % 8 == 4 else "train") / folder.name / path.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():
                shutil.copyfile(path, copy.with_suffix(".part")).replace(copy)
    if (names := train.parent / "classes.txt").exists():
        shutil.copyfile(names, out / names.name)
    return out / "train", out / "test"
