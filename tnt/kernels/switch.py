"""Whether a tensor may take a fast path at all, and the switch that turns them off."""

import torch
from torch import Tensor, nn

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_enabled = True


class use_kernel:
    """Turns the CPU fast paths on or off for this process, or only within a `with` block.

    They are on by default. Off, everything runs in plain PyTorch operators.
    """

    def __init__(self, enabled: bool) -> None:
        global _enabled
        self._before, _enabled = _enabled, bool(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        use_kernel(self._before)


def why_plain(*tensors: Tensor | None) -> str | None:
    """Why these tensors need plain PyTorch operators here and now, or None if they do not."""
    if not _enabled:
        return "the kernel is switched off"
    if reason := why_watched():
        return reason
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor is None or tensor.layout != torch.strided:
            return "a tensor is missing, sparse or of a subclass"
        if tensor.device.type != "cpu":
            return f"the kernel is for CPUs, not {tensor.device.type}"
        if tensor.dtype not in _DTYPES:
            return f"the kernel computes in float32, not {tensor.dtype}"
    return None


def why_watched() -> str | None:
    """What is recording or transforming PyTorch's operators now, and would miss the work of a kernel."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "the model is being exported"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():
        return "a dispatch mode, such as an operation counter, is watching"
    return None
