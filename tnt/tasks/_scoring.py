"""What several tasks' scores and predictions are made of."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BINS = 15


class Prediction(NamedTuple):
    label: str
    probability: float


def in_words(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{label} {probability:.1%}" for label, probability in predictions)


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    """0 where the whole is."""
    return (part.double() / whole).nan_to_num(0.0, 0.0, 0.0)


def calibration(probabilities: Tensor, came_true: Tensor) -> Tensor:
    """For bins of equal width, the count, the sum of the probabilities, and how many came true: (3, bins)."""
    bins = (probabilities * BINS).long().clamp(0, BINS - 1)
    return torch.stack(
        [bins.bincount(each.double(), BINS) for each in (torch.ones_like(bins), probabilities, came_true)]
    )


def distinct(names: Sequence[str]) -> list[str]:
    """Names that can be keys: one that several outputs share gets each one's index."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
