"""The linear layers of an optimised model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnt.kernels import inference, library
from tnt.kernels.linear import HAS_ONEDNN
from tnt.model.layers import LayerScale


class Product:
    """A linear layer with its weight packed, and with its norm, GELU and LayerScale folded or fused into it.

    Without `fast` it keeps to PyTorch's plain operators, as other devices than the CPU need.
    """

    def __init__(
        self, linear: nn.Linear, dtype: torch.dtype, fast: bool, norm: Any = None, gelu: bool = False, scale: Any = None
    ) -> None:
        weight = linear.weight.to(torch.float32, copy=True)
        bias = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias.to(weight, copy=True)
        self.norm = None if norm is None else (len(norm.weight), norm.eps)
        if norm is not None:
            repeats = weight.shape[1] // len(norm.weight)  # the legacy fusion normalises word by word
            bias += (weight * norm.bias.float().repeat(repeats)).sum(dim=1)
            weight *= norm.weight.float().repeat(repeats)
        if isinstance(scale, LayerScale):
            weight *= scale.weight[:, None]
            bias *= scale.weight
        self.weight, self.bias, self.gelu, self.dtype = weight.to(dtype), bias.to(dtype), gelu, dtype
        self.use_kernel = fast and library.instruction_set is not None and dtype in inference.DTYPES

        if self.use_kernel and _ours_is_faster(self.weight):
            self.route, self.weight, self.bias = "ours", inference.pack(self.weight), bias
        elif fast and HAS_ONEDNN and _onednn_takes(dtype):
            self.route, self.weight = "oneDNN", torch.ops.mkldnn._reorder_linear_weight(self.weight, 256)
        else:
            self.route = "plain"

    def __call__(self, x: Tensor) -> Tensor:
        x = self._normalize(x)
        if self.route == "ours":
            return inference.product(x, self.weight, self.bias, gelu=self.gelu)
        if self.route == "plain":
            x = F.linear(x, self.weight, self.bias)
            return F.gelu(x) if self.gelu else x
        if not x.numel():
            return x.new_empty(*x.shape[:-1], len(self.bias))
        activation: Any = ("gelu", [], "none") if self.gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *activation)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self.route == "ours":
            inference.product(self._normalize(x), self.weight, self.bias, add_to=residual)
        else:
            residual += self(x)

    def _normalize(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            width, eps = self.norm
            if self.use_kernel:
                return inference.normalize(x, width, eps, self.dtype)
            x = F.layer_norm(x.unflatten(-1, (x.shape[-1] // width, width)), (width,), eps=eps).flatten(-2)
        return x.to(self.dtype)


def _ours_is_faster(weight: Tensor) -> bool:
    """Our product was measured to beat oneDNN's with AVX-512 only. With AMX, oneDNN has wider bfloat16 units."""
    outputs, inputs = weight.shape
    if library.instruction_set != "avx512" or outputs % inference.PANEL:
        return False
    pairs = inputs % 2 == 0 and inference.has_bfloat16_product() and not torch.cpu._is_amx_tile_supported()
    return weight.dtype == torch.float32 or pairs


def _onednn_takes(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
