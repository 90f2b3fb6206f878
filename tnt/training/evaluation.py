"""Scoring a model on labelled images, each counted exactly once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnt._files import Document
from tnt._progress import progress
from tnt.data.loader import Loader, loading
from tnt.data.sources.base import Request
from tnt.data.splits import Split, one_split
from tnt.data.transforms import prepare
from tnt.deploy.prediction import Model, outputs_of, require_head
from tnt.tasks import task_of
from tnt.tasks._base import Rows, Task
from tnt.training.batches import Batch, read_batch, report_faults
from tnt.training.world import World


def evaluate(
    model: Model,
    data: object,
    *,
    top_k: int = 5,
    batch_size: int = 64,
    skip_unreadable: bool = False,
    workers: int = 0,
) -> Document:
    """Scores `model` on one split's folder, or on a Dataset of (image, label). Classes map by name.

    Returns `top1`, `loss`, `count`, `topk` with its `k`, `per_class` and the `skipped` files.
    """
    require_head(model, top_k)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    config, task = model.config, task_of(model.config)
    request = Request(skip_unreadable=skip_unreadable, workers=workers)
    split, skipped = one_split(data, config.labels, config.class_names is not None, request)
    scorer = Scorer(split, task, batch_size, skip_unreadable, World(next(model.parameters()).device))
    with loading([scorer], workers, split.source.runs_user_code) as loader:
        [rows] = scorer.measure([model], loader)
    return {**task.scores(rows), **task.breakdown(rows, top_k), "skipped": skipped + sorted(scorer.reported)}


class Scorer:
    """Called with positions, it reads their batch. Processes share the images, without padding."""

    def __init__(self, split: Split, task: Task, batch_size: int, skip_unreadable: bool, world: World) -> None:
        self.split, self.task, self.skip_unreadable, self.world = split, task, skip_unreadable, world
        self.positions, self.batch_size = range(world.rank, len(split), world.size), batch_size
        self.reported: set[str] = set()

    def __call__(self, positions: range) -> Batch:
        return read_batch(self._read, positions, self.task, self.skip_unreadable)

    def _read(self, position: int) -> tuple[Tensor, object]:
        image, target = self.split[position]
        return prepare(image, self.task.config), target

    def measure(self, models: Sequence[Model], loader: Loader, check_finite: bool = True) -> list[Rows]:
        """The rows of each model, from one pass over the data."""
        size = self.batch_size
        keys = [self.positions[at : at + size] for at in range(0, len(self.positions), size)]
        measured: list[list[Rows]] = []
        with progress("scoring", len(self.positions), "image", shown=self.world.is_main) as advance:
            for batch in loader.map(self, keys):
                report_faults(batch, self.reported)
                if len(batch.images):
                    outputs = [outputs_of(model, batch.images, check_finite) for model in models]
                    measured.append([self.task.measure(each, batch.targets) for each in outputs])
                advance(len(batch.images))
        measured = [batch for part in self.world.gather(measured) for batch in part]
        if not measured:
            raise ValueError("none of the images can be read")
        by_model = zip(*measured, strict=True)
        return [{key: torch.cat([rows[key] for rows in batches]) for key in batches[0]} for batches in by_model]
