"""Checks the rollouts by deletion: hiding the pixels that they rank first should hurt more than hiding others.

python benchmarks/deletion.py RUN DATA/val
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro
from torch.utils.data import DataLoader, Subset

import tnt
from tnt.analysis import outer_rollout, word_rollout

SHARES = (0, 1 / 8, 1 / 4, 1 / 2)


def main(model: str, data: Path, /, count: int = 2000) -> None:
    """Prints top-1 accuracy with each share of the pixels set to the normalisation's mean."""
    torch.manual_seed(0)
    network = tnt.load(model)
    fast = tnt.optimize(network)
    folder = tnt.ImageFolder(data, network.config.labels, partial(tnt.preprocess, network))
    subset = Subset(folder, torch.randperm(len(folder))[:count].tolist())
    hits: dict[str, torch.Tensor] = {}
    for images, labels in DataLoader(subset, 50):
        words, sentences = word_rollout(network, images), outer_rollout(network, images)
        rankings = {
            "Word rollout": words,
            "Random words": torch.rand_like(words),
            "Outer rollout": sentences,
            "Random sentences": torch.rand_like(sentences),
        }
        for name, scores in rankings.items():
            rank = scores.flatten(1).argsort(descending=True).argsort().view_as(scores) / scores[0].numel()
            rank = F.interpolate(rank[:, None], images.shape[2:], mode="nearest-exact")
            correct = [(fast(images * (rank >= share)).argmax(1) == labels).sum() for share in SHARES]
            hits[name] = hits.get(name, 0) + torch.stack(correct)
    print("| Hidden first | " + " | ".join(f"{share:.1%} hidden" for share in SHARES) + " |")
    print("| --- " * (1 + len(SHARES)) + "|")
    for name, correct in hits.items():
        print(f"| {name} | " + " | ".join(f"{each / len(subset):.1%}" for each in correct) + " |")


if __name__ == "__main__":
    tyro.cli(main)
