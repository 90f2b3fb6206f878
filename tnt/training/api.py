"""`tnt.train`: from data and a model to a finished run."""

import os
from contextlib import ExitStack
from pathlib import Path

import torch

from tnt._files import StrPath
from tnt._text import log
from tnt.data.sources import kind_of
from tnt.data.sources.base import Request
from tnt.data.splits import Splits, both_splits
from tnt.model.network import TNT
from tnt.model.origin import untrained_parts
from tnt.tasks import kind_named
from tnt.training import resuming, run
from tnt.training.batches import seeded
from tnt.training.loop import Trainer
from tnt.training.records import Checkpoint, Description, Start
from tnt.training.settings import Chosen, resolve, validate
from tnt.training.start import name_start, open_start, prepare
from tnt.training.world import World, default_precision, default_workers, joined
from tnt.weights.loading import load


def train(
    data: object,
    out: StrPath,
    *,
    model: TNT | StrPath | None = None,
    pretrained: bool = False,
    from_vit: StrPath | None = None,
    img_size: int | tuple[int, int] | None = None,
    val: object = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    **settings: object,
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
    chosen, start = validate(settings), name_start(model, from_vit, pretrained, img_size)
    folder = Path(out).expanduser()
    with joined(device) as world, ExitStack() as held:
        checkpoint = world.on_main(lambda: run.open_run(folder, resume, overwrite))
        if checkpoint:
            trainer = _resumed(checkpoint, data, val, folder, model, start, chosen, world)
        else:
            if resume and world.is_main:
                log.warning("%s holds no checkpoint yet, so the run starts from the beginning", folder)
            with seeded(chosen.get("seed", 0)):
                trainer = _new(open_start(model, from_vit, start), data, val, folder, start, chosen, world)
        world.on_main(lambda: _claim(folder, held, is_new=checkpoint is None, overwrite=overwrite))
        trainer.fit()
        return world.on_main(lambda: load(folder))


def _new(source: TNT, data: object, val: object, folder: Path, start: Start, chosen: Chosen, world: World) -> Trainer:
    chosen = {**_defaults_of(world, data, val), **_defaults_of_model(source, chosen), **chosen}
    splits = _splits(data, val, folder, source, chosen, world)
    if splits.manifest:  # a seed's new head stays the one that published results were measured with
        torch.empty((), dtype=torch.int64).random_()
    trained = "outer" not in untrained_parts(source)
    settings = resolve(chosen, len(splits.train), source.config.outer_dim, trained, world.size)
    config = source.config.replace(
        img_size=start.img_size or source.config.img_size, drop_path_rate=settings.drop_path_rate
    )
    prepared = prepare(source, kind_named(config.task).configure(config, splits), settings)
    description = Description(start, settings, prepared.new, prepared.frozen, world.device.type, world.size)
    return Trainer(prepared, description, splits, world, folder)


def _resumed(
    checkpoint: Checkpoint,
    data: object,
    val: object,
    folder: Path,
    model: TNT | StrPath | None,
    start: Start,
    chosen: Chosen,
    world: World,
) -> Trainer:
    chosen = {**_defaults_of(world, data, val), **resuming.recorded_settings(checkpoint, chosen, start, world)}
    prepared = resuming.recorded_model(checkpoint)
    config = prepared.network.config
    resuming.require_same_model(checkpoint, config, model)
    splits = _splits(data, val, folder, prepared.network, chosen, world)
    splits = resuming.same_data(checkpoint, splits, chosen["skip_unreadable"])
    settings = resolve(chosen, len(splits.train), config.outer_dim, True, world.size)
    start = checkpoint.description.start
    description = Description(start, settings, prepared.new, prepared.frozen, world.device.type, world.size)
    trainer = Trainer(prepared, description, splits, world, folder)
    trainer.restore(checkpoint)
    return trainer


def _defaults_of(world: World, data: object, val: object) -> Chosen:
    user_code = any(kind_of(each).runs_user_code for each in (data, val) if each is not None)
    return {"workers": default_workers(world.device, user_code), "precision": default_precision(world.device)}


def _defaults_of_model(source: TNT, chosen: Chosen) -> Chosen:
    defaults: Chosen = {"grad_checkpointing": bool(source.grad_checkpointing)}
    if chosen.get("freeze_backbone") or source.config.drop_path_rate:
        defaults["drop_path_rate"] = 0.0 if chosen.get("freeze_backbone") else source.config.drop_path_rate
    return defaults


def _splits(data: object, val: object, out: Path, model: TNT, chosen: Chosen, world: World) -> Splits:
    paths = [Path(each).expanduser() for each in (data, val) if isinstance(each, str | os.PathLike)]
    if inside := [path for path in paths if out.resolve().is_relative_to(path.resolve())]:
        raise ValueError(f"{out} is inside {inside[0]}, where it would be read as data: put the run elsewhere")
    request = Request(chosen.get("seed", 0), chosen.get("skip_unreadable", False), chosen["workers"])

    def read() -> Splits:
        return both_splits(data, val, model.config.labels, request)

    # A user's object may not survive being sent to the other processes.
    return world.on_main(read) if len(paths) == 1 + (val is not None) else read()


def _claim(folder: Path, held: ExitStack, is_new: bool, overwrite: bool) -> None:
    held.enter_context(run.locked(folder))
    if is_new:
        run.open_run(folder, False, overwrite)  # checking the data may have taken long
