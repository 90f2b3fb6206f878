"""The pointing game: how often a map's peak falls in the defect's mask, for the photo's true class.

python benchmarks/pointing.py RUN TABLE

TABLE has the columns `image` and `label`, and each photo's mask is the PNG beside it. RUN must keep whole photos.
"""

import csv
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import tnt
from tnt.analysis import attribute, outer_rollout, word_rollout


def main(run: str, table: Path, /, layers: tuple[int, ...] = (-1, -3)) -> None:
    """Grad-CAM reads the first norm of each of `layers`."""
    model = tnt.load(run)
    config, hits = model.config, {}

    def as_map(tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, config.prefix :].mT.unflatten(2, config.grid)

    for row in csv.DictReader(table.read_text().splitlines()):
        path = table.parent / row["image"]
        mask = np.asarray(Image.open(path.with_suffix(".png")).convert("L")) >= 128
        if not mask.any():
            continue
        images, target = tnt.preprocess(model, path)[None], config.labels.index(row["label"])
        maps = {
            "attribute": attribute(model, images, target),
            "word rollout": word_rollout(model, images),
            "outer rollout": outer_rollout(model, images),
        }
        for layer in layers:
            with GradCAM(model, [model.blocks[layer].outer.norm1], as_map) as cam:
                maps[f"Grad-CAM, layer {layer}"] = torch.tensor(cam(images, [ClassifierOutputTarget(target)]))
        for name, heat in maps.items():
            heat = F.interpolate(heat[None], mask.shape, mode="bilinear")[0, 0]
            peak = (heat >= heat.max() * 0.9999).nonzero()
            hits.setdefault(name, []).append(
                mask[tuple(peak[(peak - peak.float().mean(0)).norm(dim=1).argmin()].tolist())]
            )
    for name, found in hits.items():
        print(f"| {name} | {np.mean(found):.0%} of {len(found)} |")


if __name__ == "__main__":
    tyro.cli(main)
