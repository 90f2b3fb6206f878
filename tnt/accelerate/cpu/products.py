"""The linear layers of an optimised model on a CPU."""

import torch
from torch import Tensor

from tnt.accelerate import private
from tnt.accelerate.cpu import inference, library
from tnt.accelerate.cpu.linear import HAS_ONEDNN
from tnt.accelerate.product import FoldedLinear, Norm, Product


def fastest(layer: FoldedLinear) -> Product:
    if inference.takes(layer.dtype) and _ours_is_faster(layer):
        return PanelProduct(layer)
    takes_dtype = layer.dtype == torch.float32 or (layer.dtype == torch.bfloat16 and private.onednn_takes_bfloat16())
    return OneDNNProduct(layer) if HAS_ONEDNN and takes_dtype else CPUProduct(layer)


class CPUProduct(Product):
    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if inference.takes(self.layer.dtype):
            return inference.normalize(x, norm.width, norm.eps, self.layer.dtype)
        return super().normalize(x, norm)


class PanelProduct(CPUProduct):
    """Our own product."""

    def pack(self, layer: FoldedLinear) -> Tensor:
        return inference.pack(layer.weight.to(layer.dtype))

    def unpack(self, weight: Tensor) -> Tensor:
        return inference.unpack(weight, self.layer.dtype).float()

    def multiply(self, x: Tensor) -> Tensor:
        return inference.product(x, self.layer.weight, self.layer.bias, self.layer.gelu, self.layer.narrow)


class OneDNNProduct(CPUProduct):
    def pack(self, layer: FoldedLinear) -> Tensor:
        return private.onednn_pack(layer.weight.to(layer.dtype))

    def unpack(self, weight: Tensor) -> Tensor:
        return weight.to_dense().float()

    def multiply(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], len(self.layer.bias))
        return private.onednn_linear(x, self.layer.weight, self.layer.bias.to(x), self.layer.gelu)


def _ours_is_faster(layer: FoldedLinear) -> bool:
    """Our product was measured to beat oneDNN's with AVX-512 only. With AMX, oneDNN has wider bfloat16 units."""
    outputs, inputs = layer.weight.shape
    if library.instruction_set != "avx512" or outputs % inference.PANEL:
        return False
    return layer.dtype == torch.float32 or (
        inputs % 2 == 0 and inference.has_bfloat16_product() and not private.has_amx()
    )
