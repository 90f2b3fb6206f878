"""From photos to labelled predictions."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnt.data.transforms import preprocess, require_photo_channels
from tnt.deploy.borrowing import evaluating, on_device_of


class Prediction(NamedTuple):
    label: str
    probability: float


def predict(model: Any, image: Any, top_k: int = 5) -> list[Prediction]:
    """The likeliest classes of one photo, best first. `image` is anything that `tnt.preprocess` takes."""
    return _rank(model, [preprocess(model, image)], top_k)[0]


def predict_files(
    model: Any, paths: Iterable[str], top_k: int, batch_size: int
) -> Iterator[tuple[str, list[Prediction] | ValueError]]:
    """Each path in order, with its predictions or with the error that reading it gave."""
    require_photo_channels(model.config)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    paths = iter(paths)
    while batch := [(path, _read(model, path)) for path in islice(paths, batch_size)]:
        images = [image for _, image in batch if isinstance(image, Tensor)]
        ranked = iter(_rank(model, images, top_k) if images else [])
        for path, image in batch:
            yield path, next(ranked) if isinstance(image, Tensor) else image


def require_head(model: Any, top_k: int) -> None:
    if model.config.num_classes == 0:
        raise ValueError("the model has no head (num_classes=0), so it has no classes: train it first")
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")


def _read(model: Any, path: str) -> Tensor | ValueError:
    try:
        return preprocess(model, path)
    except ValueError as error:
        return error


def _rank(model: Any, images: list[Tensor], top_k: int) -> list[list[Prediction]]:
    require_head(model, top_k)
    labels = model.config.labels
    with evaluating(model) as model:
        logits = model(on_device_of(model, torch.stack(images)))
    best = logits.float().softmax(-1).topk(min(top_k, len(labels)))
    return [
        [Prediction(labels[index], probability) for index, probability in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
