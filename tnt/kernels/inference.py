"""The outer block's steps, for `tnt.optimize`. They have no gradients."""

import ctypes

import torch
from torch import Tensor

from tnt.kernels import library

DTYPES = (torch.float32, torch.bfloat16)
PANEL = 64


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


def pack(weight: Tensor) -> Tensor:
    """(out, in) -> (out / PANEL, in, PANEL), as `product` reads it."""
    return weight.unflatten(0, (-1, PANEL)).mT.contiguous()


def product(x: Tensor, packed: Tensor, bias: Tensor, gelu: bool = False, add_to: Tensor | None = None) -> Tensor:
    """A float32 linear layer. Its result passes through GELU, or is added to `add_to` in place."""
    panels, inputs, _ = packed.shape
    shape = (*x.shape[:-1], panels * PANEL)
    out = x.new_empty(shape) if add_to is None else add_to
    assert x.is_cpu and x.dtype == out.dtype == torch.float32 and x.shape[-1] == inputs
    assert out.shape == shape and out.is_contiguous()
    finish = 2 if add_to is not None else int(gelu)
    sizes = (ctypes.c_int64(x.numel() // inputs), inputs, panels, finish, torch.get_num_threads())
    library.call("product", x.contiguous(), packed, bias, out, *sizes)
    return out
