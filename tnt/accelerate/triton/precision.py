"""The dtype in which the kernels multiply. Norms, softmax, GELU and all sums are float32 whatever it is.

Under autocast the words are usually float32, and the backward pass runs with autocast off. So autocast casts the
operator's four matrices, as it does a linear layer's, and their dtype carries the choice to both passes.
"""

from typing import Any

import torch
from torch import Tensor

from tnt.accelerate.backend import Inner, InnerWeights


def dot_dtype(call: Inner) -> torch.dtype:
    matrices = call.weights.qkv_weight.dtype
    return call.words.dtype if matrices == torch.float32 else matrices


def uses_tf32(call: Inner) -> bool:
    return dot_dtype(call) == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def multiplying_in(weights: InnerWeights, dtype: torch.dtype) -> InnerWeights:
    return InnerWeights(*(tensor.to(dtype) if tensor.ndim == 2 else tensor for tensor in weights))


def under_autocast(words: Tensor, keep: Tensor | None, parameters: list[Tensor], *settings: Any) -> Tensor:
    device = words.device.type
    weights = multiplying_in(InnerWeights(*parameters), torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return torch.ops.tnt.inner_block(words, keep, list(weights), *settings)


_library = torch.library.Library("tnt", "IMPL")
_library.impl("inner_block", under_autocast, "AutocastCUDA")
