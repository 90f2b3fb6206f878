"""The outer block's steps, for `tnt.optimize`. They have no gradients."""

import ctypes

import torch
from torch import Tensor

from tnt.accelerate import private
from tnt.accelerate.cpu import library

DTYPES = (torch.float32, torch.bfloat16)
PANEL = 64


def takes(dtype: torch.dtype) -> bool:
    return library.instruction_set is not None and dtype in DTYPES


def attention(qkv: Tensor, heads: int, queries: int) -> Tensor:
    """(batch, tokens, 3 d) -> (batch, queries, d): what the first `queries` tokens gather from all."""
    batch, tokens, width = qkv.shape
    assert qkv.is_cpu and qkv.dtype in DTYPES and width % (3 * heads) == 0 and 0 < queries <= tokens
    out = qkv.new_empty(batch, queries, width // 3)
    sizes = (batch, tokens, queries, heads, width // 3 // heads, torch.get_num_threads())
    library.call("attention", qkv.contiguous(), out, qkv.dtype == torch.bfloat16, *sizes)
    return out


def normalize(x: Tensor, width: int, eps: float, dtype: torch.dtype) -> Tensor:
    """LayerNorm without weights over each run of `width` values, from float32 to `dtype` in one pass."""
    assert x.is_cpu and x.dtype == torch.float32 and dtype in DTYPES and x.shape[-1] % width == 0
    out = x.new_empty(x.shape, dtype=dtype)
    sizes = (ctypes.c_int64(x.numel() // width), width, ctypes.c_float(eps), torch.get_num_threads())
    library.call("normalize", x.contiguous(), out, dtype == torch.bfloat16, *sizes)
    return out


def has_bfloat16_product() -> bool:
    """Whether `product` takes bfloat16 here, which needs one instruction beyond AVX-512."""
    return library.instruction_set == "avx512" and private.has_avx512_bfloat16()


def pack(weight: Tensor) -> Tensor:
    """(out, in) -> (out / PANEL, words, PANEL). A 32-bit word holds one float32 input, or two of bfloat16."""
    return weight.contiguous().view(torch.int32).unflatten(0, (-1, PANEL)).mT.contiguous()


def unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    return packed.mT.flatten(0, 1).contiguous().view(dtype)


def product(x: Tensor, packed: Tensor, bias: Tensor, gelu: bool = False, narrow: bool = False) -> Tensor:
    """A linear layer with a float32 bias, and then perhaps GELU. The result is float32, or with `narrow` as x is."""
    panels, words, _ = packed.shape
    is_bfloat16 = x.dtype == torch.bfloat16
    out = x.new_empty(*x.shape[:-1], panels * PANEL, dtype=x.dtype if narrow else torch.float32)
    assert x.is_cpu and x.dtype in DTYPES and x.shape[-1] * x.element_size() == 4 * words
    assert bias.dtype == torch.float32 and (not is_bfloat16 or has_bfloat16_product())
    sizes = (ctypes.c_int64(x.numel() // x.shape[-1]), words, panels, is_bfloat16, gelu, narrow)
    library.call("product", x.contiguous(), packed, bias, out, *sizes, torch.get_num_threads())
    return out
