"""The forward kernel. A program takes one tile through the heads one by one, then through the MLP in chunks."""

import triton
import triton.language as tl

from tnt.accelerate.triton.tiles import (
    affine,
    attention_weights,
    by_word,
    dot,
    gelu,
    head_part,
    load,
    load_keep,
    load_row,
    load_tile,
    standardize,
    store_tile,
    widen,
)


@triton.jit(do_not_specialize=["sentences", "drawn", "with_mlp"])
def block(
    words: tl.tensor,
    out: tl.tensor,
    weights: tl.tuple,
    keep1: tl.tensor,
    keep2: tl.tensor,
    eps1: tl.tensor,
    eps2: tl.tensor,
    sentences: tl.tensor,
    drawn: tl.tensor,
    with_mlp: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """`drawn` sentences have stochastic depth's factors. The backward pass asks for the first half alone."""
    tile = tl.program_id(0)
    x = load_tile(words, tile, sentences, PLAN)
    unit, _ = standardize(x, eps1, tile, sentences, PLAN)
    branch = _attention(affine(unit, weights.norm1_weight, weights.norm1_bias, PLAN), weights, PLAN)
    x += load_keep(keep1, tile, drawn, PLAN) * branch
    if with_mlp:
        unit, _ = standardize(x, eps2, tile, sentences, PLAN)
        branch = _mlp(affine(unit, weights.norm2_weight, weights.norm2_bias, PLAN), weights, PLAN)
        x += load_keep(keep2, tile, drawn, PLAN) * branch
    store_tile(out, tile, sentences, x, PLAN)


@triton.jit
def _attention(x: tl.tensor, weights: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    total = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
    for head in range(PLAN.c // PLAN.head):
        first = head * PLAN.head
        q, k = head_part(x, weights, first, PLAN), head_part(x, weights, PLAN.c + first, PLAN)
        shares = attention_weights(q, k, PLAN)
        mixed = by_word(dot(shares, head_part(x, weights, 2 * PLAN.c + first, PLAN), None, PLAN), PLAN)
        proj = load(weights.proj_weight + first, PLAN.c, PLAN.head, PLAN.c, PLAN.columns, PLAN.head_columns)
        total = dot(mixed, tl.trans(proj), total, PLAN)
    return total + load_row(weights.proj_bias, PLAN.c, PLAN.columns)


@triton.jit
def _mlp(x: tl.tensor, weights: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    total = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
    for first in range(0, PLAN.hidden, PLAN.chunk):
        count = PLAN.hidden - first
        active, _ = gelu(widen(x, weights.fc1_weight, weights.fc1_bias, first, count, PLAN.chunk, PLAN))
        fc2 = load(weights.fc2_weight + first, PLAN.c, count, PLAN.hidden, PLAN.columns, PLAN.chunk)
        total = dot(active, tl.trans(fc2), total, PLAN)
    return total + load_row(weights.fc2_bias, PLAN.c, PLAN.columns)
