"""Choosing tile sizes, and launching the kernels."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tnt.accelerate.backend import WORDS, Inner, InnerWeights
from tnt.accelerate.triton import precision
from tnt.accelerate.triton.backward import attention_half, mlp_half
from tnt.accelerate.triton.forward import block

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Card(NamedTuple):
    capability: int  # 80 for sm_80
    processors: int

    @property
    def has_tensor_cores(self) -> bool:
        """As Triton sees it: it leaves those of older cards unused."""
        return self.capability >= 80


class Plan(NamedTuple):
    """What a kernel is compiled for."""

    c: int
    head: int  # one head's width
    hidden: int
    columns: int  # c, padded
    head_columns: int
    chunk: int  # of the MLP's hidden units
    sentences: int  # in a tile
    rows: int
    sums: int  # floats in one program's sums
    scale: float  # of the attention's scores
    dtype: tl.dtype  # of the products
    precision: str


def forward(call: Inner) -> Tensor:
    return _forward(_laid_out(call), with_mlp=True)


def backward(call: Inner, grad: Tensor) -> tuple[Tensor, InnerWeights]:
    originals, call = call.weights, _laid_out(call)
    words, weights, plan = call.words, call.weights, _plan(call, backward=True)
    keep1, keep2, drawn = _keep(call)
    programs = min(_tiles(call, plan), most_at_once(call) // plan.sentences)  # this fixes the order of every sum
    table, sizes = words.new_zeros(programs, plan.sums, dtype=torch.float32), _sizes(weights)
    sums = InnerWeights(*table.split(sizes, dim=1))

    middle, dmiddle = _forward(call, with_mlp=False), torch.empty_like(words)
    grad = _aligned(grad.to(words.dtype))
    run(mlp_half, programs, plan, middle, grad, dmiddle, weights, sums, keep2, call.eps2, len(words), drawn)
    dwords = middle  # which is no longer needed
    run(attention_half, programs, plan, words, dmiddle, dwords, weights, sums, keep1, call.eps1, len(words), drawn)

    totals = zip(table.sum(0).split(sizes), originals, strict=True)
    return dwords, InnerWeights(*(total[: w.numel()].view(w.shape).to(w.dtype, copy=True) for total, w in totals))


def most_at_once(call: Inner) -> int:
    """How many sentences the backward kernels work on at a time. A processor has the registers for two programs."""
    return 2 * card(call.words.device).processors * _plan(call, backward=True).sentences


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def run(kernel: Any, programs: int, plan: Plan, words: Tensor, *others: Any) -> None:
    if programs:
        with torch.cuda.device_of(words):  # Triton launches on the current device, wherever the tensors are
            kernel[(programs,)](words, *others, PLAN=plan, num_warps=4, num_stages=1)


def _forward(call: Inner, with_mlp: bool) -> Tensor:
    out, plan = torch.empty_like(call.words), _plan(call, backward=False)
    keep1, keep2, drawn = _keep(call)
    numbers = (call.eps1, call.eps2, len(out), drawn, int(with_mlp))
    run(block, _tiles(call, plan), plan, call.words, out, call.weights, keep1, keep2, *numbers)
    return out


def _plan(call: Inner, backward: bool) -> Plan:
    """The largest tiles that stay in the registers of four warps. Products without tensor cores need the most."""
    c, hidden = call.words.shape[-1], call.weights.hidden()
    head, columns = c // call.heads, _padded(c)
    dtype, tf32 = precision.dot_dtype(call), precision.uses_tf32(call)
    if not card(call.words.device).has_tensor_cores:
        dtype, tf32 = torch.float32, False
    if not tf32 and dtype == torch.float32:
        sentences, chunk = (2 if columns <= 32 and head <= 16 else 1), 16
    elif backward and (columns > 32 or head > 16):
        sentences, chunk = 2, 16
    else:
        sentences, chunk = 4, min(columns, 32)
    tile = (columns, _padded(head), chunk, sentences, sentences * WORDS)
    products = (_DTYPES[dtype], "tf32" if tf32 else "ieee")
    return Plan(c, head, hidden, *tile, sum(_sizes(call.weights)), head**-0.5, *products)


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def _tiles(call: Inner, plan: Plan) -> int:
    return -(-len(call.words) // plan.sentences)


def _sizes(weights: InnerWeights) -> list[int]:
    """The room for each gradient in a program's sums, in whole 16 bytes."""
    return [-(-tensor.numel() // 4) * 4 for tensor in weights]


def _keep(call: Inner) -> tuple[Tensor, Tensor, int]:
    """Each half's factors, and how many there are. Without any, the same compiled code is told to read none."""
    if call.keep is None:
        return call.words, call.words, 0
    first, second = (_aligned(row) for row in call.keep.to(call.words.dtype))
    return first, second, len(first)


def _laid_out(call: Inner) -> Inner:
    weights = InnerWeights(*map(_aligned, call.weights))
    if not card(call.words.device).has_tensor_cores:
        weights = precision.multiplying_in(weights, torch.float32)  # converting in the kernel would spill registers
    return call._replace(words=_aligned(call.words), weights=weights, eps1=float(call.eps1), eps2=float(call.eps2))


def _aligned(tensor: Tensor) -> Tensor:
    """For another alignment, Triton would compile other code than the self-check ran."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
