"""The one place that chooses between the fused inner block and its plain definition."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from tnt.kernels import inner_block, library, switch
from tnt.model.layers import MLP, Attention, Linear

# What the kernel computes, part by part.
_PARTS: dict[str, type[nn.Module]] = {
    "norm1": nn.LayerNorm,
    "attn": Attention,
    "attn.qkv": Linear,
    "attn.proj": Linear,
    "attn.drop": nn.Dropout,
    "norm2": nn.LayerNorm,
    "mlp": MLP,
    "mlp.fc1": Linear,
    "mlp.act": nn.GELU,
    "mlp.fc2": Linear,
    "mlp.drop": nn.Dropout,
    "scale1": nn.Identity,
    "scale2": nn.Identity,
    "excite": nn.Identity,
    "drop_path": StochasticDepth,
}
_FORWARDS = {kind: kind.forward for kind in _PARTS.values()}  # to notice a patched class
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def why_plain(block: Any, words: Tensor) -> str | None:
    """Why this inner block must run as plain PyTorch on these words, or None if the kernel may."""
    if reason := switch.why_plain(words):
        return reason
    if library.instruction_set is None:
        return "the kernel was not built for this system: install again with a C++ compiler on the PATH"
    if words.shape[-2] != inner_block.WORDS:
        return f"the kernel takes {inner_block.WORDS} words per sentence, not {words.shape[-2]}"
    if reason := why_altered(block):
        return reason
    if block.mlp.act.approximate != "none":
        return "the block's GELU is not the exact one"
    drops = (block.attn.drop, block.mlp.drop)
    if (block.attn.training and block.attn.attn_drop_rate) or any(d.training and d.p for d in drops):
        return "dropout is on"
    parameters = kernel_parameters(block)
    if reason := switch.why_plain(*parameters):
        return reason
    return None if inner_block.fits(parameters, words.shape[-1]) else "the block's layers were resized"


def why_altered(block: Any) -> str | None:
    """What there is in this transformer block, beside its two equations, that a shortcut would skip."""
    if has_global_hooks():
        return "a global module hook is registered"
    for name, kind in _PARTS.items():
        parent, _, child = name.rpartition(".")
        part = getattr(getattr(block, parent) if parent else block, child, None)
        if not is_stock(part, kind):
            return f"the block's {name} is hooked, wrapped or replaced"
    return None


def is_stock(module: Any, kind: type) -> bool:
    return type(module) is kind and not is_intercepted(module)


def is_intercepted(module: Any) -> bool:
    """Whether calling the module does anything but its class's own `forward`."""
    kind = type(module)
    patched = "forward" in module.__dict__ or (kind in _FORWARDS and kind.forward is not _FORWARDS[kind])
    return patched or any(len(getattr(module, name)) for name in _HOOKS)


def has_global_hooks() -> bool:
    return any(len(hooks) for hooks in _GLOBAL_HOOKS)


def kernel_parameters(block: Any) -> list[Tensor]:
    parameters = []
    for layer in (block.norm1, block.attn.qkv, block.attn.proj, block.norm2, block.mlp.fc1, block.mlp.fc2):
        weight, bias = layer.weight, layer.bias
        parameters += [weight, weight.new_zeros(len(weight)) if bias is None and weight is not None else bias]
    return parameters


def run_fused(block: Any, words: Tensor) -> Tensor:
    keep = None
    if block.drop_path.training and block.drop_path.p:
        ones = words.new_ones(words.shape[0])  # draws the same random numbers as the plain block
        keep = torch.stack([block.drop_path(ones), block.drop_path(ones)])
    parameters = kernel_parameters(block)
    return inner_block.inner_block(words, keep, parameters, block.attn.heads, block.norm1.eps, block.norm2.eps)
