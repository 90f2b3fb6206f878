"""Scoring a model on labelled images, each counted exactly once."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from tnt.data.datasets import by_name, classes_of, collate, with_samples
from tnt.data.folders import ImageFolder, Sample, scan, subfolders
from tnt.data.splits import check_files
from tnt.data.transforms import prepare
from tnt.deploy.borrowing import evaluating, on_device_of
from tnt.deploy.prediction import require_head
from tnt.model.config import TNTConfig
from tnt.training.world import World, leave_signals_to_the_trainer
from tnt.weights.catalogue import imagenet_names


@dataclass
class Tally:
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)  # (true, predicted) -> images
    top_k_hits: int = 0
    loss_sum: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.pairs + other.pairs, self.top_k_hits + other.top_k_hits, self.loss_sum + other.loss_sum)

    def record(self, logits: Tensor, labels: Tensor, k: int) -> None:
        self.pairs.update(zip(labels.tolist(), logits.argmax(-1).tolist(), strict=True))
        self.top_k_hits += int((logits.topk(k).indices == labels[:, None]).sum())
        self.loss_sum += F.cross_entropy(logits, labels, reduction="sum").item()

    def scores(self) -> dict[str, float]:
        count = self.pairs.total()
        hits = sum(images for (true, predicted), images in self.pairs.items() if true == predicted)
        return {"top1": hits / count, "loss": self.loss_sum / count, "count": count}


def evaluate(
    model: Any,
    data: Any,
    *,
    top_k: int = 5,
    batch_size: int = 64,
    skip_unreadable: bool = False,
    workers: int = 0,
) -> dict[str, Any]:
    """Scores `model` on one split's folder, or on a Dataset of (image, label). Classes map by name.

    Returns `top1`, `loss`, `count`, `topk` with its `k`, `per_class` and the `skipped` files.
    """
    require_head(model, top_k)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    names = model.config.labels
    skipped: list[str] = []
    if isinstance(data, str | os.PathLike):
        root = Path(data).expanduser()
        _, samples = scan(root, _folder_names(root, names))
        data, skipped = _readable(samples, skip_unreadable, workers)
    elif isinstance(data, ImageFolder):
        samples, skipped = _readable(data.samples, skip_unreadable, workers)
        data = with_samples(data, samples)
    own = classes_of(data) or []
    # A model without names takes a Dataset's labels as they are, if it has every class.
    if model.config.class_names or len(own) != len(names) or set(own) == set(names):
        data = by_name(data, names)
    k = min(top_k, len(names))
    [tally] = count([model], data, k, batch_size, workers, World(next(model.parameters()).device))

    sizes: Counter[int] = Counter()
    for (true, _), images in tally.pairs.items():
        sizes[true] += images
    per_class = {names[i]: {"top1": tally.pairs[i, i] / size, "count": size} for i, size in sorted(sizes.items())}
    topk = tally.top_k_hits / len(data)
    return {**tally.scores(), "topk": topk, "k": k, "per_class": per_class, "skipped": skipped}


def count(models: Sequence[Any], data: Any, k: int, batch_size: int, workers: int, world: World) -> list[Tally]:
    """A tally per model, from one pass over the data. Processes share the images, without padding."""
    loader = DataLoader(
        data,
        batch_size,
        sampler=range(world.rank, len(data), world.size),
        num_workers=workers,
        worker_init_fn=leave_signals_to_the_trainer,
        collate_fn=partial(_batch, models[0].config),
    )
    tallies = [Tally() for _ in models]
    for images, labels in tqdm(loader, "scoring", unit="batch", leave=False, disable=None if world.is_main else True):
        for model, tally in zip(models, tallies, strict=True):
            with evaluating(model) as model:
                tally.record(model(on_device_of(model, images)).float().cpu(), labels, k)
    return [sum(parts, Tally()) for parts in zip(*world.gather(tallies), strict=True)]


def _readable(samples: list[Sample], skip_unreadable: bool, workers: int) -> tuple[list[Sample], list[str]]:
    readable, skipped = check_files([path for path, _ in samples], skip_unreadable, workers)
    if not readable:
        raise ValueError("none of the images can be read")
    return [sample for sample in samples if sample[0] in readable], skipped


def _batch(config: TNTConfig, pairs: list[tuple[Any, Any]]) -> tuple[Tensor, Tensor]:
    images, labels = zip(*pairs, strict=True)
    return collate([prepare(image, config) for image in images], list(labels), config.num_classes)


def _folder_names(root: Path, names: Sequence[str]) -> Sequence[str]:
    """ImageNet's folders are named by WordNet id, and its classes are in the order of those ids."""
    ids = [folder.name for folder in subfolders(root) if re.fullmatch(r"n\d{8}", folder.name)]
    return ids if len(ids) == 1000 and names == imagenet_names() else names
