"""The augmented batches of a run.

Everything random follows from the seed, the epoch and the position in it. So a resumed run sees the
batches that it would have seen, with any number of loader processes.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from tnt._text import log
from tnt._threads import taking_turns
from tnt.data.images import Unreadable
from tnt.data.splits import Split
from tnt.data.transforms import frame, prepare
from tnt.model.config import TNTConfig
from tnt.tasks._base import Task
from tnt.training.settings import Settings
from tnt.training.world import World


class Batch(NamedTuple):
    images: Tensor
    targets: Tensor
    faults: list[str]  # why each image that was skipped could not be read
    step_size: int = 0  # the images in the whole optimiser step, over all passes and processes


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Dropout and torchvision draw from global generators, so runs in other threads wait meanwhile."""
    with taking_turns("random"):
        torch.manual_seed(seed)
        yield


def read_batch(
    read: Callable[[int], tuple[Tensor, object]], positions: Iterable[int], task: Task, skip_unreadable: bool
) -> Batch:
    items, faults = [], []
    for position in positions:
        try:
            items.append(read(position))
        except Unreadable as error:
            if not skip_unreadable:
                raise ValueError(f"{error}. Restore it, or pass --skip-unreadable (skip_unreadable=True)") from None
            faults.append(str(error))
    if len({image.shape for image, _ in items}) > 1:
        raise ValueError("float tensors are used as they are, so they must all have one size")
    empty = torch.empty(0, task.config.in_chans, *task.config.input_size)
    images = torch.stack([image for image, _ in items]) if items else empty
    return Batch(images, task.collate([target for _, target in items]), faults)


def report_faults(batch: Batch, reported: set[str]) -> None:
    for fault in set(batch.faults) - reported:
        log.warning("skipped: %s", fault)
        reported.add(fault)


class TrainingBatches:
    """Called with an epoch and a number, it gives that forward pass of this process."""

    def __init__(self, split: Split, task: Task, settings: Settings, world: World) -> None:
        self.split, self.task, self.settings, self.world = split, task, settings, world
        self.steps = math.ceil(len(split) / settings.batch_size)
        self.augment = augmentation(task.config, settings)
        self.erase = v2.RandomErasing(settings.erase, value="random") if settings.erase else None
        self.mix = task.mixer(settings.mixup, settings.cutmix) if settings.mixup or settings.cutmix else None
        self.orders: dict[int, Tensor] = {}

    def keys(self, epoch: int, first_step: int) -> list[tuple[int, int]]:
        passes = self.settings.accumulate
        return [(epoch, index) for index in range(first_step * passes, self.steps * passes)]

    def __call__(self, key: tuple[int, int]) -> Batch:
        settings, (epoch, index) = self.settings, key
        step, part = divmod(index, settings.accumulate)
        # Batches differ by one image at most, so that the last is never a noisy remnant.
        whole = range(len(self.split) * step // self.steps, len(self.split) * (step + 1) // self.steps)
        positions = whole[self.world.rank :: self.world.size][part :: settings.accumulate]
        with taking_turns("random"):
            images, targets, faults, _ = read_batch(
                partial(self._read, epoch), positions, self.task, settings.skip_unreadable
            )
            if self.mix and len(images):
                shuffled = torch.randperm(len(images))  # neighbours are mixed, and may be repeats
                images, targets = self.mix(images[shuffled], targets[shuffled])
        return Batch(images, targets, faults, len(whole))

    def _read(self, epoch: int, position: int) -> tuple[Tensor, object]:
        seed = derive_seed(self.settings.seed, "image", epoch, position)
        for seed_one in (torch.default_generator.manual_seed, random.seed, np.random.seed):  # a Dataset may use any
            seed_one(seed)
        image, target = self.split[int(self._order(epoch)[position // self.settings.repeats])]
        image = prepare(image, self.task.config, self.augment)
        return self.erase(image) if self.erase else image, target

    def _order(self, epoch: int) -> Tensor:
        if epoch not in self.orders:
            generator = torch.Generator().manual_seed(derive_seed(self.settings.seed, "order", epoch))
            self.orders = {epoch: torch.randperm(len(self.split), generator=generator)}
        return self.orders[epoch]


def augmentation(config: TNTConfig, settings: Settings) -> Callable[[Image.Image], Image.Image]:
    mode = InterpolationMode(config.interpolation)
    steps: list[Callable[[Image.Image], Image.Image]] = [partial(frame, config=config)]
    if settings.crop_scale < 1:
        height, width = config.input_size
        stretch = min(4 / 3, 1 / settings.crop_scale)
        ratios = (width / height / stretch, width / height * stretch)
        steps = [v2.RandomResizedCrop((height, width), (settings.crop_scale, 1), ratios, mode)]
    if settings.flip:
        steps.append(v2.RandomHorizontalFlip())
    if settings.rand_augment:
        steps.append(v2.RandAugment(magnitude=settings.rand_augment, interpolation=mode, fill=128))
    return v2.Compose(steps)
