"""`tnt.train`: from data and a model to a finished run."""

import logging
import os
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tnt._files import StrPath
from tnt.data.datasets import split_dataset
from tnt.data.splits import Splits, split_folder
from tnt.factory import open_model
from tnt.model.network import TNT
from tnt.training import run
from tnt.training.loop import Trainer
from tnt.training.settings import ADJUSTABLE, Settings, resolve, validate
from tnt.training.world import World, default_precision, default_workers, joined
from tnt.weights import native, vit
from tnt.weights.adapt import build
from tnt.weights.loading import load
from tnt.weights.stock import require_stock

_log = logging.getLogger("tnt")


def train(
    data: Any,
    out: StrPath,
    *,
    model: TNT | StrPath | None = None,
    pretrained: bool = False,
    from_vit: StrPath | None = None,
    img_size: int | tuple[int, int] | None = None,
    val: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    **settings: Any,
) -> TNT:
    """Trains a classifier, writes the run to the folder `out`, and returns its best model.

    Args:
        data: A folder with `train/` and `val/` or with bare class folders, or a Dataset of (image, label).
        model: A TNT, which is copied and left as it is, a preset's name, or anything that `tnt.load`
            takes. The default is `tnt_nano`, or `tnt_s` with `pretrained`.
        pretrained: Start a preset from its published weights.
        from_vit: Start from `tnt.from_vit` of this hub id or folder, in place of `model`. With
            `img_size`, its position table is resized with antialiasing.
        img_size: The size to train at, if not the model's.
        val: The validation folder or Dataset. Without one, a share of `data` is held out.
        resume: Go on with the run in `out`, with its recorded settings.
        overwrite: Replace the run in `out`.
        device: The default is CUDA, MPS or the CPU, whichever there is.
        settings: `recipe`, `epochs`, `batch_size`, `lr`, `seed` and the others in docs/training.md.
    """
    chosen = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items() if v is not None}
    validate(chosen)
    folder = Path(out).expanduser()
    start = {"model": _name(model), "from_vit": _name(from_vit), "pretrained": pretrained or None, "img_size": img_size}

    with joined(device) as world, ExitStack() as stack:
        checkpoint = world.on_main(lambda: run.open_run(folder, resume, overwrite))
        machine = {"workers": default_workers(world.device), "precision": default_precision(world.device)}
        if checkpoint:
            chosen = _resumed_settings(checkpoint, chosen, start, world)
            start = checkpoint["description"]["start"]
        elif resume and world.is_main:
            _log.warning("%s holds no checkpoint yet, so the run starts from the beginning", folder)
        chosen = {**machine, "seed": 0, **chosen}

        torch.manual_seed(chosen["seed"])
        source = _source_model(model, from_vit, pretrained, img_size, checkpoint)
        splits = _splits(data, val, folder, source, chosen, world)
        trained = _is_trained(source)
        if source.config.drop_path_rate or chosen.get("freeze_backbone"):
            chosen.setdefault("drop_path_rate", 0.0 if chosen.get("freeze_backbone") else source.config.drop_path_rate)
        resolved = resolve(chosen, len(splits.train), source.config.outer_dim, trained, world.size)
        if checkpoint:
            _require_same_data(checkpoint["split"], splits.record)
            network, new = source, checkpoint["description"]["new"]
            frozen = checkpoint["description"]["frozen"]
        else:
            network, new, frozen = _fit_to_data(source, splits.classes, img_size, resolved, trained)
        for name in frozen:
            network.get_parameter(name).requires_grad_(False)

        trainer = Trainer(network, new, splits, resolved, world, folder)
        description = {"start": start, "settings": asdict(resolved), "new": new, "frozen": frozen}
        description |= {"device": world.device.type, "processes": world.size}
        trainer.header = {
            "description": description,
            "config": native.describe(network.config),
            "split": splits.record,
        }
        if checkpoint:
            trainer.restore(checkpoint)

        def claim_folder() -> None:
            stack.enter_context(run.locked(folder))
            if not checkpoint:
                run.open_run(folder, False, overwrite)  # checking the data may have taken long
                run.clear(folder)
                trainer.checkpoint()
            run.write_description(folder, description, splits.record)
            sizes = (len(splits.train), len(splits.val), len(splits.classes))
            rate = resolved.new_lr if resolved.freeze_backbone else resolved.lr
            plan = (resolved.recipe, resolved.epochs, resolved.batch_size, rate, world.device)
            _log.info("%d training and %d validation images of %d classes", *sizes)
            _log.info("recipe %s: %d epochs, batches of %d, rate %.2g, on %s", *plan)

        world.on_main(claim_folder)
        trainer.fit()
        if world.is_main:
            best = trainer.progress["best"]
            summary = (best["weights"], best["epoch"], 100 * best["top1"], folder)
            _log.info("kept the %s weights of epoch %d, validation top-1 %.2f%%, in %s", *summary)
        return world.on_main(lambda: load(folder))


