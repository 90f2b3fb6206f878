"""The augmented batches of one epoch.

Everything random follows from the seed, the epoch and the position in it. So a resumed run sees the
batches that it would have seen, with any number of loader processes.
"""

import hashlib
import math
import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, v2

from tnt.data.datasets import collate
from tnt.data.transforms import frame, prepare
from tnt.model.config import TNTConfig
from tnt.training.settings import Settings
from tnt.training.world import World, leave_signals_to_the_trainer


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def steps_per_epoch(data: Any, settings: Settings) -> int:
    return math.ceil(len(data) / settings.batch_size)


class Epoch(Dataset[tuple[Tensor, Tensor, int]]):
    """Item i is one forward pass of this process: images, targets, and the size of the whole batch."""

    def __init__(self, data: Any, config: TNTConfig, settings: Settings, world: World, epoch: int) -> None:
        self.data, self.config, self.settings, self.world, self.epoch = data, config, settings, world, epoch
        self.steps = steps_per_epoch(data, settings)
        generator = torch.Generator().manual_seed(derive_seed(settings.seed, "order", epoch))
        self.order = torch.randperm(len(data), generator=generator)

        mode = InterpolationMode(config.interpolation)
        augment: list[Any] = [partial(frame, config=config)]
        if settings.crop_scale < 1:
            height, width = config.input_size
            stretch = min(4 / 3, 1 / settings.crop_scale)
            ratios = (width / height / stretch, width / height * stretch)
            augment = [v2.RandomResizedCrop((height, width), (settings.crop_scale, 1), ratios, mode)]
        if settings.flip:
            augment.append(v2.RandomHorizontalFlip())
        if settings.rand_augment:
            augment.append(v2.RandAugment(magnitude=settings.rand_augment, interpolation=mode, fill=128))
        self.augment = v2.Compose(augment)
        self.erase = v2.RandomErasing(settings.erase, value="random") if settings.erase else None
        kinds = ((v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix))
        mixers = [kind(alpha=alpha, num_classes=config.num_classes) for kind, alpha in kinds if alpha]
        self.mix = v2.RandomChoice(mixers) if mixers else None

    def loader(self, first_step: int) -> DataLoader[Any]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=range(first_step * self.settings.accumulate, self.steps * self.settings.accumulate),
            num_workers=self.settings.workers,
            pin_memory=self.world.device.type == "cuda",
            worker_init_fn=leave_signals_to_the_trainer,
        )

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int]:
        settings = self.settings
        step, part = divmod(index, settings.accumulate)
        # Batches differ by one image at most, so that the last is never a noisy remnant.
        batch = range(len(self.data) * step // self.steps, len(self.data) * (step + 1) // self.steps)
        positions = batch[self.world.rank :: self.world.size][part :: settings.accumulate]
        if not positions:
            empty = torch.empty(0, self.config.in_chans, *self.config.input_size)
            return empty, torch.empty(0, dtype=torch.long), len(batch)

        images, labels = [], []
        for position in positions:
            _seed_cpu(derive_seed(settings.seed, "image", self.epoch, position))
            image, label = self.data[int(self.order[position // settings.repeats])]
            image = prepare(image, self.config, self.augment)
            images.append(self.erase(image) if self.erase else image)
            labels.append(label)
        inputs, targets = collate(images, labels, self.config.num_classes)
        if self.mix:
            shuffled = torch.randperm(len(inputs))  # neighbours are mixed, and may be repeats
            inputs, targets = self.mix(inputs[shuffled], targets[shuffled])
        return inputs, targets, len(batch)


def _seed_cpu(seed: int) -> None:
    """Users' datasets may draw from any of these."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
