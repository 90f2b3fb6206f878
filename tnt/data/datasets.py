"""Users' own torch Datasets of (image, label) pairs."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from tnt.data.folders import ImageFolder, Sample, match_classes, nfc
from tnt.data.splits import Splits, hold_out, split_samples


def split_dataset(
    train: Any, val: Any, default_classes: Sequence[str], seed: int, skip_unreadable: bool, workers: int
) -> Splits:
    """The dataset's splits. Without `val`, a share is held out, by class if the dataset has `targets`."""
    size = _size(train)
    classes = classes_of(train) or list(default_classes)
    if isinstance(train, ImageFolder) and (val is None or isinstance(val, ImageFolder)):
        labels = match_classes(val.classes, classes, val.root) if val else []
        given = [(path, labels[label]) for path, label in val.samples] if val else []
        splits = split_samples(train.root, classes, train.samples, given, seed, skip_unreadable, workers)
        splits.train, splits.val = with_samples(train, splits.train), with_samples(val or train, splits.val)
        return splits
    held = None
    if val is None:
        labels = [int(label) for label in getattr(train, "targets", [0] * size)]
        held = sorted(hold_out(labels, range(size), seed))
        train, val = Subset(train, sorted(set(range(size)) - set(held))), Subset(train, held)
    elif val is train:
        raise ValueError("val is the training set itself: give other images, or leave val out")
    record = {"classes": classes, "train_count": len(train), "val_count": _size(val), "held_out": held}
    return Splits(classes, train, by_name(val, classes), record)


def with_samples(folder: ImageFolder, samples: list[Sample]) -> ImageFolder:
    part = copy.copy(folder)
    part.samples = samples
    return part


def classes_of(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *rest = map(classes_of, dataset.datasets)
        if any(names != first for names in rest):
            raise ValueError("the concatenated datasets have different classes, so their labels disagree")
        return first
    names = getattr(dataset, "classes", None)
    return None if names is None else [nfc(str(name)) for name in names]


def by_name(dataset: Any, classes: Sequence[str]) -> Any:
    """The dataset with its labels indexing `classes`, if it names its own."""
    _size(dataset)
    own = classes_of(dataset)
    return dataset if own is None else _Relabelled(dataset, match_classes(own, classes, "the dataset"))


def collate(images: list[Tensor], labels: list[Any], num_classes: int) -> tuple[Tensor, Tensor]:
    if len({image.shape for image in images}) > 1:
        raise ValueError("float tensors are used as they are, so they must all have one size")
    if wrong := [label for label in labels if int(label) != label or not 0 <= label < num_classes]:
        raise ValueError(
            f"label {wrong[0]} does not fit {num_classes} classes: "
            "give the dataset a `classes` list, or the model the right num_classes"
        )
    return torch.stack(images), torch.tensor([int(label) for label in labels])


class _Relabelled:
    def __init__(self, dataset: Any, labels: list[int]) -> None:
        self.dataset, self.labels = dataset, labels

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.dataset[index]
        if not 0 <= int(label) < len(self.labels):
            raise ValueError(f"label {label} does not fit the dataset's {len(self.labels)} classes")
        return image, self.labels[int(label)]


def _size(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"expected a folder or a Dataset with indices and a length, got {type(dataset).__name__}")
    if len(dataset) == 0:
        raise ValueError("the dataset is empty")
    return len(dataset)
