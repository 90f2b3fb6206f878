"""The fused inner block as a PyTorch operator, `tnt::inner_block`."""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnt.kernels import library

WORDS = 16


def parameter_shapes(c: int, hidden: int) -> list[tuple[int, ...]]:
    """The weight and the bias of norm1, qkv, proj, norm2, fc1 and fc2: the order of `parameters`."""
    weights = [(c,), (3 * c, c), (c, c), (c,), (hidden, c), (c, hidden)]
    return [shape for weight in weights for shape in (weight, weight[:1])]


def fits(parameters: list[Tensor], c: int) -> bool:
    return [tuple(p.shape) for p in parameters] == parameter_shapes(c, parameters[8].shape[0])


class _Problem(ctypes.Structure):
    _fields_ = (
        ("sentences", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("c", "heads", "hidden", "threads")),
        *((name, ctypes.c_float) for name in ("eps1", "eps2")),
        *((name, ctypes.c_void_p) for name in ("words", "keep")),
        ("layers", ctypes.c_void_p * 12),
    )


def _problem(
    words: Tensor, keep: Tensor | None, parameters: list[Tensor], heads: int, eps1: float, eps2: float
) -> _Problem:
    sentences, m, c = words.shape
    hidden = len(parameters[8])
    # The C code trusts these sizes.
    if m != WORDS or heads < 1 or c % heads or not fits(parameters, c):
        raise ValueError(f"the inner block's parameters do not fit words of shape {tuple(words.shape)}")
    if keep is not None and keep.shape != (2, sentences):
        raise ValueError(f"keep must have shape (2, {sentences}), got {tuple(keep.shape)}")
    tensors = [None if t is None else t.float().contiguous() for t in (words, keep, *parameters)]
    first, second, *layers = (None if t is None else t.data_ptr() for t in tensors)
    sizes = (sentences, c, heads, hidden, torch.get_num_threads())
    problem = _Problem(*sizes, eps1, eps2, first, second, tuple(layers))
    problem.keep_alive = tensors
    return problem


def run(words: Tensor, keep: Tensor | None, parameters: list[Tensor], heads: int, eps1: float, eps2: float) -> Tensor:
    """The inner block on (sentences, 16, c) words, computed in float32 and returned in their dtype.

    `keep` is (2, sentences): stochastic depth's factors for the attention and the MLP.
    """
    out = words.new_empty(words.shape, dtype=torch.float32)
    library.call("inner_forward", ctypes.byref(_problem(words, keep, parameters, heads, eps1, eps2)), out)
    return out.to(words.dtype)


inner_block = torch.library.custom_op("tnt::inner_block", run, mutates_args=(), device_types="cpu")


@torch.library.custom_op("tnt::inner_block_backward", mutates_args=(), device_types="cpu")
def inner_block_backward(
    grad: Tensor,
    words: Tensor,
    keep: Tensor | None,
    parameters: list[Tensor],
    heads: int,
    eps1: float,
    eps2: float,
) -> list[Tensor]:
    """The gradients of the words and of each parameter, with the forward pass recomputed."""
    problem = _problem(words, keep, parameters, heads, eps1, eps2)
    if grad.shape != words.shape:
        raise ValueError(f"the gradient is {tuple(grad.shape)}, but the words are {tuple(words.shape)}")
    c = problem.c
    # The kernel keeps a lane per word for vectors, and padded rows of c for matrices, fc2's transposed.
    layout = [(p.numel() // c, -(-c // 16) * 16) if p.ndim == 2 else (len(p), WORDS) for p in parameters]
    sizes = [rows * width for rows, width in layout]
    chunks = min(64, 1 << (len(words) // 128).bit_length())
    partial = words.new_zeros(chunks, sum(sizes), dtype=torch.float32)
    starts = [part.data_ptr() for part in partial.split(sizes, dim=1)]
    pointers = [start + 4 * chunk * sum(sizes) for chunk in range(chunks) for start in starts]
    table = (ctypes.c_void_p * len(pointers))(*pointers)
    dwords = words.new_empty(words.shape, dtype=torch.float32)
    library.call("inner_backward", ctypes.byref(problem), grad.float().contiguous(), dwords, table, chunks)

    sums = [part.view(shape) for part, shape in zip(partial.sum(0).split(sizes), layout, strict=True)]
    grads = [s[:, :c] if p.ndim == 2 else s.sum(1) for s, p in zip(sums, parameters, strict=True)]
    grads[10] = grads[10].T
    own = [p.new_empty(p.shape).copy_(g) for g, p in zip(grads, parameters, strict=True)]
    return [dwords.to(words.dtype), *own]


@inner_block.register_fake
def _(words: Tensor, *_: Any) -> Tensor:
    return words.new_empty(words.shape)


@inner_block_backward.register_fake
def _(grad: Tensor, words: Tensor, keep: Tensor | None, parameters: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (words, *parameters)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    words, keep, parameters, *ctx.settings = inputs
    ctx.save_for_backward(words, keep, *parameters)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    words, keep, *parameters = ctx.saved_tensors
    batched = torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(grad)
    higher_order = torch.is_grad_enabled()  # create_graph=True
    if batched or higher_order:
        with torch.enable_grad():
            inputs = [tensor.view_as(tensor) for tensor in (words, *parameters)]
            out = _plain(inputs[0], keep, inputs[1:], *ctx.settings)
        found = iter(torch.autograd.grad(out, [t for t in inputs if t.requires_grad], grad, create_graph=higher_order))
        dwords, *dparameters = (next(found) if tensor.requires_grad else None for tensor in inputs)
    else:
        dwords, *dparameters = inner_block_backward(grad, words, keep, parameters, *ctx.settings)
    return dwords, None, dparameters, None, None, None


def _plain(
    words: Tensor, keep: Tensor | None, parameters: list[Tensor], heads: int, eps1: float, eps2: float
) -> Tensor:
    """The same in plain operators, for batched and higher-order gradients, which only the backward pass sees."""
    norm1, qkv, proj, norm2, fc1, fc2 = ([p.float() for p in parameters[i : i + 2]] for i in range(0, 12, 2))
    x, c = words.float(), words.shape[-1]
    keep1, keep2 = (1, 1) if keep is None else keep[..., None, None]
    packed = F.linear(F.layer_norm(x, (c,), norm1[0], norm1[1], eps1), *qkv)
    q, k, v = packed.unflatten(-1, (3, heads, c // heads)).permute(2, 0, 3, 1, 4)
    mixed = (q @ k.mT * (c // heads) ** -0.5).softmax(-1) @ v
    x = x + keep1 * F.linear(mixed.transpose(1, 2).flatten(2), *proj)
    hidden = F.gelu(F.linear(F.layer_norm(x, (c,), norm2[0], norm2[1], eps2), *fc1))
    return (x + keep2 * F.linear(hidden, *fc2)).to(words.dtype)


inner_block.register_autograd(_backward, setup_context=_remember)
