"""A linear layer of an optimised model, with its neighbours folded into it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Norm(NamedTuple):
    """LayerNorm without weights, over each run of `width` inputs."""

    width: int
    eps: float


class FoldedLinear(NamedTuple):
    """gelu(weight @ norm(x) + bias), where the norm and the GELU are optional."""

    weight: Tensor  # float32, as is the bias
    bias: Tensor
    dtype: torch.dtype = torch.float32  # of the multiplication
    norm: Norm | None = None
    gelu: bool = False
    narrow: bool = False  # the result may stay in `dtype`, since attention or another product reads it


class Product(nn.Module):
    """Computes a `FoldedLinear` in plain operators. Back ends subclass it, and pack the weight their own way."""

    def __init__(self, layer: FoldedLinear) -> None:
        super().__init__()
        self.layer = layer._replace(weight=self.pack(layer))

    def pack(self, layer: FoldedLinear) -> Tensor:
        return layer.weight.to(layer.dtype)

    def unpack(self, weight: Tensor) -> Tensor:
        return weight.float()

    def forward(self, x: Tensor) -> Tensor:
        out = self.multiply(x.to(self.layer.dtype) if self.layer.norm is None else self.normalize(x, self.layer.norm))
        return out if self.layer.narrow else out.float()

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        runs = x.unflatten(-1, (x.shape[-1] // norm.width, norm.width))
        return F.layer_norm(runs, (norm.width,), eps=norm.eps).flatten(-2).to(self.layer.dtype)

    def multiply(self, x: Tensor) -> Tensor:
        x = F.linear(x, self.layer.weight, self.layer.bias.to(x))
        return F.gelu(x) if self.layer.gelu else x

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is packed anew, for the machine that it lands on."""
        from tnt.accelerate.backends import product

        return Product if type(self) is Product else product, (
            self.layer._replace(weight=self.unpack(self.layer.weight)),
        )
