"""Labels every pixel of scenes made from scikit-learn's handwritten digits, with and without the word map.

python examples/segmentation.py
"""

from pathlib import Path

import torch
import torch.nn.functional as F
import tyro
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

from tnt import tnt_nano

SIZE, CLASSES = 48, 11  # the background is class 0


class Segmenter(nn.Module):
    """A dense head at stride 4. The sentence map says which digit, and the word map where its strokes are."""

    def __init__(self, use_words: bool, width: int = 32) -> None:
        super().__init__()
        self.backbone = tnt_nano(img_size=SIZE, patch_size=16, word_size=4, in_chans=1, num_classes=0)
        config = self.backbone.config
        self.from_sentences = nn.Conv2d(config.outer_dim, width, 1)
        self.from_words = nn.Conv2d(config.inner_dim, width, 1) if use_words else None
        self.head = nn.Sequential(
            nn.GELU(), nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, CLASSES, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        [(sentences, words)] = self.backbone.forward_intermediates(
            images, 1, norm=True, intermediates_only=True, return_words=True
        )
        features = F.interpolate(self.from_sentences(sentences), words.shape[2:], mode="bilinear")
        if self.from_words is not None:
            features = features + self.from_words(words)
        return F.interpolate(self.head(features), images.shape[2:], mode="bilinear")


def scenes(ink: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Two digits anywhere on a noisy ground, and the class of each pixel."""
    images, masks = torch.zeros(count, 1, SIZE, SIZE), torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    side = ink.shape[-1]
    for image, mask in zip(images, masks, strict=True):
        for digit in torch.randint(len(ink), (2,)):
            y, x = torch.randint(SIZE - side + 1, (2,)).tolist()
            box = (..., slice(y, y + side), slice(x, x + side))
            image[box] = torch.maximum(image[box], ink[digit])
            mask[box][ink[digit, 0] > 0.4] = labels[digit] + 1
    return 2 * images - 0.5 + 0.1 * torch.randn_like(images), masks


def train(model: Segmenter, ink: Tensor, labels: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, disable=None):
        images, masks = scenes(ink, labels, 32)
        optimizer.zero_grad()
        F.cross_entropy(model(images), masks).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def overlap(predicted: Tensor, true: Tensor) -> float:
    return ((predicted & true).sum() / (predicted | true).sum()).item()


def main(steps: int = 2000, out: Path = Path("runs/segmentation.png")) -> None:
    digits = load_digits()
    ink = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, 24, mode="bilinear")
    labels = torch.tensor(digits.target)
    seen = torch.arange(len(ink)) % 5 != 0
    torch.manual_seed(0)
    images, masks = scenes(ink[~seen], labels[~seen], 500)

    rows = {"scene": images[:, 0], "truth": masks}
    for name, use_words in (("sentences only", False), ("with words", True)):
        torch.manual_seed(1)
        model = Segmenter(use_words)
        train(model, ink[seen], labels[seen], steps)
        with torch.no_grad():
            rows[name] = predicted = model.eval()(images).argmax(1)
        mean_iou = sum(overlap(predicted == c, masks == c) for c in range(CLASSES)) / CLASSES
        print(f"{name}: mean IoU {mean_iou:.1%}, IoU of all strokes {overlap(predicted > 0, masks > 0):.1%}")

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    grid = figure.subplots(len(rows), 8, subplot_kw={"xticks": [], "yticks": []})
    for panels, (name, pictures) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(name)
        style = {"cmap": "gray"} if name == "scene" else {"cmap": "nipy_spectral", "vmin": 0, "vmax": CLASSES}
        for axes, picture in zip(panels, pictures, strict=False):
            axes.imshow(picture.numpy(), interpolation="nearest", **style)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)


if __name__ == "__main__":
    tyro.cli(main)
