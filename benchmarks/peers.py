"""The peers that results.py races, and the plain loop that trains them: AdamW, a warm-up and a cosine.

Their batches come from our loader, with the augmentation and the sampling that `tnt.train` plans for the same data.
The loss and the scores are those of our task.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from cases import CASES
from torch import Tensor, nn

import tnt
from tnt.data.labels import Request
from tnt.data.splitting.splits import Split, one_split
from tnt.tasks import Task, WindowOutputs, task_of
from tnt.training.distributed import World
from tnt.training.engine.batches import TrainingBatches
from tnt.training.plan.planning import TrainingPlan, make_plan
from tnt.training.plan.request import training_request

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CPU = World(torch.device("cpu"))
BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


class Dino(nn.Module):
    """A linear head on the class token and the mean patch, or for masks on each patch, as in DINOv2's paper."""

    def __init__(self, outputs: int, is_dense: bool) -> None:
        import transformers

        super().__init__()
        self.vit, self.is_dense = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), is_dense
        self.head = nn.Linear(384 if is_dense else 768, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        tokens, (height, width) = self.vit(images).last_hidden_state, images.shape[2:]
        if not self.is_dense:
            return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
        logits = self.head(tokens[:, 1:]).unflatten(1, (height // 14, width // 14)).permute(0, 3, 1, 2)
        return F.interpolate(logits.float(), (height, width), mode="bilinear")


def resnet(outputs: int, is_dense: bool) -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=outputs)


def unet(outputs: int, is_dense: bool) -> nn.Module:
    import segmentation_models_pytorch as smp

    return smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, classes=outputs)


class Peer(NamedTuple):
    build: Callable[[int, bool], nn.Module]
    rates: tuple[float, ...]  # the search starts from the first rate and size. At 0 only the head learns
    sizes: tuple[int, ...]  # of the whole photo, or for masks of the crops
    stride: int
    head: str  # the name of the last layer
    head_rate: float  # not tied to the searched rate: a rate that spares pretrained layers starves a new one
    batch_size: int = 8


CLASSIFIERS = {  # of classes and numbers
    "resnet": Peer(resnet, (1e-3, 3e-4, 3e-3), (160, 112, 224), 32, "fc", 3e-3),
    # A short trial favours 3e-5, but at that rate a whole run learned almost nothing.
    "dinov2": Peer(Dino, (1e-5, 3e-6, 0), (168, 112, 224), 14, "head", 3e-4),
}
SEGMENTERS = {
    "dinov2": Peer(Dino, (1e-5, 3e-6, 3e-5), (168, 112, 224), 14, "head", 3e-3, batch_size=2),
    "unet": Peer(unet, (1e-3, 3e-4, 3e-3), (96, 64, 160), 32, "segmentation_head", 1e-2),
}


def peers_for(name: str) -> dict[str, Peer]:
    """The peers that can learn this data set."""
    return SEGMENTERS if CASES[name].flags.get("task") == "segment" else CLASSIFIERS


class Trial(NamedTuple):
    peer: str
    rate: float
    size: int
    minutes: float
    seed: int
    scored_share: float = 1  # of the images


def run(trial: Trial, name: str, train: Path, test: Path) -> tuple[dict, dict]:
    """The scores, and facts about the run. Opening the model, listing the data and scoring are not on the clock."""
    peer, (plan, training, testing) = peers_for(name)[trial.peer], _opened(name, train, test)
    kept = {field: getattr(plan.config, field) for field in ("task", "fit", "class_names", "output_mean", "output_std")}
    pool = "none" if plan.config.is_dense else "token"
    task = task_of(tnt.TNTConfig(img_size=trial.size, pool=pool, **IMAGENET).replace(**kept))
    torch.manual_seed(trial.seed)
    model = peer.build(task.config.num_classes, task.config.is_dense).to(memory_format=torch.channels_last)
    settings = replace(plan.settings, seed=trial.seed, batch_size=peer.batch_size, epoch_size=8000, accumulate=1)
    batches, margins = TrainingBatches(training, task, settings, CPU), task.loss.margins(plan.splits, settings.margin)

    model.requires_grad_(trial.rate > 0)
    head = set(model.get_submodule(peer.head).requires_grad_().parameters())
    groups = [{"params": [each for each in model.parameters() if (each in head) == is_head]} for is_head in (0, 1)]
    optimizer, began = torch.optim.AdamW(groups, weight_decay=0.05, fused=True), time.monotonic()
    model.train()
    for step in count():
        if (done := (time.monotonic() - began) / 60 / trial.minutes) >= 1:
            break
        share = min(done / 0.1 + 0.01, (1 + math.cos(math.pi * done)) / 2)
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = share * trial.rate, share * peer.head_rate
        batch = batches(divmod(step, batches.steps))
        loss = task.loss(_outputs(model, batch.images, task) - margins, batch.targets, settings.label_smoothing)
        optimizer.zero_grad()
        (loss / batch.step_size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    facts = {"seconds": round(time.monotonic() - began, 1), "images": step * settings.batch_size, "bfloat16": BFLOAT16}
    facts |= {field: getattr(settings, field) for field in ("flip", "turns", "crop_scale", "rand_augment", "balance")}
    return _scores(model.eval(), peer.stride, task, testing, trial.scored_share), facts


@cache
def _opened(name: str, train: Path, test: Path) -> tuple[TrainingPlan, Split, Split]:
    """Our plan for the data, and both sides. A peer validates on nothing, so it trains on the whole training side."""
    settings = {**CASES[name].flags, "minutes": CASES[name].minutes}
    start = {key: settings.pop(key, None) for key in ("model", "from_vit", "img_size", "task", "fit")}
    plan = make_plan(training_request(train, None, pretrained=False, settings=settings, **start), CPU)
    config = plan.config
    request = Request(task_of(config).kind.targets, config, label=plan.settings.label, names=config.labels)
    return plan, one_split(train, request)[0], one_split(test, request)[0]


def _outputs(model: nn.Module, images: Tensor, task: Task) -> Tensor:
    """Numbers are learned scaled, as ours are."""
    with torch.autocast("cpu", torch.bfloat16, BFLOAT16):
        outputs = model(images.contiguous(memory_format=torch.channels_last)).float()
    mean, std = task.config.output_mean, task.config.output_std
    return outputs * torch.tensor(std) + torch.tensor(mean) if std else outputs


@torch.no_grad()
def _scores(model: nn.Module, stride: int, task: Task, split: Split, share: float) -> dict:
    """A segmenter takes the whole photo at once."""
    rows, positions = [], torch.linspace(0, len(split) - 1, math.ceil(share * len(split))).round().long()
    for some in positions.split(1 if task.config.is_dense else 16):
        images, targets = zip(*(split[at] for at in some.tolist()), strict=True)
        pixels = torch.stack([tnt.preprocess(task.config, image) for image in images])
        height, width = pixels.shape[2:]
        outputs = _outputs(model, F.pad(pixels, (0, -width % stride, 0, -height % stride)), task)
        if task.config.is_dense:
            outputs = [WindowOutputs((height, width), iter([(slice(None), outputs[0, :, :height, :width])]))]
        rows.append(task.scoring.measure(outputs, targets))
    joined = {key: torch.cat([each[key] for each in rows]) for key in rows[0]}
    return {**task.scoring.scores(joined), **task.scoring.breakdown(joined, 1)}
