"""What the trainer, the evaluation and the prediction ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tnt._files import Document
from tnt.data.splits import Splits
from tnt.model.config import TNTConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = dict[str, Tensor]  # what scoring needs to know of each image; the first axis is the image
Scores = dict[str, float]  # always with "loss" and "count"
Mixer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Task(ABC):
    metric: str  # the score that chooses the best model; higher is better
    metric_title: str
    figure_name: str  # the stem of the files that `figure` is saved as

    def __init__(self, config: TNTConfig) -> None:
        self.config = config

    # Targets and head

    @classmethod
    @abstractmethod
    def configure(cls, config: TNTConfig, splits: Splits) -> TNTConfig:
        """The config with a head for this data."""

    @abstractmethod
    def collate(self, targets: Sequence[Any]) -> Tensor:
        """A batch of targets, from those of a source's items."""

    @abstractmethod
    def mixer(self, mixup: float, cutmix: float) -> Mixer:
        """MixUp and CutMix of a batch, each with its alpha, or 0 to leave it out."""

    # Loss and metrics

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        """The sum over the images."""

    @abstractmethod
    def measure(self, outputs: Tensor, targets: Tensor) -> Rows: ...

    @abstractmethod
    def scores(self, rows: Rows) -> Scores: ...

    @abstractmethod
    def breakdown(self, rows: Rows, top_k: int) -> Document:
        """What `tnt.evaluate` returns beside the scores."""

    @abstractmethod
    def describe_scores(self, result: Document) -> list[str]:
        """The lines that `tnt eval` prints for the result of `tnt.evaluate`."""

    @abstractmethod
    def figure_data(self, rows: Rows) -> list[list[float]]:
        """What `figure` needs, small enough for a checkpoint."""

    @abstractmethod
    def figure(self, data: list[list[float]], title: str, as_text: bool = False) -> "Figure":
        """A picture of the mistakes. `as_text` is for formats whose viewer chooses the font."""

    # Predictions

    @abstractmethod
    def predictions(self, outputs: Tensor, top_k: int) -> list[Any]:
        """What `tnt.predict` returns, for each image."""

    @abstractmethod
    def prediction_json(self, prediction: Any) -> Document: ...

    @abstractmethod
    def describe_prediction(self, prediction: Any) -> str: ...
