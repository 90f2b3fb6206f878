"""A user's own Dataset, or any sequence, of (image, label) pairs."""

from collections.abc import Sequence
from typing import Self

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from tnt.data.folders import nfc
from tnt.data.sources.base import Item, Request, Source


class UserDataset(Source):
    runs_user_code = True

    def __init__(self, dataset: Sequence[Item]) -> None:
        if len(dataset) == 0:
            raise ValueError("the dataset is empty")
        self.dataset, self.names = dataset, _classes_of(dataset)

    @staticmethod
    def accepts(data: object) -> bool:
        return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset)

    @classmethod
    def open(cls, data: Sequence[Item], request: Request) -> Self:
        return cls(data)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Item:
        return self.dataset[index]

    def strata(self) -> Sequence[int]:
        return [int(label) for label in getattr(self.dataset, "targets", super().strata())]


def _classes_of(dataset: object) -> list[str] | None:
    if isinstance(dataset, Subset):
        return _classes_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *rest = map(_classes_of, dataset.datasets)
        if any(names != first for names in rest):
            raise ValueError("the concatenated datasets have different classes, so their labels disagree")
        return first
    names = getattr(dataset, "classes", None)
    return None if names is None else [nfc(str(name)) for name in names]
