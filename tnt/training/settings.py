"""The named recipes, and how their settings follow from the size of the data and the model."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

Recipe = Literal["finetune", "scratch", "imagenet"]
Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a run depends on beside its data and first weights. docs/training.md explains each."""

    recipe: Recipe
    epochs: int
    batch_size: int  # images per optimiser step, over all processes
    lr: float
    new_lr: float  # for weights that start untrained, such as a new head
    ema_decay: float
    weight_decay: float = 0.05
    layer_decay: float = 1.0
    warmup: float = 0.1  # a share of the steps
    label_smoothing: float = 0.1
    clip_norm: float = 1.0
    drop_path_rate: float = 0.0
    crop_scale: float = 1.0  # the least share of the photo's area that a random crop keeps; 1 is off
    flip: bool = True
    rand_augment: int = 0  # the magnitude
    mixup: float = 0.0
    cutmix: float = 0.0
    erase: float = 0.0
    repeats: int = 1
    seed: int = 0
    freeze_backbone: bool = False
    skip_unreadable: bool = False
    accumulate: int = 1  # forward passes that each process splits its share of a batch into
    precision: Precision = "float32"
    grad_checkpointing: bool = False
    compile: bool = False
    workers: int = 0
    checkpoint_minutes: float = 5.0


# These change how the steps are computed, not which, so a resumed run may change them.
ADJUSTABLE = {"accumulate", "precision", "grad_checkpointing", "compile", "workers", "checkpoint_minutes"}

_RECIPES: dict[str, dict[str, Any]] = {
    "finetune": {"layer_decay": 0.85, "crop_scale": 0.6},
    "scratch": {},
    "imagenet": {
        "warmup": 5 / 300,
        "drop_path_rate": 0.1,
        "crop_scale": 0.08,
        "rand_augment": 9,
        "mixup": 0.8,
        "cutmix": 1.0,
        "erase": 0.25,
        "repeats": 3,
    },
}
_FIELDS = {each.name: each.type for each in fields(Settings)}
_POSITIVE = (
    "epochs",
    "batch_size",
    "lr",
    "new_lr",
    "layer_decay",
    "clip_norm",
    "crop_scale",
    "repeats",
    "accumulate",
)
_SHARES = ("ema_decay", "layer_decay", "warmup", "label_smoothing", "drop_path_rate", "crop_scale", "erase")
_MOST = {**dict.fromkeys(_SHARES, 1), "rand_augment": 30}


def validate(chosen: dict[str, Any]) -> None:
    for name, value in chosen.items():
        kind = _FIELDS.get(name)
        if kind is None:
            raise ValueError(f"{name}: no such setting. Use {', '.join(_FIELDS)}")
        if kind not in (int, float):
            if value not in (options := get_args(kind) or (True, False)):
                raise ValueError(f"{name} must be one of {options}, got {value!r}")
            continue
        most = _MOST.get(name, 2**63)
        if type(value) not in (int, kind) or not 0 <= value <= most or (name in _POSITIVE and value == 0):
            number = "an integer" if kind is int else "a number"
            limits = ("above 0" if name in _POSITIVE else "from 0") + (f" to {most}" if name in _MOST else "")
            raise ValueError(f"{name} must be {number} {limits}, got {value!r}")


def resolve(chosen: dict[str, Any], images: int, width: int, trained: bool, processes: int) -> Settings:
    """Fills in what was not chosen, for this many training images and a model of this outer width."""
    recipe = chosen.get("recipe", "finetune" if trained else "scratch")
    if recipe == "imagenet":
        batch, epochs = 1024, 300
    else:
        # At least 16 steps an epoch, and about the same number of images seen, within limits.
        most_batch, seen, least, most = (32, 15_000, 5, 20) if recipe == "finetune" else (64, 400_000, 6, 100)
        batch = _clamp(images // 16, 8, most_batch * processes)
        epochs = _clamp(round(seen / images), least, most)
    batch, epochs = min(chosen.get("batch_size", batch), images), chosen.get("epochs", epochs)

    rates = {
        "finetune": 5e-5 * math.sqrt(batch / 32 * 384 / width),
        "scratch": 2.5e-3 * math.sqrt(batch / 64) * min(1, 96 / width),
        "imagenet": 1e-3 * batch / 1024,
    }
    lr = chosen.get("lr", rates[recipe])
    head_alone = chosen.get("freeze_backbone", False)
    new_lr = chosen.get("lr", 5e-3) if head_alone else 20 * lr if recipe == "finetune" else lr
    # The paper's EMA averages over the last fifteenth of its run. So does this one.
    ema_decay = min(max(1 - 15 / (epochs * math.ceil(images / batch)), 0.0), 0.99996)
    derived = {"epochs": epochs, "lr": lr, "new_lr": new_lr, "ema_decay": ema_decay}
    # From scratch, crops slow learning down and pay only once each image has been seen many times.
    derived["crop_scale"] = min(1, max(0.6, 1 - (epochs - 10) / 200))
    derived["accumulate"] = math.ceil(batch / processes / 128)
    return Settings(**{"recipe": recipe, **derived, **_RECIPES[recipe], **chosen, "batch_size": batch})


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
