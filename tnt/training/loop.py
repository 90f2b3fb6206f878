"""The training loop."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

from tnt.data.splits import Splits
from tnt.model.network import TNT
from tnt.training import run
from tnt.training.batches import Epoch, derive_seed, steps_per_epoch
from tnt.training.evaluation import count
from tnt.training.settings import Settings
from tnt.training.world import World
from tnt.weights.native import save

_log = logging.getLogger("tnt")


class Trainer:
    """Trains `model` in place. Parameters named in `new` learn at `settings.new_lr`."""

    def __init__(
        self, model: TNT, new: list[str], splits: Splits, settings: Settings, world: World, folder: Path
    ) -> None:
        self.splits, self.settings, self.world, self.folder = splits, settings, world, folder
        self.epoch_steps = steps_per_epoch(splits.train, settings)
        self.total_steps = settings.epochs * self.epoch_steps
        self.model = model.to(world.device).train()
        model.set_grad_checkpointing(settings.grad_checkpointing)
        self.ddp = DistributedDataParallel(model) if world.size > 1 else None
        self.forward: Any = self.ddp or model
        if settings.compile:
            self.forward = torch.compile(self.forward)
        self.ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(settings.ema_decay))
        self.optimizer = torch.optim.AdamW(_parameter_groups(model, new, settings), fused=True)
        factor = partial(_warm_cosine, math.ceil(settings.warmup * self.total_steps), self.total_steps)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=settings.precision == "float16")
        self.progress: dict[str, Any] = {
            "step": 0,
            "loss_sum": 0.0,
            "seconds": 0.0,
            "history": [],
            "best": None,
        }
        self.header: dict[str, Any] = {}  # what else each checkpoint holds
        self.saved_at = time.monotonic()

    def _parts(self) -> dict[str, Any]:
        names = ("model", "ema", "optimizer", "schedule", "scaler")
        return {name: getattr(self, name) for name in names}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if checkpoint[name]:  # a scaler that was off has no state
                part.load_state_dict(checkpoint[name])
        self.progress = checkpoint["progress"]

    def checkpoint(self) -> None:
        now = time.monotonic()
        self.progress["seconds"] += now - self.saved_at
        self.saved_at = now
        if self.world.is_main:
            states = {name: part.state_dict() for name, part in self._parts().items()}
            run.write_checkpoint(self.folder, {**self.header, **states, "progress": self.progress})

    def fit(self) -> None:
        progress, quiet = self.progress, None if self.world.is_main else True
        bar = tqdm(total=self.total_steps, initial=progress["step"], unit="step", disable=quiet, smoothing=0)
        with bar, _deferred_signals() as signals:
            for epoch in range(len(progress["history"]), self.settings.epochs):
                bar.set_description(f"epoch {epoch + 1}/{self.settings.epochs}", refresh=False)
                done = progress["step"] - epoch * self.epoch_steps
                batches = Epoch(self.splits.train, self.model.config, self.settings, self.world, epoch)
                passes = iter(batches.loader(done))
                for _ in range(done, self.epoch_steps):
                    stop = self._step(passes, stop=bool(signals))
                    bar.update()
                    if stop or time.monotonic() - self.saved_at > 60 * self.settings.checkpoint_minutes:
                        self.checkpoint()
                    if stop:
                        _log.warning("stopped at step %d; --resume goes on from there", progress["step"])
                        raise KeyboardInterrupt
                self._finish_epoch()
        self._write_records()  # also when all was done but this

    def _step(self, passes: Iterator[Any], stop: bool) -> bool:
        """One optimiser step. Returns whether any process was asked to stop."""
        settings, world = self.settings, self.world
        totals = torch.tensor([0.0, stop], device=world.device)
        self.optimizer.zero_grad()
        for part, (images, targets, batch_size) in enumerate(islice(passes, settings.accumulate)):
            torch.manual_seed(derive_seed(settings.seed, "step", self.progress["step"], part, world.rank))
            with self.ddp.no_sync() if self.ddp and part + 1 < settings.accumulate else nullcontext():
                dtype = getattr(torch, settings.precision)
                with torch.autocast(world.device.type, dtype) if dtype != torch.float32 else nullcontext():
                    logits = self.forward(images.to(world.device, non_blocking=True))
                loss = F.cross_entropy(
                    logits.float(),
                    targets.to(world.device),
                    reduction="sum",
                    label_smoothing=settings.label_smoothing,
                )
                self.scaler.scale(loss / batch_size * world.size).backward()  # DDP averages over processes
            totals[0] += loss.detach() / batch_size
        mean_loss, stops = world.sum(totals).tolist()
        self._require_finite(mean_loss, "training loss")
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip_norm)
        if not self.scaler.is_enabled():  # the scaler skips such a step and lowers its scale
            self._require_finite(norm.item(), "gradient")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.ema.update_parameters(self.model)
        self.progress["step"] += 1
        self.progress["loss_sum"] += mean_loss
        return stops > 0

    def _finish_epoch(self) -> None:
        settings, progress = self.settings, self.progress
        models = {"raw": self.model, "ema": self.ema.module}
        batch_size = math.ceil(settings.batch_size / self.world.size / settings.accumulate)
        counted = count(list(models.values()), self.splits.val, 1, batch_size, settings.workers, self.world)
        tallies = dict(zip(models, counted, strict=True))
        scores = {name: tally.scores() for name, tally in tallies.items()}
        self._require_finite(sum(score["loss"] for score in scores.values()), "validation loss")

        epoch = len(progress["history"]) + 1
        better = max(scores, key=lambda name: _merit(scores[name]))
        improved = progress["best"] is None or _merit(scores[better]) > _merit(progress["best"])
        if improved:
            cells = [(*pair, images) for pair, images in tallies[better].pairs.items()]
            progress["best"] = {"epoch": epoch, "weights": better, **scores[better], "confusion": cells}
            if self.world.is_main:
                save(models[better], self.folder)  # before the checkpoint that says it was saved
        row = {
            "epoch": epoch,
            "step": progress["step"],
            "train_loss": progress["loss_sum"] / self.epoch_steps,
            **scores,
            "kept": better if improved else None,
            "seconds": round(progress["seconds"] + time.monotonic() - self.saved_at, 1),
        }
        progress["history"].append(row)
        progress["loss_sum"] = 0.0
        self.checkpoint()
        if self.world.is_main:
            run.write_metrics(self.folder, progress["history"])
            summary = f"raw {scores['raw']['top1']:.2%}, EMA {scores['ema']['top1']:.2%}"
            _log.info(
                "epoch %d/%d: loss %.3f, validation top-1 %s",
                epoch,
                settings.epochs,
                row["train_loss"],
                summary,
            )

    def _write_records(self) -> None:
        if self.world.is_main and self.progress["best"]:
            run.write_metrics(self.folder, self.progress["history"])
            run.write_figures(self.folder, self.progress["history"], self.progress["best"], self.splits.classes)

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {what} is non-finite ({value}) at step {self.progress['step'] + 1}. {self.folder} keeps "
                "the last good state. Check the data, or start a run with a lower --lr"
            )


def _merit(scores: dict[str, Any]) -> tuple[float, float]:
    return scores["top1"], -scores["loss"]


def _warm_cosine(warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / max(total - warmup, 1))) / 2


def _parameter_groups(model: TNT, new: list[str], settings: Settings) -> list[dict[str, Any]]:
    fresh = {model.get_parameter(name) for name in new}
    groups = [
        {**group, "params": [p for p in group["params"] if (p in fresh) == is_new]}
        for is_new, lr, layer_decay in (
            (False, settings.lr, settings.layer_decay),
            (True, settings.new_lr, 1.0),
        )
        for group in model.parameter_groups(lr, settings.weight_decay, layer_decay)
    ]
    return [group for group in groups if group["params"]]


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Holds the first Ctrl-C or SIGTERM back until the block ends, so that the step can be saved."""
    received: list[int] = []
    main_thread = threading.current_thread() is threading.main_thread()  # only it may handle signals
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if main_thread}

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, before[signal.SIGINT])  # a second Ctrl-C does not wait

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)
