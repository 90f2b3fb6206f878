"""What every source of labelled images provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from tnt.data.images import regular

Item = tuple[Any, Any]  # an image, as `tnt.preprocess` takes it, and its target


class Request(NamedTuple):
    """How to read the data."""

    seed: int = 0
    skip_unreadable: bool = False
    workers: int = 0
    names: Sequence[str] | None = (
        None  # what the targets must index, where a model or the training split has settled it
    )


class Source(ABC):
    names: list[str] | None = None  # what the targets index, if the data says
    runs_user_code = False  # loader processes then need the user's script

    @staticmethod
    @abstractmethod
    def accepts(data: object) -> bool: ...

    @classmethod
    @abstractmethod
    def open(cls, data: Any, request: Request) -> Self:
        """Reads one split."""

    @classmethod
    def open_whole(cls, data: Any, request: Request, val: object) -> tuple[Self, Self | None]:
        """The training split and, if the data has one and the user gave no `val`, the validation split."""
        return cls.open(data, request), None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Item: ...

    def strata(self) -> Sequence[int]:
        """A number for each item. A made split holds out the same share of each number."""
        return [0] * len(self)


class Files(Source):
    """A source with a file for each image. These are all checked before a run, and copies are noticed."""

    names: list[str]

    def __init__(self, root: Path, names: list[str], paths: list[str], targets: list[int]) -> None:
        self.root, self.names, self.paths, self.targets = root, names, paths, targets

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Item:
        return regular(self.paths[index]), self.targets[index]

    def strata(self) -> Sequence[int]:
        return self.targets
