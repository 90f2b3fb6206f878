"""Timed runs, by a clock that only the steps and the scoring move."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import close, same_weights, stopped_after, tiny, tiny_pyramid
from masks import save

import tnt
from tnt.model.parts import lowest_layers
from tnt.training import api, timing
from tnt.training.engine import loop, pace, scorer
from tnt.training.engine.stand_ins import with_optimized_frozen_layers


@pytest.fixture
def clock(monkeypatch):
    """A step takes 3 s and an image's score `clock.scoring`, times `clock.load(now)`."""
    clock = SimpleNamespace(now=0.0, scoring=0.2, load=lambda now: 1, read_every=1)
    step, measure = loop.Trainer.step, scorer.Scorer.measure

    def slow_step(self, passes, stop):
        self.stepper.read_every = clock.read_every
        clock.now += 3 * clock.load(clock.now)
        return step(self, passes, stop)

    def slow_measure(self, models, *arguments, **options):
        clock.now += clock.scoring * len(self.positions) * len(models) * clock.load(clock.now)
        return measure(self, models, *arguments, **options)

    monkeypatch.setattr(loop.Trainer, "step", slow_step)
    monkeypatch.setattr(scorer.Scorer, "measure", slow_measure)
    for module in (api, timing, pace):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def train(photos, run, **options):
    torch.manual_seed(0)
    return tnt.train(photos, run, **{"model": tnt.TNT(tiny().config), "minutes": 4, **options})


