"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tnt._progress import progress as showing
from tnt._text import log
from tnt.data.loader import Loader, loading
from tnt.data.splits import Splits
from tnt.tasks import task_of
from tnt.tasks._base import Scores
from tnt.training import run
from tnt.training.batches import Batch, TrainingBatches, derive_seed, report_faults, seeded
from tnt.training.evaluation import Scorer
from tnt.training.records import Best, Checkpoint, Description, EpochRecord, Progress
from tnt.training.schedule import optimizer_for, schedule_for
from tnt.training.signals import deferred_signals
from tnt.training.start import Prepared
from tnt.training.world import World
from tnt.weights import native
from tnt.weights.document import describe


class Trainer:
    """Trains the prepared network in place."""

    def __init__(
        self, prepared: Prepared, description: Description, splits: Splits, world: World, folder: Path
    ) -> None:
        self.description, self.splits, self.world, self.folder = description, splits, world, folder
        self.settings = settings = description.settings
        self.untrained = prepared.untrained
        self.model = model = prepared.network.to(world.device).train()
        self.task = task_of(model.config)
        self.batches = TrainingBatches(splits.train, self.task, settings, world)
        pass_size = math.ceil(settings.batch_size / world.size / settings.accumulate)
        self.scorer = Scorer(splits.val, self.task, pass_size, settings.skip_unreadable, world)
        self.total_steps = settings.epochs * self.batches.steps

        for name in prepared.frozen:
            model.get_parameter(name).requires_grad_(False)
        model.set_grad_checkpointing(settings.grad_checkpointing)
        self.ddp = DistributedDataParallel(model) if world.size > 1 else None
        self.forward: Callable[[Tensor], Tensor] = self.ddp or model
        if settings.compile:
            self.forward = torch.compile(self.forward)
        self.ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(settings.ema_decay))
        self.optimizer = optimizer_for(model, prepared.new, settings)
        self.schedule = schedule_for(self.optimizer, settings, self.total_steps)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=settings.precision == "float16")
        self.progress, self.saved_at = Progress(), time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, state in checkpoint.states.items():
            if state:  # a scaler that was off has no state
                getattr(self, name).load_state_dict(state)
        self.progress = checkpoint.progress

    def checkpoint(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        if self.world.is_main:
            states = {name: getattr(self, name).state_dict() for name in run.STATES}
            config, splits = describe(self.model.config, self.untrained), self.splits
            contents = Checkpoint(self.description, config, splits.record, self.progress, splits.manifest, states)
            run.write_checkpoint(self.folder, contents)

    def fit(self) -> None:
        self.world.on_main(self._begin)
        settings, splits = self.settings, self.splits
        user_code = splits.train.source.runs_user_code or splits.val.source.runs_user_code
        with (
            loading(
                [self.batches, self.scorer], settings.workers, user_code, self.world.device.type == "cuda"
            ) as loader,
            showing("training", self.total_steps, "step", self.progress.step, self.world.is_main) as advance,
            deferred_signals() as signals,
        ):
            for epoch in range(len(self.progress.history), settings.epochs):
                done = self.progress.step - epoch * self.batches.steps
                passes = loader.map(self.batches, self.batches.keys(epoch, done))
                for _ in range(done, self.batches.steps):
                    stop = self._step(passes, stop=bool(signals))
                    advance(1)
                    if stop or time.monotonic() - self.saved_at > 60 * settings.checkpoint_minutes:
                        self.checkpoint()
                    if stop:
                        log.warning("stopped at step %d; --resume goes on from there", self.progress.step)
                        raise KeyboardInterrupt
                self._finish_epoch(loader)
        self.world.on_main(self._end)  # also when all was done but this

    def _begin(self) -> None:
        if self.progress.step == 0:
            self.checkpoint()
        if self.progress.best or not run.holds_model(self.folder):  # an overwritten model keeps its records for now
            run.write_description(self.folder, self.description, self.splits.record)
        record, settings = self.splits.record, self.settings
        rate = settings.new_lr if settings.freeze_backbone else settings.lr
        sizes = (record.train_count, record.val_count, len(record.classes))
        log.info("%d training and %d validation images of %d classes", *sizes)
        plan = (settings.recipe, settings.epochs, settings.batch_size, rate, self.world.device)
        log.info("recipe %s: %d epochs, batches of %d, rate %.2g, on %s", *plan)

    def _step(self, passes: Iterator[Batch], stop: bool) -> bool:
        """One optimiser step. Returns whether any process was asked to stop."""
        settings, world = self.settings, self.world
        totals = torch.tensor([0.0, stop], device=world.device)
        self.optimizer.zero_grad()
        for part, batch in enumerate(islice(passes, settings.accumulate)):
            report_faults(batch, self.scorer.reported)
            with (
                seeded(derive_seed(settings.seed, "step", self.progress.step, part, world.rank)),
                self.ddp.no_sync() if self.ddp and part + 1 < settings.accumulate else nullcontext(),
            ):
                loss = self._loss(batch) / batch.step_size
                self.scaler.scale(loss * world.size).backward()  # DDP averages over processes
            totals[0] += loss.detach()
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
        self.progress.step += 1
        self.progress.loss_sum += mean_loss
        return stops > 0

    def _loss(self, batch: Batch) -> Tensor:
        device, dtype = self.world.device, getattr(torch, self.settings.precision)
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            outputs = self.forward(batch.images.to(device, non_blocking=True))
        return self.task.loss(outputs.float(), batch.targets.to(device), self.settings.label_smoothing)

    def _finish_epoch(self, loader: Loader) -> None:
        progress, epoch = self.progress, len(self.progress.history) + 1
        models = {"raw": self.model, "ema": self.ema.module}
        rows = dict(zip(models, self.scorer.measure(list(models.values()), loader, check_finite=False), strict=True))
        scores = {name: self.task.scores(each) for name, each in rows.items()}
        self._require_finite(sum(each["loss"] for each in scores.values()), "validation loss")

        better = max(scores, key=lambda name: self._merit(scores[name]))
        improved = progress.best is None or self._merit(scores[better]) > self._merit(progress.best.scores)
        kept = better if improved else None
        if improved:
            if self.world.is_main:
                self._save(models[better])  # before the checkpoint that says it was saved
            progress.best = Best(epoch, better, scores[better], self.task.figure_data(rows[better]))
        loss, progress.loss_sum = progress.loss_sum / self.batches.steps, 0.0
        seconds = round(progress.seconds + time.monotonic() - self.saved_at, 1)
        progress.history.append(EpochRecord(epoch, progress.step, loss, scores["raw"], scores["ema"], kept, seconds))
        self.checkpoint()
        if self.world.is_main:
            run.write_metrics(self.folder, progress.history)
            merits = (100 * scores[name][self.task.metric] for name in models)
            line = "epoch %d/%d: loss %.3f, validation %s raw %.2f%%, EMA %.2f%%"
            log.info(line, epoch, self.settings.epochs, loss, self.task.metric_title, *merits)

    def _save(self, model: torch.nn.Module) -> None:
        first = self.progress.best is None
        config = self.model.config if first else run.with_edited_names(self.folder, self.model.config)
        native.write(self.folder, config, model.state_dict(), self.untrained)
        if first:
            run.clear_results(self.folder)
            run.write_description(self.folder, self.description, self.splits.record)

    def _end(self) -> None:
        best = self.progress.best
        assert best is not None
        run.write_metrics(self.folder, self.progress.history)
        run.write_figures(self.folder, self.progress, task_of(run.with_edited_names(self.folder, self.model.config)))
        summary = (best.weights, best.epoch, self.task.metric_title, 100 * best.scores[self.task.metric], self.folder)
        log.info("kept the %s weights of epoch %d, validation %s %.2f%%, in %s", *summary)

    def _merit(self, scores: Scores) -> tuple[float, float]:
        return scores[self.task.metric], -scores["loss"]

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {what} is non-finite ({value}) at step {self.progress.step + 1}. {self.folder} keeps "
                "the last good state. Check the data, or start a run with a lower --lr"
            )
