"""A float32 linear layer that reaches oneDNN's matrix product.

On some processors that is twice as fast as torch's default one (docs/performance.md). A channels-last
1x1 convolution is the same product, goes to oneDNN, and has all its gradients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tnt.kernels.switch import why_plain

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
_LEAST_WORK = 2**24  # multiply-adds; below this the convolution's set-up costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        not HAS_ONEDNN
        or why_plain(x, weight)
        or x.dtype != torch.float32
        or torch.is_autocast_enabled("cpu")
        or x.numel() * weight.shape[0] < _LEAST_WORK
    ):
        return F.linear(x, weight, bias)
    pixels = x.reshape(x.shape[0] if x.ndim > 2 else 1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    out = F.conv2d(pixels, weight[:, :, None, None], bias)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], weight.shape[0])
