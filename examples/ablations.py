"""The paper's ablations on tnt_mini. Writes a table and a plot, and resumes where it stopped.

python examples/ablations.py DATA/train DATA/val --out runs/ablations

The baseline has an inner block in both layers, as the paper's has in all. The images are read once and kept in
memory, 12 kB each. Each run picks its best epoch on images held out of the first folder, and is scored on the second.
"""

import hashlib
import json
import statistics
from functools import partial
from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from torch.utils.data import Dataset

import tnt

# Each variant's overrides, and the paper's ImageNet top-1 for the nearest change to TNT-S.
VARIANTS = {
    "baseline": ({}, 81.5),
    "no inner blocks": ({"inner_layers": []}, None),
    "inner block in layer 0 only": ({"inner_layers": [0]}, 80.8),
    "no word positions": ({"word_pos": False}, 80.8),
    "no sentence positions": ({"sentence_pos": False}, 80.7),
    "1 inner head": ({"inner_heads": 1}, 81.0),
    "4 words a sentence": ({"patch_size": 8}, 81.1),
    "no word stem": ({"word_stem": False}, None),
    "paper design": ({"design": "paper"}, None),
}


class InMemory(Dataset):
    """A folder's images, prepared as every variant takes them."""

    def __init__(self, root: Path, classes: list[str] | None = None) -> None:
        folder = tnt.ImageFolder(root, classes, transform=partial(tnt.preprocess, tnt.tnt_mini().config))
        self.classes, self.pairs = folder.classes, list(folder)
        self.targets = [label for _, label in self.pairs]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pairs[index]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for image, label in self.pairs:
            digest.update(image.numpy().tobytes() + label.to_bytes(4))
        return digest.hexdigest()[:8]


def score(train: Dataset, test: Dataset, run: Path, overrides: dict, seed: int, epochs: int) -> float:
    torch.manual_seed(seed)
    start = tnt.tnt_mini(**{"inner_layers": None, **overrides})
    model = tnt.train(train, run, model=start, recipe="quick", seed=seed, epochs=epochs, resume=run.exists())
    return 100 * tnt.evaluate(tnt.optimize(model), test)["top1"]


def main(train: Path, test: Path, /, out: Path = Path("runs/ablations"), seeds: int = 3, epochs: int = 4) -> None:
    scores: dict[str, list[float]] = {name: [] for name in VARIANTS}
    images = InMemory(train)
    unseen = InMemory(test, images.classes)
    runs = out / f"{images.fingerprint()}-{epochs}"  # other images, or another length, get runs of their own
    for seed in range(seeds):
        for name, (overrides, _) in VARIANTS.items():
            run = runs / f"{name.replace(' ', '-')}-{seed}"
            scores[name].append(score(images, unseen, run, overrides, seed, epochs))
            print(f"{name}, seed {seed}: {scores[name][-1]:.1f}%", flush=True)
    (out / "scores.json").write_text(json.dumps(scores, indent=1))

    lines = ["| Variant | Mean top-1 | Lowest to highest | The paper's, TNT-S on ImageNet |", "| --- " * 4 + "|"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in scores.items():
        mean = statistics.mean(values)
        lines.append(f"| {name} | {mean:.1f} | {min(values):.1f} to {max(values):.1f} | {VARIANTS[name][1] or ''} |")
        axes.plot(values, [name] * seeds, "o", color="grey", alpha=0.6)
        axes.plot(mean, name, "|", color="tab:orange", markersize=16, markeredgewidth=2)
    axes.set(xlabel="top-1, %: each seed, and their mean")
    axes.invert_yaxis()
    figure.savefig(out / "ablations.png")
    (out / "ablations.md").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
