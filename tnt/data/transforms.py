"""From a photo to the tensor that a model takes."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from tnt.data.images import read_image
from tnt.model.config import TNTConfig


def preprocess(model: Any, image: object) -> Tensor:
    """One photo as `model` expects it: resized, cropped and normalised, (in_chans, height, width).

    `model` may also be a `TNTConfig`. `image` is a path, a PIL image, a uint8 array (height, width,
    channels) or a uint8 tensor (channels, height, width). A floating-point tensor is taken to be
    prepared already.
    """
    return prepare(image, model if isinstance(model, TNTConfig) else model.config)


def prepare(image: object, config: TNTConfig, augment: Callable[[Image.Image], Image.Image] | None = None) -> Tensor:
    """`preprocess`, with `augment` in place of the resize and centre crop if it is given."""
    if isinstance(image, Tensor) and image.is_floating_point():
        if image.ndim != 3 or len(image) != config.in_chans:
            raise ValueError(f"expected one image, ({config.in_chans}, height, width), got {tuple(image.shape)}")
        return image.float()
    picture = to_picture(image, config)
    return normalize(augment(picture) if augment else frame(picture, config), config)


def to_picture(image: object, config: TNTConfig) -> Image.Image:
    require_photo_channels(config)
    if isinstance(image, Tensor | np.ndarray):
        if image.dtype not in (torch.uint8, np.dtype("uint8")):
            raise ValueError(f"expected uint8 pixels or a prepared float tensor, got {image.dtype}")
        image = to_pil_image(image)
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise TypeError(f"expected a path, a PIL image, an array or a tensor, got {type(image).__name__}")
    # Twice the size that is needed leaves the resize, and random crops, detail to work from.
    picture = read_image(image, least_side=round(2 * max(config.input_size) / config.crop_fraction))
    return picture.convert("L") if config.in_chans == 1 else picture


def require_photo_channels(config: TNTConfig) -> None:
    if config.in_chans not in (1, 3):
        raise ValueError(f"photos give 1 or 3 channels, not in_chans={config.in_chans}: pass float tensors")


def frame(picture: Image.Image, config: TNTConfig) -> Image.Image:
    """Resizes to cover `img_size / crop_fraction` and crops the centre, as torchvision and timm do."""
    height, width = config.input_size
    resample = Image.Resampling[config.interpolation.upper()]
    w, h = (int(side / config.crop_fraction + 1e-6) for side in (width, height))
    if config.keep_aspect:
        w, h = max(w, h * picture.width // picture.height), max(h, w * picture.height // picture.width)
    left, top = round((w - width) / 2), round((h - height) / 2)
    box = (left, top, left + width, top + height)
    if w * h <= 100 * width * height:
        return picture.resize((w, h), resample).crop(box)
    # A long strip would be huge once resized, so resample only the part that is kept.
    x, y = picture.width / w, picture.height / h
    return picture.resize((width, height), resample, (box[0] * x, box[1] * y, box[2] * x, box[3] * y))


def normalize(picture: Image.Image, config: TNTConfig) -> Tensor:
    pixels = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32, order="C")
    return torch.from_numpy((pixels / 255 - _per_channel(config.mean)) / _per_channel(config.std))


def _per_channel(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32)[:, None, None]