def _name(model: TNT | StrPath | None) -> str | None:
    return os.path.normpath(model) if isinstance(model, str | os.PathLike) else None


def _source_model(model: Any, from_vit: Any, pretrained: bool, img_size: Any, checkpoint: dict[str, Any] | None) -> TNT:
    if checkpoint:
        return build(checkpoint["model"], native.parse(checkpoint["config"], "the checkpoint"))
    overrides = {} if img_size is None else {"img_size": img_size}
    if from_vit is not None:
        if model is not None:
            raise ValueError("model and from_vit both name a model to start from: give one")
        if img_size is not None:  # transformers does not antialias, which harms DINOv2 at small sizes
            overrides["antialias_positions"] = True
        return vit.from_vit(from_vit, **overrides)
    if model is None or _name(model):
        return open_model(model or ("tnt_s" if pretrained else "tnt_nano"), pretrained, **overrides)
    if pretrained:
        raise ValueError("pretrained=True goes with a preset's name, not with a model that is already built")
    require_stock(model)
    return model


def _splits(data: Any, val: Any, out: Path, model: TNT, chosen: dict[str, Any], world: World) -> Splits:
    if val is not None and bool(_name(data)) != bool(_name(val)):
        raise TypeError("data and val must both be folders or both be Datasets")
    options = (chosen["seed"], chosen.get("skip_unreadable", False), chosen["workers"])
    if not _name(data):
        return split_dataset(data, val, model.config.labels, *options)
    root, val_root = Path(data).expanduser(), val and Path(val).expanduser()
    if out.resolve().is_relative_to(root.resolve()):
        raise ValueError(f"{out} is inside {root}, where it would be read as data: put the run elsewhere")
    return world.on_main(lambda: split_folder(root, val_root, *options))


def _is_trained(model: TNT) -> bool:
    """Norms start at exactly one, and any training moves them."""
    return any(bool((part.weight != 1).any()) for part in model.modules() if isinstance(part, nn.LayerNorm))


def _fit_to_data(
    source: TNT, classes: list[str], img_size: Any, settings: Settings, trained: bool
) -> tuple[TNT, list[str], list[str]]:
    """A copy with a head for these classes, the names of its new parameters, and of its frozen ones."""
    if len(classes) < 2:
        raise ValueError("training needs two classes or more: give the dataset a `classes` list")
    if settings.freeze_backbone and not trained:
        raise ValueError("freeze_backbone would freeze random weights: start from a trained model")
    config, state = native.config_and_state(source)
    wanted = config.replace(
        class_names=classes, img_size=img_size or config.img_size, drop_path_rate=settings.drop_path_rate
    )
    keeps_head = list(config.labels) == classes
    if not keeps_head:
        config, state = (
            config.replace(num_classes=0),
            {k: v for k, v in state.items() if not k.startswith("head.")},
        )
    network = build(state, config, wanted).float()
    if trained and not keeps_head:  # a short run would not outgrow a random head's noise
        nn.init.zeros_(network.get_parameter("head.weight"))
    head = ["head.weight", "head.bias"]
    frozen = [
        name
        for name, parameter in source.named_parameters()
        if name not in head and (settings.freeze_backbone or not parameter.requires_grad)
    ]
    untrained_head = not network.get_parameter("head.bias").any()  # it starts at zero
    new = vit.fast_learners(source) + (head if settings.freeze_backbone or untrained_head else [])
    return network, new, frozen


def _resumed_settings(
    checkpoint: dict[str, Any], chosen: dict[str, Any], start: dict[str, Any], world: World
) -> dict[str, Any]:
    description = checkpoint["description"]
    recorded = {**description["start"], **description["settings"]}
    recorded["model"] = recorded["model"] or start["model"]
    asked = {name: value for name, value in {**start, **chosen}.items() if value is not None}
    if "batch_size" in asked:
        asked["batch_size"] = min(asked["batch_size"], checkpoint["split"]["train_count"])
    if changed := [name for name in asked if name not in ADJUSTABLE and asked[name] != recorded[name]]:
        changes = ", ".join(f"{name}={recorded[name]!r}, not {asked[name]!r}" for name in changed)
        raise ValueError(f"the run was started with {changes}: resume without that, or start a new run")
    settings = dict(description["settings"])
    if (description["device"], description["processes"]) != (world.device.type, world.size):
        for name in ("workers", "precision", "accumulate"):
            del settings[name]
    return {**settings, **chosen}


def _require_same_data(before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := [
        key for key in ("classes", "train_count", "val_count", "fingerprint") if before.get(key) != now.get(key)
    ]:
        what = "its files differ" if changed[0] == "fingerprint" else f"{changed[0]} differs"
        raise ValueError(f"the data has changed since the run began ({what}): restore it, or start a new run")