def history(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


LOADS = {
    "steady": lambda now: 1,
    "gets busy": lambda now: 1 if now < 60 else 2.5,
    "gets free": lambda now: 2.5 if now < 60 else 1,
    "stalls once": lambda now: 20 if 100 <= now < 103 else 1,
}


@pytest.mark.parametrize("load", LOADS)
def test_a_run_ends_on_time_and_goes_through_its_whole_schedule(load, clock, photos, tmp_path, caplog):
    clock.load = LOADS[load]
    train(photos, tmp_path / "run")
    assert clock.now == pytest.approx(240, rel=0.05)
    assert "s late" not in caplog.text
    rows, lr = history(tmp_path / "run"), json.loads((tmp_path / "run/run.json").read_text())["settings"]["lr"]
    rates = [rate for row in rows for rate in row["rates"]]
    falling = rates[rates.index(max(rates)) :]
    assert len(rates) == rows[-1]["step"] and falling == sorted(falling, reverse=True)
    assert max(rates) == pytest.approx(lr, rel=0.05) and 0 < rates[-1] < 0.1 * lr


def test_slow_scoring_leaves_a_whole_schedule_and_says_how_late_the_run_ends(clock, photos, tmp_path, caplog):
    clock.scoring = 10
    train(photos, tmp_path / "run", ema_decay=0)
    [late] = re.findall(r"will end about (\d+) s late", caplog.text)
    assert int(late) == pytest.approx(clock.now - 240, abs=10)
    assert "takes one step" not in caplog.text
    rates = [rate for row in history(tmp_path / "run") for rate in row["rates"]]
    assert rates[-1] < 0.2 * max(rates)


def test_small_steps_take_their_share_of_the_time(clock, photos, tmp_path, monkeypatch):
    steps, embed = [], tnt.TNT._embed

    def watched(self, images):
        if self.training:
            steps.append((clock.now, images.shape[-1]))
            clock.now -= 3 * (1 - (images.shape[-1] / full) ** 2)  # a step's time follows its pixels
        return embed(self, images)

    full = tiny().config.input_size[1]
    monkeypatch.setattr(tnt.TNT, "_embed", watched)
    train(photos, tmp_path / "run", first_scale=0.5)
    assert clock.now == pytest.approx(240, rel=0.05)
    small = [now for now, side in steps if side == full // 2]
    assert (small[-1] - small[0]) / (steps[-1][0] - small[0]) == pytest.approx(0.6, abs=0.05)


def test_a_device_that_is_read_now_and_then_and_warms_up_slowly(clock, photos, tmp_path):
    clock.read_every, clock.load = 16, lambda now: 1 if now < 15 else 0.25
    train(photos, tmp_path / "run")
    assert clock.now == pytest.approx(240, rel=0.05)


def test_the_recorded_rates_are_the_optimisers(clock, photos, tmp_path, monkeypatch):
    used, step = [], torch.optim.AdamW.step

    def watched(self):
        used.append(self.param_groups[0]["lr"])
        return step(self)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    clock.load = LOADS["gets busy"]
    train(photos, tmp_path / "run", recipe="scratch")
    rates = [rate for row in history(tmp_path / "run") for rate in row["rates"]]
    assert rates == pytest.approx(used[-len(rates) :], rel=1e-3)


def test_a_resumed_run_takes_the_time_that_was_left(clock, photos, tmp_path):
    with stopped_after(30):
        train(photos, tmp_path / "run")
    first, clock.now, clock.load = clock.now, 1000, lambda now: 2  # later, on a slower machine
    tnt.train(photos, tmp_path / "run", resume=True)
    assert first + clock.now - 1000 == pytest.approx(240, rel=0.05)
    rows = history(tmp_path / "run")
    assert sum(len(row["rates"]) for row in rows) == rows[-1]["step"] > 30


def test_by_the_same_clock_a_resumed_run_gives_the_same_weights(clock, photos, tmp_path):
    whole, clock.now = train(photos, tmp_path / "whole", minutes=2), 0.0
    with stopped_after(20):
        train(photos, tmp_path / "parts", minutes=2)
    same_weights(tnt.train(photos, tmp_path / "parts", resume=True), whole)


def test_a_run_by_epochs_ignores_the_clock(clock, photos, tmp_path):
    steady, clock.load = train(photos, tmp_path / "steady", minutes=None, epochs=2), lambda now: 1 + math.sqrt(now)
    same_weights(train(photos, tmp_path / "busy", minutes=None, epochs=2), steady)


@pytest.mark.parametrize("make", [lambda: tiny(depth=3), tiny_pyramid], ids=["tnt", "pyramid"])
def test_optimised_frozen_layers_give_the_models_gradients(make):
    model = make()
    for part in lowest_layers(model, 2):
        part.requires_grad_(False)
    images, learning = torch.randn(2, 3, *model.config.input_size), [p for p in model.parameters() if p.requires_grad]
    keys, stand_in = list(model.state_dict()), with_optimized_frozen_layers(model, torch.float32)
    expected = torch.autograd.grad(model(images).square().sum(), learning)
    for block in model.blocks[:2]:
        block.outer.forward = None  # the stand-in must not call these
    close(torch.autograd.grad(stand_in(images).square().sum(), learning), expected, 1e-3)
    assert list(model.state_dict()) == keys


def test_layers_above_one_that_learns_are_left_alone():
    model = tiny(depth=3)
    model.blocks[1].requires_grad_(False)
    assert with_optimized_frozen_layers(model, torch.float32) is model


def test_a_large_photo_does_not_mislead_the_timing_of_windows(clock, monkeypatch, tmp_path):
    for name, sides in (("train", [16] * 4), ("val", [160, *[16] * 19])):
        for at, side in enumerate(sides):
            save(
                np.random.default_rng([side, at, len(name)]).integers(0, 255, (side, side), np.uint8),
                tmp_path / f"{name}/{at}.png",
            )
            save(np.tri(side, dtype=np.uint8), tmp_path / f"{name}/{at}_mask.png")
    measure = scorer.Scorer.measure

    def by_size(self, *arguments, **options):
        clock.now += sum(self.split[at][1].read().size / 1000 - 0.2 for at in self.positions)
        return measure(self, *arguments, **options)

    monkeypatch.setattr(scorer.Scorer, "measure", by_size)
    train(tmp_path / "train", tmp_path / "run", val=tmp_path / "val", task="segment", minutes=5, workers=0)
    assert 0.95 * 300 < clock.now < 1.05 * 300
