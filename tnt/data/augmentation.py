"""Random changes to a training photo. They draw from torch's global generator."""

from dataclasses import dataclass
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from tnt.data.transforms import Picture, frame
from tnt.model.config import TNTConfig


@dataclass(frozen=True)
class Augmentation:
    """Called with a picture, it gives a random view of it at the model's size. The fields are those of `Settings`."""

    config: TNTConfig
    crop_scale: float
    flip: bool
    turns: bool
    rand_augment: int

    def __call__(self, picture: Picture) -> Picture:
        return self.distorted(self.oriented(self._cropped(picture))[0])

    def oriented(self, *pictures: Any) -> list[Any]:
        """The pictures, all mirrored and turned alike. A size that is not square allows only half turns."""
        turned = list(pictures)
        if self.flip and torch.rand(1) < 0.5:
            turned = [F.horizontal_flip(each) for each in turned]
        if self.turns:
            height, width = self.config.input_size
            angle = 90 * int(torch.randint(4, ())) * (1 if height == width else 2) % 360
            turned = [F.rotate(each, angle, expand=True) for each in turned]
        return turned

    def distorted(self, picture: Picture) -> Picture:
        if not self.rand_augment:
            return picture
        if isinstance(picture, torch.Tensor) and len(picture) not in (1, 3):
            raise ValueError(f"rand_augment changes colours, so it cannot take {len(picture)} bands: set it to 0")
        mode, fill = InterpolationMode(self.config.interpolation), 128
        if isinstance(picture, torch.Tensor):  # torchvision moves tensors with no finer interpolation
            picture, mode, fill = picture.clamp(0, 1), InterpolationMode.BILINEAR, 0.5  # type: ignore[assignment]
        return v2.RandAugment(magnitude=self.rand_augment, interpolation=mode, fill=fill)(picture)

    def _cropped(self, picture: Picture) -> Picture:
        if self.config.fit != "crop" or self.crop_scale == 1:
            picture = frame(picture, self.config)
        if self.crop_scale == 1:
            return picture
        height, width = self.config.input_size
        stretch = min(4 / 3, 1 / self.crop_scale)
        ratios = (width / height / stretch, width / height * stretch)
        mode = InterpolationMode(self.config.interpolation)
        return v2.RandomResizedCrop((height, width), (self.crop_scale, 1), ratios, mode)(picture)
