"""What several commands share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tnt.model.network import TNT


def open_for_use(name: str) -> "TNT":
    """MODEL, for a command that runs it. A preset gets its published weights if it has any."""
    from tnt.factory import PRESETS, open_model
    from tnt.weights.catalogue import REPOSITORIES

    published = (name, "released") in REPOSITORIES
    if name in PRESETS and not published:
        logging.getLogger("tnt").warning("%s has no published weights: this model is untrained", name)
    return open_model(name, published).eval()


@contextmanager
def optimized(name: str, device: str | None, precision: str, no_kernel: bool) -> Iterator[Any]:
    """MODEL as `tnt.optimize` makes it, with the kernel on or off until the block ends."""
    import torch

    import tnt
    from tnt.training.world import pick_device

    target = pick_device(device)
    with tnt.use_kernel(not no_kernel):
        yield tnt.optimize(open_for_use(name).to(target), getattr(torch, precision))
