"""The optimiser, and the course of its rates."""

import math
from functools import partial

import torch
from torch.optim.lr_scheduler import LambdaLR

from tnt.model.network import TNT
from tnt.training.settings import Settings


def optimizer_for(model: TNT, new: list[str], settings: Settings) -> torch.optim.Optimizer:
    """Parameters named in `new` learn at `settings.new_lr`."""
    fresh = {model.get_parameter(name) for name in new}
    groups = [
        {**group, "params": [p for p in group["params"] if (p in fresh) == is_new]}
        for is_new, lr, layer_decay in ((False, settings.lr, settings.layer_decay), (True, settings.new_lr, 1.0))
        for group in model.parameter_groups(lr, settings.weight_decay, layer_decay)
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], fused=True)


def schedule_for(optimizer: torch.optim.Optimizer, settings: Settings, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, partial(_warm_cosine, math.ceil(settings.warmup * steps), steps))


def _warm_cosine(warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / max(total - warmup, 1))) / 2
