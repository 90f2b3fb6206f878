"""`minutes`: a first plan for a run, from a short timing. The clock then corrects it: see engine/pace.py."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from tnt.training.engine.batches import Batch
from tnt.training.engine.loop import Trainer
from tnt.training.plan.choices import Values
from tnt.training.run.records import Budget
from tnt.utils.text import log

Result = TypeVar("Result")

_TRIAL_SHARE, _VALIDATION_SHARE = 0.005, 0.04  # of the minutes
_LEAST_SHARE = 0.25  # of the time that is left. The steps get this much, however long the scoring takes
_LATE_SHARE = 0.05  # of the minutes
_WORTH_A_WARNING = 5.0  # seconds
_MOST_EPOCHS = 20
_MOST_STEPS = 4000  # in one part of the trial
_SAVED_PER_SECOND = 4e8  # bytes
_ENDING = 2.0  # seconds, for the figures and for reading the model back


@dataclass(frozen=True)
class Seconds:
    step: float
    reading: float  # what a step takes longer in the first lap, where examples are kept afterwards
    scoring: float  # one image, in an epoch's validation
    final_scoring: float  # one image, in the ending
    saving: float  # with all else that an epoch does once


@dataclass(frozen=True)
class Timing:
    settings: Values  # the length of the run, if the machine stays as fast as it was
    seconds: Seconds
    validation: float  # the seconds at the end of each epoch
    ending: float

    def budget(self, minutes: float, began: float) -> Budget:
        left, step = began + 60 * minutes - time.monotonic(), self.seconds.step
        return Budget(60 * minutes, left, step, self.validation / step, self.ending / step, (1 - _LEAST_SHARE) * left)


def trial_length(batch_size: int) -> Values:
    """The trial times steps at the full size."""
    return {"epochs": 1, "epoch_size": 4 * _MOST_STEPS * batch_size, "batch_size": batch_size, "first_scale": 1.0}


def timed(trial: Trainer, began: float) -> Timing:
    """`trial` is spent on the timing."""
    settings, world = trial.settings, trial.world
    total, images = 60 * settings.minutes, len(trial.splits.val)
    measured = _measure(trial, _TRIAL_SHARE * total)
    seconds, left = world.on_main(lambda: (measured, began + total - time.monotonic()))
    ending, ending_settings = _ending(trial, seconds, left)
    least, before_ending = _LEAST_SHARE * left, left - ending
    left = max(before_ending, least)
    first_lap = len(trial.splits.train) / settings.batch_size
    left -= seconds.reading * min(first_lap, left / (seconds.step + seconds.reading))
    allowed = _VALIDATION_SHARE * total
    scored = min(settings.val_limit or images, images, max(8, int(allowed / seconds.scoring)))
    validation = scored * seconds.scoring + seconds.saving
    laps = left / seconds.step * settings.batch_size / len(trial.splits.train)
    epochs = max(1, min(int(allowed / validation), math.ceil(laps), int(left / seconds.step / 16), _MOST_EPOCHS))
    steps = round(max(left / epochs - validation, least / epochs) / seconds.step)
    late = epochs * (max(steps, 1) * seconds.step + validation) - before_ending
    if late > max(_LATE_SHARE * total, _WORTH_A_WARNING) and world.is_main:
        log.warning("the run will end about %.0f s late: give it more minutes", late)
    if steps < 1 and world.is_main:
        log.warning("%g minutes are too few for this data and model, so the run takes one step", settings.minutes)
    sizes = {"epochs": epochs, "epoch_size": max(steps, 1) * settings.batch_size, "batch_size": settings.batch_size}
    limit = {"val_limit": scored} if scored < images else {}
    return Timing({**sizes, **ending_settings, **limit}, seconds, validation, ending)


def _ending(trial: Trainer, seconds: Seconds, left: float) -> tuple[float, Values]:
    """The time that the ending takes, and the settings that keep it short."""
    settings = trial.settings
    if not settings.calibrate:
        return _ENDING, {}
    each = seconds.final_scoring
    photos, images, work = trial.ending.timed(seconds.scoring, each)
    ending = _ENDING + work + 2 * seconds.saving
    if images * each > max(_LEAST_SHARE * left, _WORTH_A_WARNING) and trial.world.is_main:
        text = "scoring all %d validation images at the end takes about %.0f s: give fewer with --val, or more time"
        log.warning(text, images, images * each)
    return ending, {"novelty_photos": photos}


def _measure(trial: Trainer, seconds: float) -> Seconds:
    scorer, stepper = trial.scorer, trial.stepper
    is_accelerator = stepper.read_every > 1  # it chooses its kernels, and the loader runs ahead
    count = trial.world.size * max(2, scorer.batch_size)
    scorer.positions = scorer.positions[:: math.ceil(len(scorer.positions) / count)]
    images = float(len(scorer.positions))
    if (pixels := scorer.split.pixels) is not None and trial.task.inference.fit == "windows":  # time follows the size
        scorer.positions = abs(pixels - pixels.mean()).argsort()[:count].tolist()
        images = float(pixels[scorer.positions].sum() / pixels.mean())
    with trial.loader() as loader:
        passes = loader.map(trial.batches, trial.batches.keys(0, 0))
        _steps(trial, passes, 0, least=2 if is_accelerator else 1)  # the first ones start processes and take memory
        if is_accelerator:
            _steps(trial, passes, 3 * seconds, least=2)
        step = first = _steps(trial, passes, seconds, least=2)
        if trial.batches.kept is not None:
            again = trial.batches.keys(0, 0)[: trial.progress.step * trial.settings.accumulate] * 100
            step = min(first, _steps(trial, loader.map(trial.batches, again), seconds / 2, least=2))
        if is_accelerator:
            trial.validate(loader)
        models, preparing = _with_seconds(trial.validated_models)
        _, scoring = _with_seconds(lambda: scorer.measure(models, loader, check_finite=False))
        final = scoring / len(models)
        if stepper.optimized_dtype:  # the ending is exact
            _, final = _with_seconds(lambda: scorer.measure([stepper.model], loader, check_finite=False))
    numbers = 3 * sum(map(torch.numel, stepper.model.parameters())) + 2 * sum(map(torch.numel, stepper.learning))
    saving = preparing + 0.02 + 4 * numbers / _SAVED_PER_SECOND
    return Seconds(step, first - step, scoring / images, final / images, saving)


def _with_seconds(work: Callable[[], Result]) -> tuple[Result, float]:
    began = time.monotonic()
    return work(), max(time.monotonic() - began, 1e-6)


def _steps(trial: Trainer, passes: Iterator[Batch], seconds: float, least: int) -> float:
    """The mean time of some steps. All processes take the same number."""
    began, count, took, trial.stepper.must_stop = time.monotonic(), 0, 0.0, False
    while True:
        count += 1
        stop = trial.step(passes, count >= least and (took * count >= seconds or count > _MOST_STEPS))
        took = (time.monotonic() - began) / count
        if stop:
            return max(took, 1e-6)
