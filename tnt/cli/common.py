"""What several commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tnt._text import log, printable

if TYPE_CHECKING:
    from tnt.deploy.optimized import OptimizedTNT
    from tnt.model.network import TNT


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def complain(problem: object) -> None:
    print(f"tnt: error: {printable(problem)}", file=sys.stderr)


def open_for_use(name: str) -> "TNT":
    """MODEL, for a command that runs it. A preset gets its published weights if it has any."""
    from tnt.factory import PRESETS, open_model
    from tnt.weights.catalogue import REPOSITORIES

    published = (name, "released") in REPOSITORIES
    if name in PRESETS and not published:
        log.warning("%s has no published weights: this model is untrained", name)
    return open_model(name, published).eval()


@contextmanager
def optimized(name: str, device: str | None, precision: str, no_kernel: bool) -> Iterator["OptimizedTNT"]:
    """MODEL as `tnt.optimize` makes it, with the kernel on or off until the block ends."""
    import torch

    import tnt
    from tnt.training.world import pick_device

    target = pick_device(device)
    with tnt.use_kernel(not no_kernel):
        yield tnt.optimize(open_for_use(name).to(target), getattr(torch, precision))
