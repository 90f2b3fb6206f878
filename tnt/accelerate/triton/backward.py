"""The backward kernels, one for each half of the block. Both recompute their half from its input.

A program takes every nth tile in order, and adds the weights' gradients to its own row of float32 sums.
"""

import triton
import triton.language as tl

from tnt.accelerate.triton.tiles import (
    add_rows_to,
    add_to,
    affine,
    attention_weights,
    by_sentence,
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
    transposed,
    widen,
)


@triton.jit(do_not_specialize=["sentences", "drawn"])
def attention_half(
    words: tl.tensor,
    grad: tl.tensor,
    dwords: tl.tensor,
    weights: tl.tuple,
    sums: tl.tuple,
    keep: tl.tensor,
    eps: tl.tensor,
    sentences: tl.tensor,
    drawn: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * PLAN.sums
    for tile in range(tl.program_id(0), tl.cdiv(sentences, PLAN.sentences), tl.num_programs(0)):
        unit, _ = standardize(load_tile(words, tile, sentences, PLAN), eps, tile, sentences, PLAN)
        x = affine(unit, weights.norm1_weight, weights.norm1_bias, PLAN)
        dbranch = load_tile(grad, tile, sentences, PLAN) * load_keep(keep, tile, drawn, PLAN)
        add_rows_to(sums.proj_bias + own, PLAN.c, dbranch)
        dx = _through_attention(x, dbranch.to(PLAN.dtype), weights, sums, own, PLAN)
        dweight, dbias = sums.norm1_weight + own, sums.norm1_bias + own
        _through_norm(words, grad, dwords, dx, weights.norm1_weight, dweight, dbias, eps, tile, sentences, PLAN)


@triton.jit(do_not_specialize=["sentences", "drawn"])
def mlp_half(
    words: tl.tensor,
    grad: tl.tensor,
    dwords: tl.tensor,
    weights: tl.tuple,
    sums: tl.tuple,
    keep: tl.tensor,
    eps: tl.tensor,
    sentences: tl.tensor,
    drawn: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * PLAN.sums
    for tile in range(tl.program_id(0), tl.cdiv(sentences, PLAN.sentences), tl.num_programs(0)):
        unit, _ = standardize(load_tile(words, tile, sentences, PLAN), eps, tile, sentences, PLAN)
        x = affine(unit, weights.norm2_weight, weights.norm2_bias, PLAN)
        dbranch = load_tile(grad, tile, sentences, PLAN) * load_keep(keep, tile, drawn, PLAN)
        add_rows_to(sums.fc2_bias + own, PLAN.c, dbranch)
        dx = _through_mlp(x, dbranch.to(PLAN.dtype), weights, sums, own, PLAN)
        dweight, dbias = sums.norm2_weight + own, sums.norm2_bias + own
        _through_norm(words, grad, dwords, dx, weights.norm2_weight, dweight, dbias, eps, tile, sentences, PLAN)


@triton.jit
def _through_attention(
    x: tl.tensor, dbranch: tl.tensor, weights: tl.tuple, sums: tl.tuple, own: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    dx = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
    for head in range(PLAN.c // PLAN.head):
        first = head * PLAN.head
        q, k = head_part(x, weights, first, PLAN), head_part(x, weights, PLAN.c + first, PLAN)
        shares = attention_weights(q, k, PLAN)
        v = head_part(x, weights, 2 * PLAN.c + first, PLAN)
        mixed = by_word(dot(shares, v, None, PLAN), PLAN)
        add_to(sums.proj_weight + own + first, PLAN.c, PLAN.head, PLAN.c, dot(tl.trans(dbranch), mixed, None, PLAN))

        proj = load(weights.proj_weight + first, PLAN.c, PLAN.head, PLAN.c, PLAN.columns, PLAN.head_columns)
        dmixed = by_sentence(dot(dbranch, proj, None, PLAN), PLAN)
        dshares = dot(dmixed, transposed(v), None, PLAN)
        dscores = (shares * (dshares - tl.sum(shares * dshares, 2)[:, :, None]) * PLAN.scale).to(PLAN.dtype)
        dv = dot(transposed(shares.to(PLAN.dtype)), dmixed, None, PLAN)
        dx = _through_qkv(x, dv, dx, weights, sums, own, 2 * PLAN.c + first, PLAN)
        dx = _through_qkv(x, dot(dscores, k, None, PLAN), dx, weights, sums, own, first, PLAN)
        dx = _through_qkv(x, dot(transposed(dscores), q, None, PLAN), dx, weights, sums, own, PLAN.c + first, PLAN)
    return dx


@triton.jit
def _through_qkv(
    x: tl.tensor,
    dpart: tl.tensor,
    dx: tl.tensor,
    weights: tl.tuple,
    sums: tl.tuple,
    own: tl.tensor,
    first: int,
    PLAN: tl.constexpr,
) -> tl.tensor:
    dweight, dbias = sums.qkv_weight + own, sums.qkv_bias + own
    return _through_widen(x, by_word(dpart, PLAN), dx, weights.qkv_weight, dweight, dbias, first, PLAN.head, PLAN)


@triton.jit
def _through_mlp(
    x: tl.tensor, dbranch: tl.tensor, weights: tl.tuple, sums: tl.tuple, own: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    dx = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
    dweight, dbias = sums.fc1_weight + own, sums.fc1_bias + own
    for first in range(0, PLAN.hidden, PLAN.chunk):
        count = PLAN.hidden - first
        active, slope = gelu(widen(x, weights.fc1_weight, weights.fc1_bias, first, count, PLAN.chunk, PLAN))
        add_to(sums.fc2_weight + own + first, PLAN.c, count, PLAN.hidden, dot(tl.trans(dbranch), active, None, PLAN))
        fc2 = load(weights.fc2_weight + first, PLAN.c, count, PLAN.hidden, PLAN.columns, PLAN.chunk)
        dwide = dot(dbranch, fc2, None, PLAN) * slope
        dx = _through_widen(x, dwide, dx, weights.fc1_weight, dweight, dbias, first, count, PLAN)
    return dx


@triton.jit
def _through_widen(
    x: tl.tensor,
    dout: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    first: int,
    count: int,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Adds the gradients of `widen` to the sums and to `dx`."""
    add_rows_to(dbias + first, count, dout)
    narrow = dout.to(PLAN.dtype)
    add_to(dweight + first * PLAN.c, count, PLAN.c, PLAN.c, dot(tl.trans(narrow), x, None, PLAN))
    return dot(narrow, load(weight + first * PLAN.c, count, PLAN.c, PLAN.c, dout.shape[1], PLAN.columns), dx, PLAN)


@triton.jit
def _through_norm(
    words: tl.tensor,
    grad: tl.tensor,
    dwords: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    eps: tl.tensor,
    tile: tl.tensor,
    sentences: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Finishes the tile. It reads the words and their gradient again, so that no registers hold them meanwhile."""
    unit, scale = standardize(load_tile(words, tile, sentences, PLAN), eps, tile, sentences, PLAN)
    add_rows_to(dweight, PLAN.c, dx * unit)
    add_rows_to(dbias, PLAN.c, dx)
    dunit = dx * load_row(weight, PLAN.c, PLAN.columns)
    centred = dunit - (tl.sum(dunit, 1)[:, None] + unit * tl.sum(dunit * unit, 1)[:, None]) / PLAN.c
    store_tile(dwords, tile, sentences, load_tile(grad, tile, sentences, PLAN) + scale * centred, PLAN)
    tl.debug_barrier()  # the next tile's threads read the sums that this tile's wrote
