"""Calling inner_block.cpp."""

import ctypes

import torch
from torch import Tensor

from tnt.accelerate.backend import WORDS, Inner, InnerWeights
from tnt.accelerate.cpu import library


class _Layers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in InnerWeights._fields)


class _Problem(ctypes.Structure):
    keep_alive: list[Tensor | None]
    _fields_ = (
        ("sentences", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("c", "heads", "hidden", "threads")),
        *((name, ctypes.c_float) for name in ("eps1", "eps2")),
        *((name, ctypes.c_void_p) for name in ("words", "keep")),
        ("layers", _Layers),
    )


def forward(call: Inner) -> Tensor:
    out = call.words.new_empty(call.words.shape, dtype=torch.float32)
    library.call("inner_forward", ctypes.byref(_problem(call)), out)
    return out.to(call.words.dtype)


def backward(call: Inner, grad: Tensor) -> tuple[Tensor, InnerWeights]:
    words, c = call.words, call.words.shape[-1]
    # The kernel keeps a lane per word for vectors, and padded rows of c for matrices, fc2's transposed.
    layout = [(w.numel() // c, -(-c // 16) * 16) if w.ndim == 2 else (len(w), WORDS) for w in call.weights]
    sizes = [rows * width for rows, width in layout]
    chunks = min(64, 1 << (len(words) // 128).bit_length())
    partial = words.new_zeros(chunks, sum(sizes), dtype=torch.float32)
    starts, step = [part.data_ptr() for part in partial.split(sizes, dim=1)], 4 * partial.stride(0)
    table = (_Layers * chunks)(*(_Layers(*(at + step * chunk for at in starts)) for chunk in range(chunks)))
    dwords = words.new_empty(words.shape, dtype=torch.float32)
    library.call("inner_backward", ctypes.byref(_problem(call)), grad.float().contiguous(), dwords, table, chunks)

    sums = [part.view(shape) for part, shape in zip(partial.sum(0).split(sizes), layout, strict=True)]
    grads = InnerWeights(*(s[:, :c] if w.ndim == 2 else s.sum(1) for s, w in zip(sums, call.weights, strict=True)))
    grads = grads._replace(fc2_weight=grads.fc2_weight.T)
    own = (w.new_empty(w.shape).copy_(g) for g, w in zip(grads, call.weights, strict=True))
    return dwords.to(words.dtype), InnerWeights(*own)


def _problem(call: Inner) -> _Problem:
    sentences, _, c = call.words.shape
    tensors = [None if t is None else t.float().contiguous() for t in (call.words, call.keep, *call.weights)]
    words, keep, *layers = (None if t is None else t.data_ptr() for t in tensors)
    sizes = (sentences, c, call.heads, call.weights.hidden, torch.get_num_threads())
    problem = _Problem(*sizes, call.eps1, call.eps2, words, keep, _Layers(*layers))
    problem.keep_alive = tensors
    return problem
