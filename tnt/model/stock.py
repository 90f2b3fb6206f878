"""Handling a model that belongs to the caller: using it without changing it, and copying it safely."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tnt.model.dispatch import has_global_hooks, is_intercepted
from tnt.model.network import TNT


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each part is in the mode that it was in."""
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def on_device_of(model: nn.Module, images: Tensor) -> Tensor:
    """The images on the model's device and in its dtype."""
    return images.to(next(model.parameters()))


def require_stock(model: TNT, allow_hooks: bool = False) -> None:
    """Raises if the model does anything that a copy built from its config and weights would not."""
    if not isinstance(model, TNT):
        raise TypeError(f"expected a TNT, got {type(model).__name__}: unwrap it, and merge any adapters")
    if has_global_hooks() and not allow_hooks:
        raise ValueError("a global module hook is registered, and a copy would skip it: remove it first")
    with torch.device("meta"):
        expected = dict(TNT(model.config).named_modules())
    for name, part in model.named_modules(remove_duplicate=False):
        if "_orig_mod" in part._modules:  # torch.compile's wrapper, around a part that comes next
            continue
        twin = expected.get(name.replace("._orig_mod", ""))
        same_kind = type(part) is type(twin) or (type(part) is nn.Linear and isinstance(twin, nn.Linear))
        if part is model:
            same_kind = not model._overrides("forward", "forward_features", "forward_head")
        same_settings = all(getattr(part, a, None) == getattr(twin, a, None) for a in ("approximate", "eps", "heads"))
        if not same_kind or not same_settings or (is_intercepted(part) and not allow_hooks):
            raise ValueError(
                f"{name or 'the model'} is hooked, wrapped or replaced, and a copy would skip that: "
                "remove the hook or merge the adapter first"
            )
