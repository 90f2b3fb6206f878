"""Calling weight_gradient.cpp."""

import ctypes

import torch
from torch import Tensor

from tnt.accelerate.cpu import library


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("tokens", "outputs", "inputs")),
        *((name, ctypes.c_void_p) for name in ("dy", "x", "dweight", "dbias")),
    )


def suits(outputs: int, inputs: int) -> bool:
    """Whether `compute` takes a weight of this shape, and has work for every thread."""
    return (
        library.instruction_set == "avx512"
        and outputs % 16 == inputs % 16 == 0
        and library.call("weight_gradient_tasks", outputs, inputs) >= torch.get_num_threads()
    )


def compute(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """`dy.T @ x` and `dy.sum(0)`, for (tokens, outputs) and (tokens, inputs)."""
    (tokens, outputs), inputs = dy.shape, x.shape[1]
    assert dy.is_cpu and x.is_cpu and dy.dtype == x.dtype == torch.float32
    assert len(x) == tokens > 0 and outputs % 16 == inputs % 16 == 0 and inputs > 0
    tensors = (dy.contiguous(), x.contiguous(), x.new_empty(outputs, inputs), x.new_empty(outputs))
    problem = _Problem(tokens, outputs, inputs, *(tensor.data_ptr() for tensor in tensors))
    library.call("weight_gradient", ctypes.byref(problem), torch.get_num_threads())
    return tensors[2:]
