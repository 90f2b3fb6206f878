"""From photos to predictions."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tnt.data.transforms import preprocess, require_photo_channels
from tnt.deploy.borrowing import evaluating, on_device_of
from tnt.model.config import TNTConfig
from tnt.tasks import task_of

Model = Any  # a TNT, its optimised copy, or a wrapper that passes `config` on


def predict(model: Model, image: object, top_k: int = 5) -> Any:
    """The likeliest classes of one photo, best first. `image` is anything that `tnt.preprocess` takes."""
    return _predictions(model, [preprocess(model, image)], top_k)[0]


def predict_files(model: Model, paths: Iterable[str], top_k: int, batch_size: int) -> Iterator[tuple[str, object]]:
    """Each path in order, with its prediction or with the ValueError that reading it gave."""
    require_photo_channels(model.config)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    paths = iter(paths)
    while batch := [(path, _read(model, path)) for path in islice(paths, batch_size)]:
        images = [image for _, image in batch if isinstance(image, Tensor)]
        predictions = iter(_predictions(model, images, top_k) if images else [])
        for path, image in batch:
            yield path, next(predictions) if isinstance(image, Tensor) else image


def require_head(model: Model, top_k: int) -> None:
    if model.config.num_classes == 0:
        raise ValueError("the model has no head (num_classes=0), so it has no classes: train it first")
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")


def outputs_of(model: Model, images: Tensor, check_finite: bool = True) -> Tensor:
    """The model's outputs in eval mode, in float32 on the CPU."""
    with evaluating(model) as borrowed:
        outputs = borrowed(on_device_of(model, images)).float().cpu()
    require_described(outputs, model.config)
    if check_finite:
        require_finite(outputs, images)
    return outputs


def require_described(outputs: Tensor, config: TNTConfig) -> None:
    if config.num_classes and outputs.shape[1] != config.num_classes:
        raise ValueError(
            f"the model's head gives {outputs.shape[1]} outputs, but its config has {config.num_classes} classes: "
            "change a head with reset_classifier, or set model.config = model.config.replace(class_names=...)"
        )


def require_finite(outputs: Tensor, images: Tensor) -> None:
    if not (outputs < torch.inf).all():  # minus infinity only rules a class out
        culprit = "weights hold NaN or overflow" if images.isfinite().all() else "input holds NaN or infinity"
        raise ValueError(f"the model's outputs are not finite: its {culprit}")


def _read(model: Model, path: str) -> Tensor | ValueError:
    try:
        return preprocess(model, path)
    except ValueError as error:
        return error


def _predictions(model: Model, images: list[Tensor], top_k: int) -> list[Any]:
    require_head(model, top_k)
    return task_of(model.config).predictions(outputs_of(model, torch.stack(images)), top_k)
